"""Reduces a PEFT adapter to one (A, B, scale) for each module. Every tensor is used, or the adapter is refused."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from lorafleet_proto import MAX_RANK
from lorafleet_shard.adapters.peft_config import LoraConfig, read_config
from lorafleet_shard.adapters.sources import CONFIG, WEIGHTS
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.models.description import GATE_UP, PROJECTIONS, QKV, Description

# Trainers wrap the model in these names, and some keep PEFT's adapter name in the key.
KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<path>(?:(?:base_model|language_model|model|module|_orig_mod)\.)*"
    r"layers\.(?P<layer>0|[1-9][0-9]{0,5})\.(?P<name>\w+\.\w+))\.lora_(?P<half>[AB])(?:\.default)?\.weight"
)
PARTS = {name: range(i, i + 1) for i, name in enumerate(PROJECTIONS)} | {
    "self_attn.qkv_proj": QKV,
    "mlp.gate_up_proj": GATE_UP,
}


@dataclass(frozen=True)
class Update:
    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float


def read_updates(files: Mapping[str, bytes], model: Description) -> dict[int, Update]:
    """By module number."""
    config, tensors = read_config(files[CONFIG]), _read_tensors(files)
    if not tensors:
        raise AdapterError("its weights file holds no tensors")
    pairs: dict[tuple[str, int, str], dict[str, str]] = defaultdict(dict)
    unused = []
    for key in tensors:
        match = KEY.fullmatch(key)
        known = match and match["name"] in PARTS and int(match["layer"]) < model.layers
        if not (match and known) or (
            pairs[match["path"], int(match["layer"]), match["name"]].setdefault(match["half"], key) != key
        ):
            unused.append(key)
    if unused:
        raise AdapterError(
            f"these tensors are not LoRA weights for a projection of this model's {model.layers} layers, "
            f"and nothing else is supported: {_some(unused)}"
        )
    if halves := [key for pair in pairs.values() if len(pair) == 1 for key in pair.values()]:
        raise AdapterError(f"lora_A and lora_B come in pairs, but these have no partner: {_some(halves)}")

    updates: dict[int, Update] = {}
    for (path, layer, name), keys in pairs.items():
        path = _configured_path(config, path, layer, name)
        rank, parts = config.rank(path), PARTS[name]
        if not 1 <= rank <= MAX_RANK:
            raise AdapterError(f"{path} has rank {rank}; ranks from 1 to {MAX_RANK} are supported")
        outputs = [model.shapes[part][1] for part in parts]
        a = _checked(keys["A"], tensors, (rank, model.shapes[parts.start][0]), rank)
        b = _checked(keys["B"], tensors, (sum(outputs), rank), rank)
        for part, piece in zip(parts, b.split(outputs), strict=True):
            update = Update(a, piece, config.scale(path))
            if updates.setdefault(layer * len(PROJECTIONS) + part, update) is not update:
                raise AdapterError(f"{PROJECTIONS[part]} of layer {layer} has two sets of tensors, one in {keys['A']}")
    return dict(sorted(updates.items()))


class _Token(msgspec.Struct):
    content: str
    id: int = -1


class _TokenLists(msgspec.Struct):
    added_tokens: list[_Token] = []
    added_tokens_decoder: dict[int, _Token] = {}


def read_added_tokens(files: Mapping[str, bytes]) -> dict[str, int]:
    """What the adapter's tokenizer adds to its vocabulary, in any of the three places that record it."""
    tokens: dict[str, int] = {}
    for name in sorted(files.keys() & {"added_tokens.json", "tokenizer.json", "tokenizer_config.json"}):
        try:
            if name == "added_tokens.json":
                tokens |= msgspec.convert(json.loads(files[name]), dict[str, int])
            else:
                lists = msgspec.convert(json.loads(files[name]), _TokenLists, strict=False)
                tokens |= {token.content: token.id for token in lists.added_tokens}
                tokens |= {token.content: number for number, token in lists.added_tokens_decoder.items()}
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise AdapterError(f"{name} is not valid: {error}") from None
    return tokens


def _read_tensors(files: Mapping[str, bytes]) -> dict[str, Tensor]:
    safe, pickled = WEIGHTS
    if safe in files:
        try:
            return safetensors.torch.load(files[safe])
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise AdapterError(f"{safe} is empty, cut off or damaged ({error})") from None
    try:
        loaded = torch.load(io.BytesIO(files[pickled]), map_location="cpu", weights_only=True)
    except Exception:  # a damaged pickle can raise nearly anything
        loaded = None
    if not isinstance(loaded, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in loaded.items()):
        raise AdapterError(f"{pickled} is damaged or holds more than tensors; save the adapter as safetensors")
    return {key: tensor.detach() for key, tensor in loaded.items()}


def _configured_path(config: LoraConfig, saved: str, layer: int, name: str) -> str:
    """The module's path as the config's patterns know it: with the trainer's prefix, or without."""
    for path in (saved, f"model.layers.{layer}.{name}") if "model." in saved else (f"model.{saved}", saved):
        if config.targets(path, layer):
            return path
    raise AdapterError(
        f"it has tensors for {saved}, which target_modules, exclude_modules or layers_to_transform leave out; "
        "adapter_config.json and the weights do not belong together"
    )


def _checked(key: str, tensors: Mapping[str, Tensor], shape: tuple[int, int], rank: int) -> Tensor:
    tensor = tensors[key]
    if tensor.shape != shape:
        raise AdapterError(
            f"{key} has shape {tuple(tensor.shape)}, but this model and rank {rank} call for {shape}; "
            "was it trained on another base model?"
        )
    if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise AdapterError(f"{key} is {tensor.dtype}; save the adapter in float32, float16 or bfloat16")
    return tensor


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(name[:200] for name in names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
