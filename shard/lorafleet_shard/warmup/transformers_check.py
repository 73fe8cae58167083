"""Checks a Transformers class before it serves anyone: a short batch through this engine, against the class by itself.

The engine runs the class with paged attention, and with its own embedding and LM head. That is right only if the class
has no habit that its config hides, such as state outside the KV cache or a change to its logits.
"""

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

TOKENS = 20  # in each sequence, which is more than a block
PROMPT = 4  # so many are prefilled. The others are decoded one by one, so that any state outside the KV cache shows
# The relative error allowed in the hidden states. In half precision, two right orders of adding up already differ by a
# few hundredths.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
MAX_LOGIT = 60  # far enough from zero to show any soft cap


class StandIn(nn.Module):
    """Stands in for the embedding or the head while the class runs by itself."""

    def __init__(self, function: Callable[[Tensor], Tensor], weight: Tensor) -> None:
        super().__init__()
        self.forward = function
        self.weight = weight


@torch.inference_mode()
def run(runner: ModelRunner, model: Model) -> None:
    """Raises a `ModelError` if the class gives other answers in the engine, or fails for any reason but memory."""
    assert isinstance(model, TransformersModel)
    try:
        reason = _find_difference(runner, model)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise refusal(model.config.model_type, error) from None
    if reason:
        raise refusal(model.config.model_type, reason)


def _find_difference(runner: ModelRunner, model: TransformersModel) -> str | None:
    """Compares the embeddings, the hidden states and the logits. Returns the reason to refuse the class, if any."""
    model_config = model.config
    tokens = _draw_tokens(runner.workspace)
    found_hidden = _through_engine(runner, tokens)

    if not _embedding_is_a_lookup(model):
        return "its embedding does more than look a row up"

    # Both sides get the same made-up output of the head, so that only what they do after it is compared.
    raw_logits = torch.linspace(-MAX_LOGIT, MAX_LOGIT, model_config.vocab_size).to(model.embedding)
    expected_hidden, expected_logits = _through_transformers(runner, model, tokens, raw_logits)

    allowed = TOLERANCE[found_hidden.dtype]
    hidden_error = _relative_error(found_hidden, expected_hidden.float(), model_config)
    if not hidden_error <= allowed:  # written so that NaN fails too
        return f"with paged attention its hidden states are off by {hidden_error:.3g}, and {allowed} is allowed"
    found_logits = runner.embed_and_head.postprocess_logits(raw_logits[None].clone())
    logits_error = _relative_error(found_logits, expected_logits.float(), model_config)
    if not logits_error <= allowed / 10:
        return "it changes its logits in a way that is not supported"
    return None


def _draw_tokens(workspace: Workspace) -> Tensor:
    """Random token ids as (rows, tokens), as many as the capacity allows. They are the same on every shard."""
    capacity = workspace.capacity
    rows = min(2, capacity.rows, capacity.blocks)
    fits_kv_cache = capacity.blocks // rows * BLOCK_TOKENS
    fits_step = capacity.prefill_tokens // rows + 2  # a step has a token for each row too, and the last is decoded
    length = min(TOKENS, capacity.context, fits_kv_cache, fits_step)
    return torch.randint(workspace.model_config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))


def _through_engine(runner: ModelRunner, tokens: Tensor) -> Tensor:
    """The hidden states as (rows, tokens, hidden_size), from one prefill step and then a decode step for each token."""
    rows, length = tokens.shape
    prompt_length = min(PROMPT, length - 1)
    step_boundaries = [0, *range(prompt_length, length + 1)]
    step_outputs = []
    for start, end in pairwise(step_boundaries):
        step = pb.StepRequest(rows=range(rows), positions=[start] * rows, counts=[end - start] * rows)
        step.samples.extend([False] * rows)
        step.tokens.extend(tokens[:, start:end].flatten().tolist())
        if start == 0:
            for row in range(rows):
                step.starts.add(row=row, slot=BASE_SLOT)
                for index in range(math.ceil(length / BLOCK_TOKENS)):
                    block = 1 + index * rows + row  # the rows' blocks are interleaved, and block 0 is reserved
                    step.new_blocks.extend((row, index, *runner.workspace.blocks_in_groups(block)))
        hidden = runner.forward(runner.accept(step))
        step_outputs.append(hidden.view(rows, end - start, -1).clone())
    return torch.cat(step_outputs, 1)


def _embedding_is_a_lookup(model: TransformersModel) -> bool:
    """Whether the class's embedding module gives the rows of its table, times the scale that the config knows of."""
    hf_embedding = model.hf_model.get_input_embeddings()
    hf_embedding.padding_idx = None  # it may lie outside this shard's rows
    ids = torch.arange(min(8, len(model.embedding)), device=model.embedding.device)
    return torch.allclose(hf_embedding(ids), model.embedding[ids] * model.config.embedding_scale, rtol=0.02)


def _through_transformers(
    runner: ModelRunner, model: TransformersModel, tokens: Tensor, raw_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs the class by itself on whole sequences, with its eager attention and no cache.

    Returns the hidden states that reach its head, as (rows, tokens, hidden_size), and the logits that it makes of
    `raw_logits`, as (1, vocabulary). The head stays replaced, since the engine never calls the class's.
    """
    hf_model = model.hf_model
    hf_embedding = hf_model.get_input_embeddings()
    head_inputs = []

    def embed(ids: Tensor) -> Tensor:  # by the engine, since this shard may hold only a part of the table
        return runner.embed_and_head.embed(ids.flatten(), np.full(ids.numel(), BASE_SLOT)).view(*ids.shape, -1)

    def head(x: Tensor) -> Tensor:
        head_inputs.append(x)
        biased = raw_logits if model.head_bias is None else raw_logits + model.head_bias
        return biased[None, None].clone()

    hf_model.set_submodule(model.config.module_path(EMBEDDING), StandIn(embed, model.embedding))
    hf_model.set_submodule(model.config.module_path(HEAD), StandIn(head, model.embedding))
    hf_model.set_attn_implementation("eager")
    try:
        logits = hf_model(input_ids=tokens.to(model.embedding.device), use_cache=False).logits
    finally:
        hf_model.set_attn_implementation(ATTN_IMPLEMENTATION)
        hf_model.set_submodule(model.config.module_path(EMBEDDING), hf_embedding)
    return head_inputs[0], logits[0]


def _relative_error(found: Tensor, expected: Tensor, model_config: ModelConfig) -> float:
    """The relative error of the worst token, or of the median one where correct rounding can carry a few far off.

    Rounding can do that in half precision, and in a mixture of experts, where it may send a token to other experts.
    """
    errors = token_errors(found, expected)
    every_token_counts = found.dtype == torch.float32 and not model_config.has_experts
    return float(errors.max() if every_token_counts else errors.median())
