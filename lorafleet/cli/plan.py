"""`lorafleet plan`: the budget that `serve` would make, by the same formula, with no weights and no GPU."""

import os
import sys

from lorafleet.launch import hub
from lorafleet_proto import MAX_RANK
from lorafleet_router.config import Settings, format_size
from lorafleet_router.errors import StartError
from lorafleet_router.executor.budget import make_budget, merge_shard_infos
from lorafleet_shard.config import sizes
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.errors import ModelError


def plan(settings: Settings, rank: int) -> str:
    """The text to print: how the memory would be divided, and how many adapters of this rank would fit."""
    if rank > MAX_RANK:
        raise StartError(f"--rank is {rank}; ranks from 1 to {MAX_RANK} are supported")
    model_config = hub.read_model_config(settings.model, settings.quantize)
    kind = settings.device
    free = sys.maxsize  # bytes for each shard; with --memory-limit, that alone decides
    try:
        shards = model_config.split(settings.num_shard or 1)
    except ModelError as error:
        raise StartError(str(error)) from None
    if kind == "auto" or not settings.memory_limit:  # only then does this machine's own device matter
        from lorafleet_shard.platform.device import Device  # loads torch

        try:
            device = Device(kind, settings.dtype, model_config)
        except ModelError as error:
            raise StartError(f"{error}, or plan for another machine with --device and --memory-limit") from None
        kind = device.kind
        if not settings.memory_limit:
            free = device.free_memory()
        if kind == "cpu":  # the shards share its memory
            free //= len(shards)
    triton = kind == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    dtype = sizes.auto_dtype(model_config, kind) if settings.dtype == "auto" else settings.dtype
    try:
        infos = [sizes.shard_info(shard, dtype, kind, triton, free) for shard in shards]
    except ModelError as error:
        raise StartError(str(error)) from None
    infos[0].summary += f" on {kind}, {model_config.runs_in}"
    info = merge_shard_infos(infos)
    try:
        budget = make_budget(settings, info)
    except StartError as error:
        hint = "\nTo plan for a GPU, add --device cuda." if settings.device == "auto" and kind == "cpu" else ""
        raise StartError(f"{error}{hint}") from None
    pages = max(choose_lora_layout(shard, triton).pages(shard, rank) for shard in shards)
    capacity = budget.capacity
    num_adapters = min(capacity.pages // pages, capacity.slots)
    lines = [
        f"Model: {settings.model} ({info.summary})",
        budget.table(),
        f"It fits, with {capacity.blocks * capacity.block_tokens:,} KV tokens and "
        f"{num_adapters:,} adapters of rank {rank} on all projections "
        f"({format_size(pages * info.sizes.page)} each) in the pool.",
    ]
    if model_config.expert_layers:
        expert_pages = max(choose_lora_layout(shard, triton).expert_pages(shard, rank) for shard in shards)
        lines.append(
            f"LoRA of that rank on the routed experts adds {format_size(expert_pages * info.sizes.page)} to an "
            f"adapter, and {min(capacity.pages // (pages + expert_pages), capacity.slots):,} such adapters fit."
        )
    if len(shards) > 1:
        lines.append("These sizes are those of each shard, and fit the one with the largest part.")
    if kind == "cuda":
        lines.append("On a GPU, warm-up measures the scratch, and makes the budget again if it finds more.")
    return "\n".join(lines)
