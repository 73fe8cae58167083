"""From a `quantization_config` or `--quantize` to each module's scheme. What cannot be served right is refused."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lorafleet_shard.errors import ModelError

Config = Mapping[str, Any]
BITS = {"int4": 4, "nf4": 4, "fp4": 4, "int8": 8, "fp8": 8}
RUN = 8  # in memory, the columns that share a scale come in runs of this many


@dataclass(frozen=True)
class QuantScheme:
    """How one module's weights are quantised, and how the checkpoint stores them."""

    format: str  # a key of `formats.FORMATS`, or "dense" for a matrix that is quantised while it loads
    kind: str  # a key of BITS
    group: int = 0  # the columns that share a scale; 0 for a whole row
    block_rows: int = 1  # the rows that share a scale in the file
    symmetric: bool = True
    act_order: bool = False  # a group's columns may lie anywhere

    def group_size(self, inputs: int) -> int:
        """bitsandbytes' blocks run on from one row into the next, so they are cut to a size that divides a row."""
        return math.gcd(self.group, inputs) if self.kind in ("nf4", "fp4") else self.group or inputs


Rule = tuple[str, QuantScheme | None]  # a pattern for the start of a module's name; None leaves the module unquantised


@dataclass(frozen=True)
class QuantizationConfig:
    """Says which `QuantScheme` each module of a model has, if any."""

    default_scheme: QuantScheme
    rules: tuple[Rule, ...]  # the first that matches decides
    wrapped: bool = False  # in a model for images too, where Transformers has had two names for each module

    def scheme(self, module: str) -> QuantScheme | None:
        names = [module]
        if self.wrapped:
            names = [f"language_model.{module}", module.replace("model.", "model.language_model.", 1)]
        return next((own for pattern, own in self.rules if any(re.match(pattern, name) for name in names)), None)


PROJECTION = r".*_proj$"
ONLINE_SCHEMES = {
    "bitsandbytes-nf4": QuantScheme("dense", "nf4", 64),
    "bitsandbytes": QuantScheme("dense", "int8"),
    "fp8": QuantScheme("dense", "fp8"),
}


def parse_quantization(config: Config, flag: str) -> QuantizationConfig | None:
    if config and flag:
        raise ModelError(f"--quantize {flag}: the checkpoint is quantised already; leave the flag out")
    if flag:
        return QuantizationConfig(ONLINE_SCHEMES[flag], ((PROJECTION, ONLINE_SCHEMES[flag]),))
    if not config:
        return None
    try:
        config = {name: value for name, value in config.items() if value is not None}
        if config.get("load_in_4bit") or config.get("load_in_8bit"):  # the oldest name no method
            config = {"quant_method": "bitsandbytes"} | config
        found = METHODS[_choice(config, "quant_method", None, *METHODS)](config)
        for pattern, _ in found.rules:
            re.compile(pattern)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise ModelError(f"quantization_config in config.json is not valid: {error!r}") from None
    return found


def _awq(config: Config) -> QuantizationConfig:
    _choice(config, "version" if "version" in config else "format", "gemm", "gemm")
    _choice(config, "bits", 4, 4)
    _choice(config, "zero_point", True, True)
    _refuse(config, "dynamic", "rotation", "adapter")
    if config.get("backend") == "llm-awq":
        raise ModelError("backend 'llm-awq' in quantization_config is not supported; use AWQ's GEMM format")
    scheme = QuantScheme("awq", "int4", _group(config.get("group_size", 128)))
    skipped = [(f".*{re.escape(name)}", None) for name in config.get("modules_to_not_convert", ())]
    return QuantizationConfig(scheme, (*skipped, (PROJECTION, scheme)))


def _gptq(config: Config) -> QuantizationConfig:
    def scheme(own: Config) -> QuantScheme:
        _choice(own, "pack_dtype", "int32", "int32")
        _refuse(own, "is_marlin_format", "rotation", "adapter", "activation")
        format = _choice(
            own, "checkpoint_format" if "checkpoint_format" in own else "format", "gptq", "gptq", "gptq_v2"
        )
        kind = f"int{_choice(own, 'bits', None, 4, 8)}"
        group = _group(own.get("group_size", 128))
        return QuantScheme(format, kind, group, act_order=bool(group and own.get("desc_act")))

    usual = scheme(config)
    rules: list[Rule] = []
    for pattern, changes in config.get("dynamic", {}).items():
        skipped = pattern.startswith("-:")
        rules.append((pattern[2:], None) if skipped else (pattern.removeprefix("+:"), scheme({**config, **changes})))
    listed = [f".*{re.escape(name)}$" for names in config.get("modules_in_block_to_quantize", ()) for name in names]
    return QuantizationConfig(usual, (*rules, *((pattern, usual) for pattern in listed or [PROJECTION])))


def _bitsandbytes(config: Config) -> QuantizationConfig:
    _refuse(config, "llm_int8_has_fp16_weight")
    scheme = QuantScheme("bitsandbytes8", "int8")
    if config.get("load_in_4bit"):
        scheme = QuantScheme("bitsandbytes4", _choice(config, "bnb_4bit_quant_type", "fp4", "nf4", "fp4"), 64)
    return _all_but(config.get("llm_int8_skip_modules", ()), scheme)


def _fp8(config: Config) -> QuantizationConfig:
    _choice(config, "fmt", "e4m3", "e4m3")
    _refuse(config, "weight_scale_semantics")  # GPTQModel's scales have the usual name, but divide
    rows, columns = config.get("weight_block_size", (1, -1))
    skipped = config.get("modules_to_not_convert") or config.get("ignored_layers", ())
    return _all_but(skipped, QuantScheme("bytes", "fp8", _group(columns), _group(rows) or 1))


def _compressed_tensors(config: Config) -> QuantizationConfig:
    def pattern(target: str) -> str:
        if target == "Linear":
            return f"{PROJECTION}|lm_head$"
        return target[3:] if target.startswith("re:") else f"{re.escape(target)}$"

    _refuse(config, "transform_config")
    _choice(config.get("sparsity_config", {}), "format", "dense", "dense")
    _choice(config, "quantization_status", "compressed", "compressed", "frozen")
    targets: dict[str, QuantScheme] = {}
    for group in config.get("config_groups", {}).values():
        if not isinstance(group, Mapping) or not group.get("weights"):
            raise ModelError("config_groups in quantization_config are supported only if each describes its weights")
        format = group.get("format") or config.get("format")
        targets |= dict.fromkeys(group["targets"], _compressed_weights(group["weights"], format))
    if not targets:
        raise ModelError("quantization_config has no config_groups, so it does not say how the weights are stored")
    ranked = sorted(targets, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    ignored = [(pattern(target), None) for target in config.get("ignore", ())]
    return QuantizationConfig(
        targets[ranked[-1]], (*ignored, *((pattern(target), targets[target]) for target in ranked))
    )


def _compressed_weights(weights: Config, format: str | None) -> QuantScheme:
    _choice({"format": format}, "format", None, "pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    packed = format == "pack-quantized"
    number = _choice(weights, "type", "int", *(["int"] if packed else ["int", "float"]))
    bits = _choice(weights, "num_bits", 8, *([4, 8] if packed else [8]))
    symmetric = _choice(weights, "symmetric", True, *([True, False] if number == "int" else [True]))
    _choice(weights, "strategy", None, "tensor", "channel", "group", "block")
    _refuse(weights, "dynamic")
    rows, columns = weights.get("block_structure") or (1, weights.get("group_size") or -1)
    kind = f"int{bits}" if number == "int" else "fp8"
    act_order = weights.get("actorder") in ("group", "dynamic", True)
    return QuantScheme("words" if packed else "bytes", kind, _group(columns), _group(rows) or 1, symmetric, act_order)


METHODS: dict[str, Callable[[Config], QuantizationConfig]] = {
    "awq": _awq,
    "gptq": _gptq,
    "bitsandbytes": _bitsandbytes,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}


def _all_but(skipped: list[str], scheme: QuantScheme) -> QuantizationConfig:
    """Transformers' lists hold patterns for whole parts of a name."""
    return QuantizationConfig(scheme, (*((rf"(.*\.)?({name})(\.|$)", None) for name in skipped), (PROJECTION, scheme)))


def _choice(config: Config, field: str, default: Any, *allowed: Any) -> Any:
    value = config.get(field, default)
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        supported = ", ".join(map(str, allowed))
        raise ModelError(f"{field} {value!r} in quantization_config is not supported; these are: {supported}")
    return allowed[allowed.index(value)]


def _refuse(config: Config, *fields: str) -> None:
    if found := [field for field in fields if config.get(field)]:
        raise ModelError(f"quantization_config switches on {', '.join(found)}, which is not supported")


def _group(size: Any) -> int:
    if type(size) is not int or (size < 1 and size != -1):
        raise ModelError(f"a group or block in quantization_config has size {size!r}; it must be above 0, or -1")
    return max(size, 0)
