"""Which quantization_config a checkpoint may have, and the scheme that each gives to a layer."""

import pytest

from lorafleet_shard.config.quantization import QuantScheme, parse_quantization
from lorafleet_shard.errors import ModelError

AWQ = {"quant_method": "awq", "bits": 4}
GPTQ = {"quant_method": "gptq", "bits": 4}
UP = "model.layers.1.mlp.up_proj"
ATTENTION = {"targets": ["LlamaAttention"], "weights": None, "input_activations": {"num_bits": 8, "type": "float"}}


def compressed(format="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method 'hqq' .* awq, gptq, bitsandbytes, fp8"),
        (AWQ | {"version": "GEMV"}, "version 'gemv'"),
        (AWQ | {"format": "gemv_fast"}, "format 'gemv_fast'"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"zero_point": False}, "zero_point False"),
        (GPTQ | {"bits": 3}, "bits 3 .* 4, 8"),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not valid"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"group_size": 0}, "size 0"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "not valid"),
        ({"load_in_8bit": True, "llm_int8_has_fp16_weight": True}, "llm_int8_has_fp16_weight"),
        (compressed("nvfp4-pack-quantized"), "format 'nvfp4-pack-quantized'"),
        (compressed(num_bits=3), "num_bits 3"),
        (compressed(strategy="tensor_group"), "strategy 'tensor_group'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed() | {"config_groups": {}}, "no config_groups"),
        (compressed() | {"config_groups": {"NVFP4": ["Linear"]}}, "preset 'NVFP4' .* W4A16"),
        (compressed() | {"config_groups": {"attention": ATTENTION}}, "no config_groups that say"),
        ("awq", "not valid"),
    ],
)
def test_a_variant_that_would_be_served_wrongly_is_refused_by_name(config, message):
    with pytest.raises(ModelError, match=message):
        parse_quantization(config, "")


def test_a_checkpoint_is_not_quantised_twice():
    with pytest.raises(ModelError, match="--quantize fp8: the checkpoint is quantised already"):
        parse_quantization(AWQ, "fp8")


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (
            AWQ | {"version": "GEMM", "backend": "autoawq", "modules_to_not_convert": None},
            QuantScheme("awq", "int4", 128),
        ),
        (GPTQ | {"desc_act": True, "group_size": -1}, QuantScheme("gptq", "int4")),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.down_proj"]]}, None),
        ({"load_in_4bit": True, "llm_int8_skip_modules": ["model.layers.1"]}, None),
        ({"load_in_4bit": True, "llm_int8_skip_modules": ["layers.10", "up"]}, QuantScheme("bitsandbytes4", "fp4", 64)),
        ({"quant_method": "fp8", "ignored_layers": [UP]}, None),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, QuantScheme("bytes", "fp8")),
        (compressed(actorder="group"), QuantScheme("words", "int4", 128, act_order=True)),
        (compressed(strategy=None), QuantScheme("words", "int4", 128)),
        (compressed(strategy=None, group_size=-1), QuantScheme("words", "int4")),
        (
            compressed() | {"config_groups": {"attention": ATTENTION, "w4a16_asym": ["Linear"]}},
            QuantScheme("words", "int4", 128, symmetric=False),
        ),
        (
            compressed("float-quantized") | {"config_groups": {"FP8_BLOCK": ["Linear"]}},
            QuantScheme("bytes", "fp8", 128, block_rows=128),
        ),
        ({"quant_method": "fp8"}, QuantScheme("bytes", "fp8", 128, block_rows=128, blocks_assumed=True)),
        ({"quant_method": "fp8", "weight_block_size": None}, QuantScheme("bytes", "fp8")),
    ],
)
def test_older_spellings_are_understood(config, scheme):
    assert parse_quantization(config, "").scheme(UP) == scheme
