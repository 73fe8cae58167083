"""How the self-check measures a difference, and what it says of one that is too large."""

import torch
from torch import Tensor

from lorafleet_shard.errors import ModelError
from lorafleet_shard.platform.device import Device

LEAST_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.03}


def token_errors(found: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each vector along the last dimension."""
    expected = expected.float()
    errors: Tensor = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(torch.finfo().tiny)
    return errors


def require_within(error: float, allowed: float, what: str, device: Device) -> None:
    """NaN is never within."""
    if not error <= allowed:
        raise failure(f"{what} differ from plain PyTorch's by {error:.3g}, and {allowed:.3g} is allowed", device)


def failure(finding: str, device: Device) -> ModelError:
    return ModelError(
        f"the self-check failed on {device.name}: {finding}. Answers may be wrong. Try another --dtype, or other "
        "versions of PyTorch and Triton; --self-check skip starts the server without this check"
    )
