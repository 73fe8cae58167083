"""Before a Transformers class serves anyone: a short batch through this engine, against the class left to itself."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from lorafleet_proto import BASE_SLOT
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import EMBEDDING, HEAD
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.models.inspection import refusal
from lorafleet_shard.models.interface import Model
from lorafleet_shard.models.transformers_model import ATTN_IMPLEMENTATION, TransformersModel
from lorafleet_shard.platform.device import is_out_of_memory
from lorafleet_shard.runner.model_runner import ModelRunner
from lorafleet_shard.warmup.self_check.tolerance import token_errors

TOKENS = 20  # more than a block
PROMPT = 4  # the other tokens are decoded one by one, so that any state outside the KV cache shows
# In half precision, two right ways of adding up already differ by a few hundredths.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
LOGITS = 60  # far enough from zero to show any cap


class StandIn(nn.Module):
    """Stands in for the embedding or the head while the class runs by itself."""

    def __init__(self, function: Callable[[Tensor], Tensor], weight: Tensor) -> None:
        super().__init__()
        self.forward = function
        self.weight = weight


@torch.inference_mode()
def run(runner: ModelRunner, model: Model) -> None:
    assert isinstance(model, TransformersModel)
    try:
        reason = _compare(runner, model)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise refusal(model.config.model_type, error) from None
    if reason:
        raise refusal(model.config.model_type, reason)


def _compare(runner: ModelRunner, model: TransformersModel) -> str | None:
    hf_model = model.hf_model
    model_config = model.config
    where = model.embedding.device
    tokens = _draw_tokens(runner.workspace)
    length = tokens.shape[1]
    own_embedding = hf_model.get_input_embeddings()
    edges = [0, *range(min(PROMPT, length - 1), length + 1)]
    found = _through_engine(runner, tokens, edges)

    first = torch.arange(min(8, len(model.embedding)), device=where)
    own_embedding.padding_idx = None  # it may lie outside this shard's rows
    if not torch.allclose(own_embedding(first), model.embedding[first] * model_config.embedding_scale, rtol=0.02):
        return "its embedding does more than look a row up"

    ramp = torch.linspace(-LOGITS, LOGITS, model_config.vocab_size).to(model.embedding)
    hidden = list[Tensor]()

    def embed(ids: Tensor) -> Tensor:
        return runner.embed_and_head.embed(ids.flatten(), np.zeros(ids.numel(), np.int64)).view(*ids.shape, -1)

    def head(x: Tensor) -> Tensor:
        hidden.append(x)
        return (ramp if model.head_bias is None else ramp + model.head_bias)[None, None].clone()

    hf_model.set_submodule(model_config.module_path(EMBEDDING), StandIn(embed, model.embedding))
    hf_model.set_submodule(model_config.module_path(HEAD), StandIn(head, model.embedding))
    hf_model.set_attn_implementation("eager")
    try:
        logits = hf_model(input_ids=tokens.to(where), use_cache=False).logits
    finally:
        hf_model.set_attn_implementation(ATTN_IMPLEMENTATION)
        hf_model.set_submodule(model_config.module_path(EMBEDDING), own_embedding)

    allowed = TOLERANCE[found.dtype]
    if not (distance := _distance(found, hidden[0].float(), model_config)) <= allowed:
        return f"with paged attention its hidden states are off by {distance:.3g}, and {allowed} is allowed"
    if (
        not _distance(runner.embed_and_head.postprocess_logits(ramp[None].clone()), logits[0].float(), model_config)
        <= allowed / 10
    ):
        return "it changes its logits in a way that is not supported"
    return None


def _draw_tokens(workspace: Workspace) -> Tensor:
    """(rows, tokens), as many as fit. They are the same on every shard."""
    capacity = workspace.capacity
    rows = min(2, capacity.rows, capacity.blocks)
    length = min(TOKENS, capacity.context, capacity.blocks // rows * BLOCK_TOKENS, capacity.prefill_tokens // rows + 2)
    return torch.randint(workspace.model_config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))


def _through_engine(runner: ModelRunner, tokens: Tensor, edges: list[int]) -> Tensor:
    """(rows, tokens, hidden), by a step from each of the edges to the next. The rows' blocks are interleaved."""
    rows, length = tokens.shape
    pieces = []
    for start, end in pairwise(edges):
        step = pb.StepRequest(rows=range(rows), positions=[start] * rows, counts=[end - start] * rows)
        step.samples.extend([False] * rows)
        step.tokens.extend(tokens[:, start:end].flatten().tolist())
        for row in range(rows) if start == 0 else ():
            step.starts.add(row=row, slot=BASE_SLOT)
            for index in range(math.ceil(length / BLOCK_TOKENS)):
                step.new_blocks.extend((row, index, 1 + index * rows + row))
        pieces.append(runner.forward(runner.accept(step)).view(rows, end - start, -1).clone())
    return torch.cat(pieces, 1)


def _distance(found: Tensor, expected: Tensor, model_config: ModelConfig) -> float:
    """The relative error of the worst token, or of the median one where sound rounding can carry a few far off.

    It can in half precision, and wherever it may send a token to other experts.
    """
    errors = token_errors(found, expected)
    every_token_counts = found.dtype == torch.float32 and not model_config.has_experts
    return float(errors.max() if every_token_counts else errors.median())
