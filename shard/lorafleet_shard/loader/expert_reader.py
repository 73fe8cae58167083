"""Reads an adapter's LoRA on routed experts, from any of the layouts that trainers save, into one stack a projection.

Below the experts' module, such as "layers.0.mlp.experts", the tensors are named in one of these ways:

    lora_A, base_layer.lora_A   PEFT's `target_parameters`, with all experts side by side in one matrix
    0.gate_proj.lora_A          a module for each expert; also 0.w1, and Unsloth's gate_up_projs.0
    w1.lora_A                   Tinker's, with the experts along a first dimension, of size 1 if they share the matrix
"""

import re
from collections import defaultdict

from torch import Tensor

from lorafleet_proto import MAX_RANK
from lorafleet_shard.config.experts import DOWN, GATE, UP, ExpertsConfig
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.loader.expert_layout import is_grouped_by_expert
from lorafleet_shard.loader.peft_config import LoraConfig
from lorafleet_shard.loader.peft_file import PeftFile
from lorafleet_shard.lora.weights import LoRALayerWeights

# The projections that each name of a module stands for.
NAMES = {
    **{name: (name,) for name in (GATE, UP, DOWN)},
    **{"w1": (GATE,), "w3": (UP,), "w2": (DOWN,)},
    **{"gate_up_projs": (GATE, UP), "down_projs": (DOWN,)},
}
A = "lora_A.weight"
B = "lora_B.weight"
OWN_MODULE = re.compile(r"(?P<before>\d{1,9}\.)?(?P<name>\w+)\.(?P<after>\d{1,9}\.)?lora_[AB]\.weight")


class ExpertReader:
    """Reads the experts of one layer into `loras`, by projection. `settings` goes into the digest."""

    def __init__(self, file: PeftFile, config: LoraConfig, model_config: ModelConfig, layer: int, module: str) -> None:
        self._file = file
        self._config = config
        self._experts: ExpertsConfig = model_config.expert_layers[layer]
        self._hidden_size = self._experts.input_size(model_config.hidden_size)
        self._layer = layer
        self._module = module
        saved = file.saved_paths[module]
        self._path = saved if "model." in saved else f"model.{saved}"  # as the config's patterns know it
        self.loras: dict[str, LoRALayerWeights] = {}
        self.settings: list[object] = []
        if config.use_dora or config.lora_bias:
            option = "use_dora" if config.use_dora else "lora_bias"
            raise AdapterError(f"{option} is not supported on experts; train them with plain LoRA, or leave them out")
        self._read_parameters()
        self._read_modules()

    def _read_parameters(self) -> None:
        """PEFT wraps the module once for each parameter that it targets, so the first one's tensors lie deeper."""
        if not (self._file.key(self._module, A) or self._file.key(self._module, B)):
            return
        stacks = [stack for stack in self._experts.stacks if self._config.targets_parameter(f"{self._path}.{stack}")]
        if len(stacks) != 1 + bool(self._file.key(self._module, f"base_layer.{A}")):
            raise AdapterError(
                f"its tensors for {self._path} are not those of the parameters that target_parameters names; "
                "adapter_config.json and the weights do not belong together"
            )
        prefixes = dict(zip(stacks, ["base_layer.", ""][-len(stacks) :], strict=True))
        swapped = self._has_swapped_sides(prefixes)
        by_expert = {stack: is_grouped_by_expert(self._config, self._experts, stack) for stack in stacks}
        self.settings += [stacks, swapped, by_expert]
        count = self._experts.num_experts
        for stack, prefix in prefixes.items():
            rank, scaling = self._rank_and_scaling(f"{self._path}.{stack}")
            outputs, inputs = self._experts.matrix_shape(stack, self._hidden_size)
            a_size, b_size = (outputs, inputs) if swapped else (inputs, outputs)
            why = f"this model's {stack} with rank {rank}"
            lora_a = self._file.take_as_saved(self._module, prefix + A, (count * rank, a_size), why)
            # Unsloth may save its own order in three dimensions, so that PEFT cannot take it for the other.
            has_expert_axis = len(self._file.shape(self._module, prefix + B)) == 3
            b_shape = (b_size, count, rank) if has_expert_axis else (b_size, count * rank)
            lora_b = self._file.take_as_saved(self._module, prefix + B, b_shape, why).flatten(1)
            lora_a = lora_a.unflatten(0, (count, rank))
            if has_expert_axis or by_expert[stack]:
                lora_b = lora_b.unflatten(1, (count, rank)).permute(1, 0, 2)
            else:
                lora_b = lora_b.unflatten(1, (rank, count)).permute(2, 0, 1)
            if swapped:
                lora_a, lora_b = lora_b.mT, lora_a.mT
            self._set(self._experts.stacks[stack], LoRALayerWeights(lora_a, lora_b, scaling))

    def _has_swapped_sides(self, prefixes: dict[str, str]) -> bool:
        """Whether A lies along the outputs and B along the inputs, as some versions of PEFT have it.

        The shapes tell, unless every matrix is square. Up to 0.18, PEFT took every stack for (experts, inputs,
        outputs), and in 0.19.0 for (experts, outputs, inputs). Versions that wrote no number are older still.
        """
        for stack, prefix in prefixes.items():
            outputs, inputs = self._experts.matrix_shape(stack, self._hidden_size)
            if outputs != inputs:
                return self._file.size(self._module, prefix + A, dimension=1) == outputs
        version = tuple(map(int, re.findall(r"\d{1,9}", str(self._config.peft_version))[:3]))
        if version < (0, 19):
            return not self._experts.transposed
        return self._experts.transposed and version < (0, 19, 1)

    def _read_modules(self) -> None:
        """Whatever is not read here is left over in the file, which refuses the adapter."""
        known = {name for stack in self._experts.stacks.values() for name in stack}
        names = NAMES if GATE in known else NAMES | {"w1": (UP,)}  # Tinker's, whose w3 is then empty
        by_name: dict[str, dict[int, LoRALayerWeights]] = defaultdict(dict)
        matches = filter(None, map(OWN_MODULE.fullmatch, self._file.roles(self._module)))
        for prefix, match in {match[0][: -len(A)]: match for match in matches}.items():
            name = match["name"]
            if name not in names or not set(names[name]) <= known or self._take_if_empty(prefix):
                continue
            if not (number := match["before"] or match["after"]):
                self._set(names[name], self._read_module(prefix, names[name], stacked=True))
            elif (expert := int(number[:-1])) < self._experts.num_experts and expert not in by_name[name]:
                by_name[name][expert] = self._read_module(prefix, names[name], stacked=False)
        for name, loras in by_name.items():
            self._set(names[name], _stack(loras, self._experts.num_experts))

    def _take_if_empty(self, prefix: str) -> bool:
        """Whether both of a module's matrices are there but have no elements, and so change nothing."""
        shapes = {prefix + role: self._file.shape(self._module, prefix + role) for role in (A, B)}
        if not all(0 in shape for shape in shapes.values()):
            return False
        for role, shape in shapes.items():
            self._file.take(self._module, role, shape)
        return True

    def _read_module(self, prefix: str, projections: tuple[str, ...], stacked: bool) -> LoRALayerWeights:
        """The LoRA of one expert, or if it is `stacked`, of all."""
        path = f"{self._path}.{prefix[:-1]}"
        if not self._config.targets(path, self._layer):
            raise AdapterError(
                f"it has tensors for {path}, which target_modules, exclude_modules or layers_to_transform leave out; "
                "adapter_config.json and the weights do not belong together"
            )
        rank, scaling = self._rank_and_scaling(path)
        size = self._experts.intermediate_size
        inputs, outputs = (size, self._hidden_size) if DOWN in projections else (self._hidden_size, size)

        def take(role: str, *shape: int) -> Tensor:
            why = f"this model with rank {rank}"
            if not stacked:
                return self._file.take_as_saved(self._module, prefix + role, shape, why)
            count = self._experts.num_experts
            is_shared = self._file.shape(self._module, prefix + role)[:1] == (1,)
            saved = self._file.take_as_saved(self._module, prefix + role, (1 if is_shared else count, *shape), why)
            return saved.expand(count, *shape)

        return LoRALayerWeights(take(A, rank, inputs), take(B, len(projections) * outputs, rank), scaling)

    def _rank_and_scaling(self, path: str) -> tuple[int, float]:
        rank = self._config.rank(path)
        if not 1 <= rank <= MAX_RANK:
            raise AdapterError(f"{path} has rank {rank}; ranks from 1 to {MAX_RANK} are supported")
        scaling = self._config.scaling(path)
        self.settings.append(scaling)
        return rank, scaling

    def _set(self, projections: tuple[str, ...], lora: LoRALayerWeights) -> None:
        """The gate and up of one stack share its A, and each gets its own rows of B."""
        count = len(projections)
        if self._experts.interleaved:
            parts = [lora.lora_b[:, first::count] for first in range(count)]
        else:
            parts = list(lora.lora_b.chunk(count, 1))
        for name, lora_b in zip(projections, parts, strict=True):
            if name in self.loras:
                raise AdapterError(f"the {name} of {self._module} has two sets of tensors")
            self.loras[name] = LoRALayerWeights(lora.lora_a, lora_b, lora.scaling)


def _stack(loras: dict[int, LoRALayerWeights], num_experts: int) -> LoRALayerWeights:
    """One LoRA of all experts, at the highest rank of any. Zeros fill the other ranks, and experts that have none."""
    widest = max(loras.values(), key=lambda lora: lora.rank)
    # Mostly all have one dtype and one scaling, and then nothing needs float32, which would double the memory.
    are_alike = len({(lora.lora_a.dtype, lora.lora_b.dtype, lora.scaling) for lora in loras.values()}) == 1
    like = widest if are_alike else widest.to_float32()
    lora_a = like.lora_a.new_zeros(num_experts, *like.lora_a.shape)
    lora_b = like.lora_b.new_zeros(num_experts, *like.lora_b.shape)
    for expert, lora in loras.items():
        lora_a[expert, : lora.rank] = lora.lora_a
        lora_b[expert, :, : lora.rank] = lora.lora_b if are_alike else lora.lora_b.float() * lora.scaling
    return LoRALayerWeights(lora_a, lora_b, scaling=widest.scaling if are_alike else 1)
