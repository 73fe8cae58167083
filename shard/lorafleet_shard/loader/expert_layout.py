"""Tells from adapter_config.json in which order a LoRA on stacked experts has the columns of B.

PEFT takes the experts in turn, and some versions of Unsloth put each expert's columns side by side. The tensors' names
and shapes are the same, so only the notes that Unsloth leaves in the config can tell.
"""

from typing import Any

from lorafleet_shard.config.experts import GATE_UP, ExpertsConfig
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.loader.peft_config import LoraConfig

RANK_MAJOR = "rank_major"
GROUPED_BY_EXPERT = "grouped_by_expert"


def is_grouped_by_expert(config: LoraConfig, experts: ExpertsConfig, stack: str) -> bool:
    layout = _stated_layout(config, stack)
    if layout is None:
        return _is_from_older_unsloth(config, experts)
    if layout not in (RANK_MAJOR, GROUPED_BY_EXPERT):
        raise AdapterError(
            f"adapter_config.json gives {stack} the lora_B_layout {layout!r}; "
            f"only {RANK_MAJOR!r} and {GROUPED_BY_EXPERT!r} are supported"
        )
    return bool(layout == GROUPED_BY_EXPERT)


def is_layout_inferred(config: LoraConfig, experts: ExpertsConfig) -> bool:
    """Whether a stack counts as grouped by expert only because of who wrote the config."""
    targeted = experts.stacks.keys() & {name.rpartition(".")[2] for name in config.target_parameters}
    return _is_from_older_unsloth(config, experts) and any(_stated_layout(config, stack) is None for stack in targeted)


def _stated_layout(config: LoraConfig, stack: str) -> Any:
    """Unsloth states it for all stacks if they agree, and for each one. PEFT keeps only the copy in `auto_mapping`."""
    of_stack = ("parameters", stack, "lora_B_layout")
    return (
        config.lora_B_layout
        or _nested(config.unsloth_fused_expert_lora, *of_stack)
        or _nested(config.auto_mapping, "lora_B_layout")
        or _nested(config.auto_mapping, "unsloth_fused_expert_lora", *of_stack)
    )


def _is_from_older_unsloth(config: LoraConfig, experts: ExpertsConfig) -> bool:
    """For a config that states no layout. Unsloth has always left experts with no gate to PEFT."""
    return bool(_nested(config.auto_mapping, "unsloth_fixed")) and GATE_UP in experts.stacks


def _nested(value: Any, *keys: str) -> Any:
    """`value[key][key]...`, or None if the JSON has another form."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
