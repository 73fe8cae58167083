"""The sizes and tensors of a mixture of experts (MoE), which `models.experts` runs.

A router gives each token a few of the layer's experts, each a small MLP, and the weights with which their outputs are
summed. Under tensor parallelism a shard holds some columns of every expert, as it does of an ordinary MLP. So all
shards have equal work whatever the router chooses, and the block needs no collective of its own.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from lorafleet_shard.config.blocks import BlockContext, ProjectionSpec
from lorafleet_shard.config.tensor_parallel import divide_aligned

GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
GATE_UP = "gate_up_proj"  # the stack that holds both
# A layer's experts are the rows of one matrix, in which each starts at a multiple of this, and so at a CPU's panel.
ROW_ALIGNMENT = 32
ROUTING_ELEMENTS = 32  # room for the indexes and work lists of one pair of a token and an expert, even in 16 bits


class Activation(Enum):
    """What an expert computes between its projections."""

    SILU = auto()  # silu(gate) * up
    GELU = auto()  # gelu(gate) * up, in the tanh form
    CLAMPED = auto()  # gate * sigmoid(alpha * gate) * (up + 1), with gate <= limit and |up| <= limit, as in gpt-oss
    RELU_SQUARED = auto()  # relu(up) ** 2; such an expert has no gate


@dataclass(frozen=True)
class RouterConfig:
    """How a token's logits become its experts and their weights.

    A softmax over the top k alone, as in gpt-oss, is the same as a softmax over all that is then normalised.
    """

    top_k: int
    normalize: bool = True  # the chosen experts' scores are divided by their sum
    sigmoid: bool = False  # the scores are the logits' sigmoids, and not their softmax
    scale: float = 1  # multiplies the weights at last
    # With sigmoids, the experts may form groups. Only those of the `top_groups` whose best two score most are chosen.
    num_groups: int = 1
    top_groups: int = 1
    # Names within a layer:
    module: str = "mlp.gate"  # the projection that gives the logits
    input_scale: str = ""  # beside an MLP, the weight of the router's own norm, less a factor of hidden_size ** -0.5
    choice_bias: str = ""  # with sigmoids, a tensor that is added to the scores for the choice, but not for the weights
    expert_scales: str = ""  # a tensor with a factor on each expert's weight


@dataclass(frozen=True)
class SharedExpertConfig:
    """An MLP that every token passes through, and whose output is added to that of the routed experts."""

    module: str
    intermediate_size: int
    gate: str = ""  # a projection with one output, whose sigmoid multiplies the MLP's output
    squared_relu: bool = False  # it has no gate_proj, and is otherwise a gated MLP

    @property
    def linears(self) -> tuple[tuple[str, ...], ...]:
        first = (UP,) if self.squared_relu else (GATE, UP)
        mlp = tuple(f"{self.module}.{name}" for name in first), (f"{self.module}.{DOWN}",)
        return (*mlp, (self.gate,)) if self.gate else mlp


class LatentConfig(NamedTuple):
    """A space narrower than the hidden state in which the routed experts work, as in Nemotron's LatentMoE."""

    size: int
    input_module: str  # the projection into it
    output_module: str  # the projection of the experts' weighted sum out of it


class StackedProjection(NamedTuple):
    """One projection of all the experts of a layer, and the part of each one's matrix that a shard holds."""

    layer: int
    module: str  # that of the experts, without prefixes: "layers.0.mlp.experts"
    name: str  # GATE, UP or DOWN
    num_experts: int
    inputs: range
    outputs: range

    def of_expert(self, expert: int) -> str:
        """Its name where each expert has modules of its own."""
        return f"{self.module}.{expert}.{self.name}"


@dataclass(frozen=True)
class ExpertsConfig:
    """A `BlockConfig`. It takes the MLP's place in a layer whose `intermediate_size` is 0, and else runs beside it."""

    num_experts: int
    intermediate_size: int  # of one expert
    router: RouterConfig
    activation: Activation = Activation.SILU
    alpha: float = 1  # this and the next are for `Activation.CLAMPED`
    limit: float = 0
    shared: SharedExpertConfig | None = None
    latent: LatentConfig | None = None
    # How the tensors are stored where one holds all experts. That is (experts, outputs, inputs), with the gate first.
    module: str = "mlp.experts"
    transposed: bool = False  # it is (experts, inputs, outputs)
    interleaved: bool = False  # the gate has the even outputs, and up the odd ones
    biased: bool = False

    @property
    def stacks(self) -> dict[str, tuple[str, ...]]:
        """The names of the two tensors that hold all experts, each with the projections in it."""
        first = {UP: (UP,)} if self.activation == Activation.RELU_SQUARED else {GATE_UP: (GATE, UP)}
        return {**first, DOWN: (DOWN,)}

    @property
    def linears(self) -> tuple[tuple[str, ...], ...]:
        latent = ((self.latent.input_module,), (self.latent.output_module,)) if self.latent else ()
        return (self.router.module,), *(self.shared.linears if self.shared else ()), *latent

    def input_size(self, hidden_size: int) -> int:
        """The width of what a routed expert takes and gives."""
        return self.latent.size if self.latent else hidden_size

    def projections(self, context: BlockContext) -> dict[str, ProjectionSpec]:
        """All but the routed experts. Every shard holds the whole router, and both latent projections."""
        prefix = f"layers.{context.layer}."
        hidden = range(context.hidden_size)
        specs = {self.router.module: ProjectionSpec(prefix + self.router.module, hidden, range(self.num_experts))}
        if shared := self.shared:
            columns = divide_aligned(shared.intermediate_size, context.num_shards)[context.shard]
            gate_up, (down,), *_ = shared.linears
            specs |= {name: ProjectionSpec(prefix + name, hidden, columns) for name in gate_up}
            specs[down] = ProjectionSpec(prefix + down, columns, hidden, row_parallel=True)
            if shared.gate:
                specs[shared.gate] = ProjectionSpec(prefix + shared.gate, hidden, range(1))
        if self.latent:
            size, into, out_of = self.latent
            specs[into] = ProjectionSpec(prefix + into, hidden, range(size))
            # A shard projects its own term of the experts' sum, so the shards' outputs are summed as if row-parallel.
            specs[out_of] = ProjectionSpec(prefix + out_of, range(size), hidden, row_parallel=True)
        return specs

    def stacked_projections(self, context: BlockContext) -> dict[str, StackedProjection]:
        """Those of the routed experts, by name, in the order in which they run."""
        module = f"layers.{context.layer}.{self.module}"
        hidden = range(self.input_size(context.hidden_size))
        columns = divide_aligned(self.intermediate_size, context.num_shards)[context.shard]
        ranges = {GATE: (hidden, columns), UP: (hidden, columns), DOWN: (columns, hidden)}
        names = [name for names in self.stacks.values() for name in names]
        return {name: StackedProjection(context.layer, module, name, self.num_experts, *ranges[name]) for name in names}

    def matrix_shape(self, stack: str, hidden_size: int) -> tuple[int, int]:
        """(outputs, inputs) of one expert in one of `stacks`."""
        if stack == DOWN:
            return self.input_size(hidden_size), self.intermediate_size
        return len(self.stacks[stack]) * self.intermediate_size, self.input_size(hidden_size)

    def tensor_shapes(self, context: BlockContext) -> dict[str, tuple[int, ...]]:
        """With the experts stacked. `models.expert_checkpoint` has the other ways to store them."""
        router_tensors = filter(None, [self.router.choice_bias, self.router.expert_scales])
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(router_tensors, (self.num_experts,))
        if self.router.input_scale:
            shapes[self.router.input_scale] = (context.hidden_size,)
        for stack in self.stacks:
            outputs, inputs = self.matrix_shape(stack, context.hidden_size)
            matrix = (inputs, outputs) if self.transposed else (outputs, inputs)
            shapes[f"{self.module}.{stack}"] = (self.num_experts, *matrix)
            if self.biased:
                shapes[f"{self.module}.{stack}_bias"] = (self.num_experts, outputs)
        return {f"model.layers.{context.layer}.{name}": shape for name, shape in shapes.items()}

    def stacked_rows(self, stack: str, context: BlockContext) -> int:
        """The rows of the one matrix in which a shard holds a stack, with their padding."""
        projections = self.stacked_projections(context)
        rows = sum(len(projections[name].outputs) for name in self.stacks[stack])
        return self.num_experts * (rows + -rows % ROW_ALIGNMENT)

    def adds_bias(self, stack: str, context: BlockContext) -> bool:
        """The shards' outputs of DOWN are summed, so only the first adds its bias."""
        return self.biased and (stack != DOWN or context.shard == 0)

    def weight_bytes(self, context: BlockContext, item: int) -> int:
        """The biases and the router's vectors, in float32 at most. `sizes` counts the matrices."""
        biases = sum(self.stacked_rows(stack, context) for stack in self.stacks if self.adds_bias(stack, context))
        router_tensors = bool(self.router.choice_bias) + bool(self.router.expert_scales)
        norms = 4 * context.hidden_size if self.router.input_scale else 0  # which `sizes` does not know by their names
        return 4 * (biases + router_tensors * self.num_experts) + item * norms

    def activation_elements(self, context: BlockContext) -> int:
        """Each pair of a token and an expert has its input, its output, and up to four vectors in between."""
        columns = len(self.stacked_projections(context)[UP].outputs)
        pair = 2 * context.hidden_size + 4 * columns + ROUTING_ELEMENTS
        shared = 5 * self.shared.intermediate_size + 3 * context.hidden_size if self.shared else 0
        beside_mlp = 3 * context.hidden_size if self.router.input_scale else 0
        latent = 3 * self.latent.size + 2 * context.hidden_size if self.latent else 0
        return self.router.top_k * pair + 2 * self.num_experts + shared + beside_mlp + latent
