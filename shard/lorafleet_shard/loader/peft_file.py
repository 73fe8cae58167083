"""A PEFT adapter's tensors, by module and role. Each is taken once; what is never taken refuses the adapter."""

import hashlib
import io
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
import torch
from torch import Tensor

from lorafleet_shard.config.modules import VISION_PREFIXES, strip_wrappers
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.loader.sources import WEIGHTS
from lorafleet_shard.lora.packed import raw_bytes

SPELLINGS = {
    "lora_magnitude_vector.weight": "lora_magnitude_vector",
    "modules_to_save.weight": "weight",
    "token_adapter.base_layer.weight": "base_layer.weight",
    "modules_to_save.bias": "bias",
    "original_module.weight": "base_layer.weight",
    "base_layer.bias": "bias",
}
NEVER_READ = ("lora_velora_embed", "lora_monteclora_sampler.", "original_module.bias")  # by PEFT, once it is trained
LONGEST_PATH = 256
HASH_LANES = 5  # part of the digest's definition; coprime with the 14 tensors of a layer, so the lanes are even
HASHERS = ThreadPoolExecutor(thread_name_prefix="hash")


class PeftFile:
    """An adapter's weights file. A tensor's role is the rest of its key after the module, such as "lora_A.weight"."""

    def __init__(self, files: Mapping[str, bytes], modules: Mapping[str, str]) -> None:
        """`modules` has the name by which to ask for each module, under its unwrapped path."""
        self._tensors = _read_tensors(files)
        if not self._tensors:
            raise AdapterError("its weights file holds no tensors")
        self.saved_paths: dict[str, str] = {}  # each module's path with the trainer's prefix
        self._keys: dict[tuple[str, str], str] = {}
        owners = {
            key: _owner(key, modules) for key in self._tensors if not strip_wrappers(key).startswith(VISION_PREFIXES)
        }
        if strangers := [key for key, owner in owners.items() if not owner]:
            if experts := [key for key in strangers if ".experts." in key]:
                raise AdapterError(f"LoRA on experts is not supported; train it without these: {_some(experts)}")
            raise AdapterError(f"these tensors belong to no module of this model that may change: {_some(strangers)}")
        if not owners:
            raise AdapterError("it changes only how the model sees images, and this server takes text")
        for key, owner in sorted(owners.items()):
            module = modules[owner]
            saved_role = strip_wrappers(key).removeprefix(owner)
            role = saved_role[1:].replace(".default", "")
            if role.startswith(NEVER_READ):
                continue
            # With save_embedding_layers, PEFT writes some tensors under two names.
            first = self._keys.setdefault((module, SPELLINGS.get(role, role)), key)
            if first != key and raw_bytes(self._tensors[first]) != raw_bytes(self._tensors[key]):
                raise AdapterError(f"{module} has two sets of tensors: {first[:200]} and {key[:200]}")
            self.saved_paths[module] = key.removesuffix(saved_role).removeprefix("base_model.model.")
        self._left = set(self._keys.values())
        # Hashing takes as long as all the rest, so it runs meanwhile, on several cores.
        self._names = sorted(self._keys)
        tensors = [self._tensors[self._keys[name]] for name in self._names]
        self._hashes = [HASHERS.submit(_hash, tensors[lane::HASH_LANES]) for lane in range(HASH_LANES)]

    def key(self, module: str, role: str) -> str | None:
        return self._keys.get((module, role))

    def size(self, module: str, role: str, dimension: int) -> int:
        """0 if there is no such matrix."""
        key = self.key(module, role)
        return self._tensors[key].shape[dimension] if key and self._tensors[key].ndim == 2 else 0

    def take(self, module: str, role: str, shape: tuple[int, ...], why: str = "this model") -> Tensor:
        return self.take_as_saved(module, role, shape, why).float()

    def take_as_saved(self, module: str, role: str, shape: tuple[int, ...], why: str) -> Tensor:
        """`why` names what calls for that tensor and shape."""
        if (key := self.key(module, role)) is None:
            raise AdapterError(f"{why} calls for {module}.{role}, which the weights file lacks")
        tensor = self._tensors[key]
        if tensor.shape != shape:
            raise AdapterError(
                f"{key} has shape {tuple(tensor.shape)}, but {why} calls for {shape}; "
                "was it trained on another base model?"
            )
        if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            raise AdapterError(f"{key} is {tensor.dtype}; save the adapter in float32, float16 or bfloat16")
        self._left.discard(key)
        return tensor

    def check_all_taken(self) -> None:
        if self._left:
            raise AdapterError(
                f"adapter_config.json switches on nothing supported that would use these tensors: {_some(self._left)}"
            )

    def digest(self, settings: object) -> str:
        """Of the tensors as saved, however their keys are spelt, and of nothing local, so that replicas agree on it."""
        hashes = [lane.result() for lane in self._hashes]
        return hashlib.sha256(repr((settings, self._names, hashes)).encode()).hexdigest()


def _owner(key: str, modules: Mapping[str, str]) -> str:
    """The longest of the paths that the key begins with, or nothing."""
    path = strip_wrappers(key)[:LONGEST_PATH]
    while (path := path.rpartition(".")[0]) and path not in modules:
        pass
    return path


def _hash(tensors: list[Tensor]) -> str:
    state = hashlib.sha256(repr([(tensor.dtype, tuple(tensor.shape)) for tensor in tensors]).encode())
    for tensor in tensors:
        state.update(raw_bytes(tensor))
    return state.hexdigest()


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
    if not isinstance(loaded, dict) or not all(isinstance(k, str) and _is_plain(v) for k, v in loaded.items()):
        raise AdapterError(f"{pickled} is damaged or holds more than tensors; save the adapter as safetensors")
    return {key: tensor.detach() for key, tensor in loaded.items()}


def _is_plain(value: object) -> bool:
    """Dense, and with every element really stored."""
    if not isinstance(value, Tensor) or not value.is_cpu or value.layout != torch.strided or value.is_quantized:
        return False
    return value.nbytes <= value.untyped_storage().nbytes()


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(name[:200] for name in names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
