"""The two kernels around gated attention, whose projection gives a gate after each query head.

`projected` is (tokens, 2 * HEADS + 2 * KV_HEADS, HEAD_DIM). As in `pointwise`, it comes with its LoRA `delta`, or None.
The grid of both is (tokens, tiles of TILE columns).
"""

import triton
import triton.language as tl

from lorafleet_shard.kernels.triton.pointwise import load_with_delta


@triton.jit
def drop_gates(
    projected: tl.tensor, delta: tl.tensor, qkv: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Copies the queries, keys and values to `qkv`, which is (tokens, HEADS + 2 * KV_HEADS, HEAD_DIM)."""
    N: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gates_before = tl.minimum(columns // HEAD_DIM, HEADS)
    offsets = token * (N + HEADS * HEAD_DIM) + columns + gates_before * HEAD_DIM
    kept = load_with_delta(projected, delta, offsets, columns < N)
    tl.store(qkv + token * N + columns, kept.to(qkv.dtype.element_ty), columns < N)


@triton.jit
def apply_gates(
    projected: tl.tensor, delta: tl.tensor, attended: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """In place, multiplies `attended`, which is (tokens, HEADS, HEAD_DIM), by the sigmoid of the gates."""
    N: tl.constexpr = HEADS * HEAD_DIM
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets = token * 2 * (N + KV_HEADS * HEAD_DIM) + columns + (columns // HEAD_DIM + 1) * HEAD_DIM
    gate = load_with_delta(projected, delta, offsets, columns < N)
    attended_ptrs = attended + token * N + columns
    gated = tl.load(attended_ptrs, columns < N, 0.0) * tl.sigmoid(gate)
    tl.store(attended_ptrs, gated.to(attended.dtype.element_ty), columns < N)
