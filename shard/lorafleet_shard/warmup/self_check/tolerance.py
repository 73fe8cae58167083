"""How the self-check measures a difference, and what it says of one that is too large."""

import torch
from torch import Tensor

from lorafleet_shard.errors import ModelError
from lorafleet_shard.platform.device import Device

# The relative error that is always allowed, by the model's dtype. The check of the forward pass adds a margin to it.
MIN_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.03}


def token_errors(found: Tensor, expected: Tensor) -> Tensor:
    """From (..., width) to (...): the norm of each vector's error, relative to the norm of the expected vector."""
    expected = expected.float()
    errors: Tensor = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(torch.finfo().tiny)
    return errors


def require_within(error: float, allowed: float, what: str, device: Device) -> None:
    """Raises the self-check's failure if the error is more than is allowed, or is NaN."""
    if not error <= allowed:
        raise failure(f"{what} differ from plain PyTorch's by {error:.3g}, and {allowed:.3g} is allowed", device)


def failure(finding: str, device: Device) -> ModelError:
    """The error that stops the start, with what the user can do about it."""
    return ModelError(
        f"the self-check failed on {device.name}: {finding}. Answers may be wrong. Try another --dtype, or other "
        "versions of PyTorch and Triton; --self-check skip starts the server without this check"
    )
