"""From a `quantization_config` or `--quantize` to each module's scheme. What cannot be served right is refused."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lorafleet_shard.errors import ModelError

Config = Mapping[str, Any]
BITS = {"int4": 4, "nf4": 4, "fp4": 4, "mxfp4": 4, "int8": 8, "fp8": 8}  # in one weight of each kind
RUN = 8  # in memory, each group of columns that share a scale is padded to whole runs of this many
BITSANDBYTES_BLOCK = 64  # the weights that share a scale in bitsandbytes' 4-bit formats, by default
MXFP4_BLOCK = 32  # the weights that share a power of two
FP8_BLOCK = 128  # the rows and the columns that share a scale in Transformers' FP8, by default


@dataclass(frozen=True)
class QuantScheme:
    """How one module's weights are quantised, and how the checkpoint stores them."""

    format: str  # a key of `formats.FORMATS`, or "dense" for a matrix that is quantised while it loads
    kind: str  # a key of BITS
    group: int = 0  # the columns that share a scale; 0 for a whole row
    block_rows: int = 1  # the rows that share a scale in the file
    symmetric: bool = True  # if not, a compressed-tensors checkpoint has zero points
    act_order: bool = False  # GPTQ's desc_act: a group's columns need not be adjacent
    blocks_assumed: bool = False  # the config gives no block size, so the file may have a scale for each row or tensor

    def group_size(self, inputs: int) -> int:
        """The columns that share a scale, in a matrix with this many inputs."""
        if self.kind in ("nf4", "fp4"):
            # bitsandbytes' blocks run on from one row into the next, so they are split to a size that divides a row.
            return math.gcd(self.group, inputs)
        return self.group or inputs


Rule = tuple[str, QuantScheme | None]  # a pattern for the start of a module's name; None leaves the module unquantised


@dataclass(frozen=True)
class QuantizationConfig:
    """Says which `QuantScheme` each module of a model has, if any."""

    default_scheme: QuantScheme  # for the log, and for a module that is stored quantised though no rule says so
    rules: tuple[Rule, ...]  # the first that matches decides
    is_multimodal: bool = False  # then a rule may use either of the names that Transformers has had for a module

    def scheme(self, module: str) -> QuantScheme | None:
        """The scheme of a module such as "model.layers.0.mlp.up_proj", or None if it is not quantised."""
        names = [module]
        if self.is_multimodal:
            names = [f"language_model.{module}", module.replace("model.", "model.language_model.", 1)]
        for pattern, scheme in self.rules:
            if any(re.match(pattern, name) for name in names):
                return scheme
        return None


# The modules that are quantised unless a config says otherwise: all linear layers but the head.
PROJECTION = r".*(_proj|_proj_with_mqa|_projection|in_proj_(qkv|z|a|b)|per_layer_input_gate)$"
# The values of --quantize, which quantises a checkpoint while it loads.
ONLINE_SCHEMES = {
    "bitsandbytes-nf4": QuantScheme("dense", "nf4", group=BITSANDBYTES_BLOCK),
    "bitsandbytes": QuantScheme("dense", "int8"),
    "fp8": QuantScheme("dense", "fp8"),
}
# What each preset of compressed-tensors does to the weights. Some differ only in what they do to activations.
PRESET_WEIGHTS: dict[str, Config] = {
    "UNQUANTIZED": {},
    **{name: {"num_bits": 4, "group_size": 128} for name in ("W4A4", "W4A8", "W4A16", "W4AFP8")},
    "W4A16_ASYM": {"num_bits": 4, "group_size": 128, "symmetric": False},
    "W8A16": {"num_bits": 8, "group_size": 128},
    "W8A8": {"num_bits": 8},
    "INT8": {"num_bits": 8},
    "FP8": {"type": "float"},
    "FP8_DYNAMIC": {"type": "float"},
    "FP8_BLOCK": {"type": "float", "block_structure": [128, 128]},
}


def parse_quantization(config: Config, flag: str) -> QuantizationConfig | None:
    """From config.json's `quantization_config` and the value of --quantize. Returns None if both are empty."""
    if config and flag:
        raise ModelError(f"--quantize {flag}: the checkpoint is quantised already; leave the flag out")
    if flag:
        return QuantizationConfig(ONLINE_SCHEMES[flag], ((PROJECTION, ONLINE_SCHEMES[flag]),))
    if not config:
        return None
    try:
        # A null stands for a field's default, except that a null block size means no blocks.
        config = {name: value for name, value in config.items() if value is not None or name == "weight_block_size"}
        if config.get("load_in_4bit") or config.get("load_in_8bit"):  # the oldest such configs name no method
            config = {"quant_method": "bitsandbytes"} | config
        method = _one_of(config, "quant_method", list(METHODS))
        parsed = METHODS[method](config)
        for pattern, _ in parsed.rules:
            re.compile(pattern)  # to find a bad pattern here
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise ModelError(f"quantization_config in config.json is not valid: {error!r}") from None
    return parsed


def _awq(config: Config) -> QuantizationConfig:
    _one_of(config, "version" if "version" in config else "format", ["gemm"], default="gemm")
    _one_of(config, "bits", [4], default=4)
    _one_of(config, "zero_point", [True], default=True)
    _refuse(config, "dynamic", "rotation", "adapter")
    if config.get("backend") == "llm-awq":
        raise ModelError("backend 'llm-awq' in quantization_config is not supported; use AWQ's GEMM format")
    scheme = QuantScheme("awq", "int4", group=_group_size(config.get("group_size", 128)))
    skipped = [(f".*{re.escape(name)}", None) for name in config.get("modules_to_not_convert", ())]
    return QuantizationConfig(scheme, (*skipped, (PROJECTION, scheme)))


def _gptq(config: Config) -> QuantizationConfig:
    default_scheme = _gptq_scheme(config)
    rules: list[Rule] = []
    # In GPTQModel's `dynamic`, "-:PATTERN" leaves modules unquantised, and "+:PATTERN" changes their settings.
    for pattern, overrides in config.get("dynamic", {}).items():
        if pattern.startswith("-:"):
            rules.append((pattern.removeprefix("-:"), None))
        else:
            rules.append((pattern.removeprefix("+:"), _gptq_scheme({**config, **overrides})))
    listed = [f".*{re.escape(name)}$" for names in config.get("modules_in_block_to_quantize", ()) for name in names]
    rules += [(pattern, default_scheme) for pattern in listed or [PROJECTION]]
    return QuantizationConfig(default_scheme, tuple(rules))


def _gptq_scheme(config: Config) -> QuantScheme:
    _one_of(config, "pack_dtype", ["int32"], default="int32")
    _refuse(config, "is_marlin_format", "rotation", "adapter", "activation")
    format_field = "checkpoint_format" if "checkpoint_format" in config else "format"
    format = _one_of(config, format_field, ["gptq", "gptq_v2"], default="gptq")
    bits = _one_of(config, "bits", [4, 8])
    group = _group_size(config.get("group_size", 128))
    return QuantScheme(format, f"int{bits}", group=group, act_order=bool(group and config.get("desc_act")))


def _bitsandbytes(config: Config) -> QuantizationConfig:
    _refuse(config, "llm_int8_has_fp16_weight")
    scheme = QuantScheme("bitsandbytes8", "int8")
    if config.get("load_in_4bit"):
        kind = _one_of(config, "bnb_4bit_quant_type", ["nf4", "fp4"], default="fp4")
        scheme = QuantScheme("bitsandbytes4", kind, group=BITSANDBYTES_BLOCK)
    return _all_projections_except(config.get("llm_int8_skip_modules", ()), scheme)


def _fp8(config: Config) -> QuantizationConfig:
    _one_of(config, "fmt", ["e4m3"], default="e4m3")
    # GPTQModel sets this. Its scales have the usual name, but divide the weights instead of multiplying them.
    _refuse(config, "weight_scale_semantics")
    skipped = config.get("modules_to_not_convert") or config.get("ignored_layers", ())
    if "weight_block_size" not in config and config["quant_method"].lower() == "fp8":
        # Transformers takes that for its default blocks, while AutoFP8 writes it for a scale per tensor.
        scheme = QuantScheme("bytes", "fp8", group=FP8_BLOCK, block_rows=FP8_BLOCK, blocks_assumed=True)
    else:
        rows, columns = config.get("weight_block_size") or (1, -1)
        scheme = QuantScheme("bytes", "fp8", group=_group_size(columns), block_rows=_group_size(rows) or 1)
    return _all_projections_except(skipped, scheme)


def _mxfp4(config: Config) -> QuantizationConfig:
    """gpt-oss's format. Transformers applies it to routed experts alone, whatever else the config leaves in."""
    scheme = QuantScheme("mxfp4", "mxfp4", group=MXFP4_BLOCK)
    return QuantizationConfig(scheme, ((r".*\.experts\.", scheme),))


def _compressed_tensors(config: Config) -> QuantizationConfig:
    """llm-compressor's format. A target there is a module's name, "re:PATTERN", or the class name "Linear"."""

    def pattern(target: str) -> str:
        if target == "Linear":
            return f"{PROJECTION}|lm_head$"
        return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"

    _refuse(config, "transform_config")
    _one_of(config.get("sparsity_config", {}), "format", ["dense"], default="dense")
    _one_of(config, "quantization_status", ["compressed", "frozen"], default="compressed")
    schemes: dict[str, QuantScheme] = {}  # by target
    for name, given in config.get("config_groups", {}).items():
        group = given if isinstance(given, Mapping) else {"targets": given, "weights": _preset_weights(name)}
        if not group.get("weights"):  # it quantises only activations, which stay unquantised here
            continue
        format = group.get("format") or config.get("format")
        schemes |= dict.fromkeys(group["targets"], _compressed_tensors_scheme(group["weights"], format))
    if not schemes:
        raise ModelError("quantization_config has no config_groups that say how the weights are stored")
    # The most specific target decides: names come first, then patterns, then the class.
    targets = sorted(schemes, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    rules: list[Rule] = [(pattern(target), None) for target in config.get("ignore", ())]
    rules += [(pattern(target), schemes[target]) for target in targets]
    return QuantizationConfig(schemes[targets[-1]], tuple(rules))


def _preset_weights(name: str) -> Config:
    """A group may be only a list of targets, under the name of one of the library's presets."""
    if name.upper() not in PRESET_WEIGHTS:
        supported = ", ".join(PRESET_WEIGHTS)
        raise ModelError(f"the preset {name!r} in quantization_config is not supported; these are: {supported}")
    return PRESET_WEIGHTS[name.upper()]


def _compressed_tensors_scheme(weights: Config, format: str | None) -> QuantScheme:
    _one_of({"format": format}, "format", ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"])
    packed = format == "pack-quantized"  # several codes to an int32 word, rather than one to a byte
    number_type = _one_of(weights, "type", ["int"] if packed else ["int", "float"], default="int")
    bits = _one_of(weights, "num_bits", [4, 8] if packed else [8], default=8)
    symmetric = _one_of(weights, "symmetric", [True, False] if number_type == "int" else [True], default=True)
    if weights.get("strategy"):  # if not, it follows from the group size
        _one_of(weights, "strategy", ["tensor", "channel", "group", "block"])
    _refuse(weights, "dynamic")
    rows, columns = weights.get("block_structure") or (1, weights.get("group_size") or -1)
    return QuantScheme(
        format="words" if packed else "bytes",
        kind=f"int{bits}" if number_type == "int" else "fp8",
        group=_group_size(columns),
        block_rows=_group_size(rows) or 1,
        symmetric=symmetric,
        act_order=weights.get("actorder") in ("group", "dynamic", True),
    )


# The parser for each `quant_method`.
METHODS: dict[str, Callable[[Config], QuantizationConfig]] = {
    "awq": _awq,
    "gptq": _gptq,
    "bitsandbytes": _bitsandbytes,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
}


def _all_projections_except(skipped: list[str], scheme: QuantScheme) -> QuantizationConfig:
    """As in Transformers, each of `skipped` is a pattern for whole dotted parts of a module's name."""
    exceptions = [(rf"(.*\.)?({name})(\.|$)", None) for name in skipped]
    return QuantizationConfig(scheme, (*exceptions, (PROJECTION, scheme)))


def _one_of(config: Config, field: str, allowed: list[Any], default: Any = None) -> Any:
    """The field's value, which must be one of `allowed`, in any letter case. With no default, the field is required."""
    value = config.get(field, default)
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        supported = ", ".join(map(str, allowed))
        raise ModelError(f"{field} {value!r} in quantization_config is not supported; these are: {supported}")
    return allowed[allowed.index(value)]  # so that 4.0 becomes 4


def _refuse(config: Config, *fields: str) -> None:
    """Raises if any of these fields is switched on."""
    if found := [field for field in fields if config.get(field)]:
        raise ModelError(f"quantization_config switches on {', '.join(found)}, which is not supported")


def _group_size(size: Any) -> int:
    """Checks the size of a group or block. A config's -1, which means the whole row, becomes 0."""
    if type(size) is not int or (size < 1 and size != -1):
        raise ModelError(f"a group or block in quantization_config has size {size!r}; it must be above 0, or -1")
    return max(size, 0)
