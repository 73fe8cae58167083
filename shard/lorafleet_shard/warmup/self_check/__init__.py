"""Checks the Triton kernels against plain PyTorch before a GPU serves anyone, on that GPU and at the model's own sizes.

Triton compiles a kernel anew for each GPU and each set of sizes, so tests that ran elsewhere do not vouch for it.
"""

import torch

from lorafleet_shard.models.interface import Model
from lorafleet_shard.runner.model_runner import ModelRunner
from lorafleet_shard.warmup.self_check.embed_and_head import check_embed_and_head
from lorafleet_shard.warmup.self_check.forward import check_forward


@torch.inference_mode()
def run(runner: ModelRunner, model: Model, seed: int = 0) -> None:
    """Raises a `ModelError` at the first difference. It overwrites LoRA slot 1, some pages and some KV blocks.

    All shards of a group must call it, and they run the same steps.
    """
    # Imported late, because a CPU installation has no Triton.
    from lorafleet_shard.warmup.self_check.sampling import check_sampling

    check_embed_and_head(runner, model, seed)
    check_forward(runner, model, seed)
    if runner.samples:
        check_sampling(runner.workspace.device)
