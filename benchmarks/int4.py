"""Writes an int4 copy of a 16-bit checkpoint, since `--quantize` has no such kind."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

GROUP = 64  # columns with one scale; the usual 128 does not divide SmolLM2-135M's width of 576
ZERO = 8  # the code that stands for 0


def write_int4(model, folder, act_order=False):
    """In GPTQ's format, but rounded to the nearest level: calibration would change the answers and not the speed."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {}
    for file in model.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            if name.endswith("_proj.weight"):
                parts = _quantize(tensor.float(), act_order)
                tensors |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
            else:
                tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2",
        "bits": 4,
        "group_size": GROUP,
        "desc_act": act_order,
    }
    (folder / "config.json").unlink()  # the Hub's cache may have made it read-only
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _quantize(weight, act_order):
    """GPTQ's tensors for an (outputs, inputs) matrix, by the rest of their names."""
    outputs, inputs = weight.shape
    groups = torch.arange(inputs) // GROUP
    if act_order:  # projections of one input share an order, as they do after calibration
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    largest = weight[:, groups.argsort()].view(outputs, -1, GROUP).abs().amax(2)
    scales = (largest / (ZERO - 1)).clamp(min=1e-4).half()  # (outputs, groups)
    codes = (weight / scales[:, groups]).round().int() + ZERO
    return {
        "qweight": _pack(codes).T.contiguous(),
        "qzeros": _pack(torch.full(scales.T.shape, ZERO)),
        "scales": scales.T.contiguous(),
        "g_idx": groups.int(),
    }


def _pack(codes):
    """Each eight codes of a row become an int32, the first in its lowest bits."""
    return (codes.view(len(codes), -1, 8).long() << torch.arange(0, 32, 4)).sum(2).int()
