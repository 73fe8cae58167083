"""`writers.py MODEL OUT NAME...`: saves MODEL under OUT in each of these formats, by the format's own library.

Beside each checkpoint goes `expected.pt`: what that library reads back. This runs as a program of its own, since
PEFT must not see these libraries, and since only parts of them import without their many dependencies.
"""

import gc
import importlib.util
import json
import math
import shutil
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file


def import_bare(*packages):
    """Without running their `__init__`."""
    for name in packages:
        sys.modules.setdefault(name, importlib.util.module_from_spec(importlib.util.find_spec(name)))


def each_linear(model, out, config, write, skip=()):
    """`write` gives a module's tensors and its weight as read back."""
    tensors = model.state_dict()
    expected = {}
    for name, module in model.named_modules():
        if (name.endswith("_proj") or (name == "lm_head" and config.get("lm_head"))) and not name.endswith(skip):
            stored, expected[f"{name}.weight"] = write(name, module)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": value for key, value in stored.items()}
    out.mkdir()
    save_file({key: value.contiguous() for key, value in tensors.items()}, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": config}))
    return expected


def on_a_grid(linear, groups, bits):
    """What calibration would hand to a packer: a layer on the grid, float16 scales, and zero points, 0 among them."""
    shape = (linear.out_features, int(groups.max()) + 1)
    scales = ((0.5 + torch.rand(shape)) * 0.5 / 2**bits).half().float()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, shape).float()
    zeros[torch.rand(shape) < 0.02] = 0
    codes = (linear.weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return scales, zeros


def awq(model, out, group=32, skip=()):
    import_bare("awq", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def write(name, linear):
        scales, zeros = on_a_grid(linear, torch.arange(linear.in_features) // group, 4)
        layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        stored = {key: value for key, value in layer.state_dict().items() if key != "bias"}
        return stored, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T

    config = transformers.AwqConfig(bits=4, group_size=group, modules_to_not_convert=list(skip) or None)
    return each_linear(model, out, json.loads(config.to_json_string()), write, skip)


def gptq(model, out, bits=4, group=32, order=None, format="gptq", wide=(), skip=(), lm_head=False):
    """With `order`, a function of a module's name: those with the same result share their act-order."""
    import_bare("gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import FORMAT, QuantizeConfig
    from gptqmodel.utils import model as versions

    dynamic = {f"-:.*{name}": {} for name in skip} | {f"+:.*{name}": {"bits": 8, "group_size": 64} for name in wide}
    config = QuantizeConfig(
        bits=bits, group_size=group, desc_act=bool(order), sym=False, format=FORMAT(format), dynamic=dynamic or None,
        lm_head=lm_head, offload_to_disk=False,
    )  # fmt: skip
    orders = {}

    def write(name, linear):
        own_bits, size = (config.dynamic_get(name, key, getattr(config, key)) for key in ("bits", "group_size"))
        groups = torch.arange(linear.in_features) // (size if size > 0 else linear.in_features)
        if order:
            groups = groups[orders.setdefault(order(name), torch.randperm(len(groups)))]
        shape = linear.in_features, linear.out_features
        layer = TorchLinear(own_bits, size, False, bool(order), *shape, bias=linear.bias is not None)
        layer.pack_original(linear, *on_a_grid(linear, groups, own_bits), groups.int())
        if format == "gptq":
            versions.convert_gptq_v2_to_v1_format_module(layer, config)
        stored = {key: getattr(layer, key).clone() for key in ("qweight", "qzeros", "scales", "g_idx")}
        if format == "gptq":
            versions.convert_gptq_v1_to_v2_format_module(layer, own_bits, torch.int32)
        if linear.bias is None:  # AutoGPTQ wrote one even so
            stored["bias"] = torch.zeros(linear.out_features, dtype=torch.float16)
        layer.scales = layer.scales.float()
        return stored, layer.dequantize_weight().T

    return each_linear(model, out, json.loads(json.dumps(config.to_dict(), default=str)), write, skip)


def same_input(name):
    return name.rpartition(".")[0], name.endswith(("o_proj", "down_proj"))


def fp8(model, out, block, skip=(), **options):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=list(skip), **options)
    owner = SimpleNamespace(quantization_config=config)

    def write(name, linear):
        stored = Fp8Quantize(owner).convert({"m.weight": linear.weight})
        weight = stored["m.weight"]
        scales = stored["m.weight_scale_inv"]
        stored = {"weight": weight, "weight_scale_inv": scales if block else scales.squeeze()}
        if config.activation_scheme == "static":
            stored["activation_scale"] = torch.tensor(0.1)
        return stored, Fp8Dequantize(owner)._dequantize_one(weight, scales, torch.float32)

    return each_linear(model, out, json.loads(config.to_json_string()), write, skip)


def compressed(model, out, groups, skip=()):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    config = QuantizationConfig(config_groups=groups, ignore=["lm_head", *(f"re:.*{name}$" for name in skip)])
    apply_quantization_config(model, config, show_progress=False)
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for layer in layers.values():
        args = layer.quantization_scheme.weights
        grid = torch.atleast_2d(layer.weight_scale).shape
        rows, columns = args.block_structure or (layer.out_features // grid[0], layer.in_features // grid[1])
        high, low = (
            sign * torch.nn.functional.max_pool2d(sign * layer.weight[None], (rows, columns), ceil_mode=True)[0]
            for sign in (1, -1)
        )
        for name, value in zip(("weight_scale", "weight_zero_point"), calculate_qparams(low, high, args), strict=True):
            if hasattr(layer, name):
                getattr(layer, name).copy_(value.view_as(getattr(layer, name)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight.data for name, layer in layers.items()}


def weights(targets=("Linear",), inputs=None, **args):
    return {"targets": list(targets), "weights": args, "input_activations": inputs}


@cache
def mend_bitsandbytes():
    """With AVX-512, it misreads the blocks that run from row to row. So it is given each matrix as one long row."""
    importlib.import_module("bitsandbytes")
    kernel = torch.library.get_kernel("bitsandbytes::dequantize_4bit", "CPU")

    def as_one_row(keys, codes, scales, block, kind, shape, dtype):
        return kernel.call_boxed(keys, codes, scales, block, kind, (1, math.prod(shape)), dtype).view(shape)

    library = torch.library.Library("bitsandbytes", "IMPL")
    library.impl("dequantize_4bit", as_one_row, "CPU", with_keyset=True, allow_override=True)
    return library  # the change lasts as long as this does


def bitsandbytes(model, out, **options):
    from peft.utils.integrations import dequantize_module_weight

    mend_bitsandbytes()
    config = transformers.BitsAndBytesConfig(**options)
    model = type(model).from_pretrained(model.name_or_path, quantization_config=config, device_map="cpu")
    model.save_pretrained(out)
    layers = {name: module for name, module in model.named_modules() if "bit" in type(module).__name__}
    return {f"{name}.weight": dequantize_module_weight(layer) for name, layer in layers.items()}


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
STATIC_FP8 = {"num_bits": 8, "type": "float"}
WRITERS = {
    "awq": awq,
    "awq-partly": partial(awq, skip=("k_proj", "down_proj")),
    "gptq": partial(gptq, group=64, lm_head=True),
    "gptq-act-order": partial(gptq, order=same_input),
    "gptq-orders-differ": partial(gptq, group=64, order=str, format="gptq_v2"),
    "gptq-8-channel": partial(gptq, bits=8, group=-1),
    "gptq-mixed": partial(gptq, format="gptq_v2", wide=("v_proj",), skip=("up_proj",)),
    "fp8-tensor": partial(fp8, block=None, activation_scheme="static"),
    "fp8-block": partial(fp8, block=(16, 32), skip=("model.layers.1.self_attn.o_proj",)),
    "fp8-powers-of-two": partial(fp8, block=(32, 32), scale_fmt="ue8m0"),
    "ct-4-group": partial(compressed, groups={"g": weights(num_bits=4, group_size=32)}, skip=("q_proj",)),
    "ct-4-zeros": partial(compressed, groups={"g": weights(num_bits=4, group_size=16, symmetric=False)}),
    "ct-8-tensor": partial(compressed, groups={"g": weights(num_bits=8, symmetric=False)}),
    "ct-w8a8": partial(compressed, groups={"g": weights(inputs={"num_bits": 8}, strategy="channel", symmetric=False)}),
    "ct-fp8-channel": partial(compressed, groups={"FP8_DYNAMIC": ["Linear"]}),
    "ct-mixed": partial(
        compressed,
        groups={
            "blocks": weights(inputs=STATIC_FP8, strategy="block", block_structure=[64, 64], **STATIC_FP8),
            "mlp": weights(["re:.*mlp.*_proj"], num_bits=4, strategy="channel"),
        },
    ),
    "nf4": partial(bitsandbytes, **NF4),
    "nf4-double": partial(bitsandbytes, **NF4, bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage="bfloat16"),
    "fp4-partly": partial(bitsandbytes, load_in_4bit=True, llm_int8_skip_modules=["model.layers.0.mlp", "k_proj"]),
    "int8": partial(bitsandbytes, load_in_8bit=True),
}

if __name__ == "__main__":
    gc.disable()  # most of this program's time goes to imports, whose objects the collector would walk again and again
    torch.set_grad_enabled(False)
    source = Path(sys.argv[1])
    root = Path(sys.argv[2])
    for name in sys.argv[3:]:
        torch.manual_seed(0)
        expected = WRITERS[name](transformers.AutoModelForCausalLM.from_pretrained(source), root / name)
        torch.save(expected, root / name / "expected.pt")
        for path in source.glob("tokenizer*"):
            shutil.copy(path, root / name)
    gc.freeze()  # or it would walk them once more at exit
