"""Before a GPU serves anyone: its Triton kernels against plain PyTorch, at the model's own sizes."""

import torch

from lorafleet_shard.models.interface import Model
from lorafleet_shard.runner.model_runner import ModelRunner
from lorafleet_shard.warmup.self_check.embed_and_head import check_embed_and_head
from lorafleet_shard.warmup.self_check.forward import check_forward


@torch.inference_mode()
def run(runner: ModelRunner, model: Model, seed: int = 0) -> None:
    """Raises a `ModelError` at the first difference. It overwrites slot 1, some pages and some blocks.

    All shards of a group must call it, and they run the same steps.
    """
    from lorafleet_shard.warmup.self_check.sampling import (
        check_sampling,  # late, because a CPU installation has no Triton
    )

    check_embed_and_head(runner, model, seed)
    check_forward(runner, model, seed)
    if runner.samples:
        check_sampling(runner.workspace.device)
