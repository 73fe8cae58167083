"""Fused sampling: the Gumbel-max trick over tiles of the vocabulary, and filters by radix search instead of a sort.

`draw_tiles` reads a tile of one row's logits and keeps its winner, and `draw_rows` compares a row's winners.

Each filter keeps the tokens whose key is at least some cut: the highest cut that leaves enough weight.

| Filter    | Key                             | Weight      | Enough               |
|-----------|---------------------------------|-------------|----------------------|
| top-k     | The logit                       | 1           | k                    |
| top-p     | The logit                       | Probability | p of what is left    |
| typical-p | Nearness to the expected logit  | Probability | p of what is left    |

A key is a float32 as an integer of the same order. One launch of `tally`, a round, finds four more bits of a cut: it
adds up the weight at or above each of 16 candidates. The sums are in fixed point, so the order of the atomic additions
changes nothing, and a seed gives the same answer every time. No kernel stores a cut: each program works it out from
the row's tallies, which are (ROUNDS, DIGITS) and start as zeros. A round that never ran leaves its bits at zero.
So `tally` and `draw_tiles` must round alike, and are compiled without fused multiply-adds.
"""

import triton
import triton.language as tl

DIGIT_BITS = tl.constexpr(4)
DIGITS = tl.constexpr(16)
KEY_DIGITS = tl.constexpr(8)
FIXED_POINT_ONE = tl.constexpr(2.0**40)

# The first round of each search. Typical-p begins with a round that finds the expected logit.
TOP_K_ROUND = tl.constexpr(0)
TOP_P_ROUND = tl.constexpr(8)
MEAN_ROUND = tl.constexpr(16)
TYPICAL_ROUND = tl.constexpr(17)
ROUNDS = tl.constexpr(25)

FILTERS = tl.constexpr(4)  # a row's top-k, top-p, logarithm of min-p, and typical-p
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def uniform(seed: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """A number in [0, 1) for each token of the tile, from the seed and the token alone. Philox makes four at a time."""
    a, b, c, d = tl.rand4x(seed, tile * (TILE // 4) + tl.arange(0, TILE // 4))
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def _load_tile(logits: tl.tensor, row: tl.tensor, vocab: int, TILE: tl.constexpr) -> tl.tensor:
    """NaN becomes infinity, which wins every maximum, so that a row's best logit shows whether the row is broken."""
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * vocab + tokens, tokens < vocab, -INFINITY).to(tl.float32)
    return tl.where(x == x, x, INFINITY)


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    """Both zeros get the same key, and the trailing zero bits of a 16-bit number stay zero."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    """The inverse of `_key`."""
    magnitude = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def _sum(tallies: tl.tensor, round: tl.tensor, digit: tl.tensor, finished: tl.tensor) -> tl.tensor:
    """Rounds from `finished` on read as zero, because other programs may be adding to them."""
    return tl.load(tallies + round * DIGITS + digit, round < finished, 0).to(tl.float32) * (1 / FIXED_POINT_ONE)


@triton.jit
def _cut(tallies: tl.tensor, first: tl.tensor, finished: tl.tensor, enough: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What is known of the cut of the search that begins at round `first`, and how much more than enough it leaves."""
    places = tl.arange(0, KEY_DIGITS)
    digits = tl.arange(0, DIGITS)[None, :]
    sums = _sum(tallies, first + places[:, None], digits, finished)
    suffices = (sums >= enough) & (sums > 0)
    chosen = tl.max(tl.where(suffices, digits, 0), 1).to(tl.int64)
    key = tl.sum(chosen << (32 - (places + 1) * DIGIT_BITS)) - 2**31
    return key.to(tl.int32), tl.min(tl.where(suffices, sums - enough, INFINITY))


@triton.jit
def _top_cuts(
    tallies: tl.tensor, filters: tl.tensor, finished: tl.tensor, best: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of top-k and top-p. All tokens that tie at the k-th stay, but only k count towards top-p's whole."""
    top_k, ties = _cut(tallies, TOP_K_ROUND, finished, tl.load(filters))
    whole = _sum(tallies, TOP_P_ROUND, 0, finished)
    if ties < INFINITY:
        whole -= ties * tl.exp((_value(top_k) - best) / temperature)
    top_p, _ = _cut(tallies, TOP_P_ROUND, finished, tl.load(filters + 1) * whole)
    return top_k, top_p


@triton.jit
def _typical_cut(
    tallies: tl.tensor, filters: tl.tensor, finished: tl.tensor, scaled: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens' keys, and the cut. Surprise differs from the entropy as a scaled logit does from its mean."""
    whole = tl.maximum(_sum(tallies, MEAN_ROUND, 0, finished), 1.0)  # the best token alone weighs 1
    mean = -_sum(tallies, MEAN_ROUND, 1, finished) / whole
    cut, _ = _cut(tallies, TYPICAL_ROUND, finished, tl.load(filters + 3) * whole)
    return _key(-tl.abs(scaled - mean)), cut


@triton.jit(do_not_specialize=["round", "vocab"])
def tally(
    logits: tl.tensor, lines: tl.tensor, temperatures: tl.tensor, filters: tl.tensor, bests: tl.tensor,
    peaks: tl.tensor, tallies: tl.tensor, round: tl.tensor, vocab: int, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One round, for a tile of one of the rows in `lines`. `peaks` is (rows, tiles): each tile's best logit."""
    row = tl.load(lines + tl.program_id(1))
    filters += row * FILTERS
    tallies += row * (ROUNDS * DIGITS)
    best = tl.load(bests + row)
    temperature = tl.load(temperatures + row)
    top_k, top_p = _top_cuts(tallies, filters, round, best, temperature)
    floor = tl.maximum(top_k, top_p)
    peak = tl.load(peaks + row * tl.num_programs(0) + tl.program_id(0))
    # As the floor rises, most tiles lie wholly below it and are not read.
    if (_key(peak) >= floor) & (tl.abs(best) < INFINITY):
        x = _load_tile(logits, row, vocab, TILE)
        scaled = (x - best) / temperature
        keys = _key(x)
        kept = (keys >= floor) & (x > -INFINITY)
        if round >= MEAN_ROUND:
            kept &= scaled >= tl.load(filters + 2)
        weights = tl.where(kept, tl.where(round < TOP_P_ROUND, 1.0, tl.exp(scaled)), 0.0)
        digits = tl.arange(0, DIGITS)
        if round == MEAN_ROUND:
            moment = -tl.sum(weights * tl.where(weights > 0, scaled, 0.0))
            sums = tl.where(digits == 0, tl.sum(weights), moment)
        else:
            place = round % KEY_DIGITS
            cut = tl.where(round < TOP_P_ROUND, top_k, top_p)
            if round >= TYPICAL_ROUND:
                keys, cut = _typical_cut(tallies, filters, round, scaled)
                place = round - TYPICAL_ROUND
            candidates = (cut + (digits.to(tl.int64) << (32 - (place + 1) * DIGIT_BITS))).to(tl.int32)
            sums = tl.sum(tl.where(keys[None, :] >= candidates[:, None], weights[None, :], 0.0), 1)
        tl.atomic_add(tallies + round * DIGITS + digits, (sums * FIXED_POINT_ONE).to(tl.int64), sums > 0, sem="relaxed")


@triton.jit(do_not_specialize=["vocab"])
def draw_tiles(
    logits: tl.tensor, lines: tl.tensor, temperatures: tl.tensor, seeds: tl.tensor,
    filters: tl.tensor, bests: tl.tensor, tallies: tl.tensor,
    peaks: tl.tensor, scores: tl.tensor, winners: tl.tensor, vocab: int, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a tile's best logit, its winner, and the winner's score against that logit, each into (rows, tiles).

    With no `lines` it takes every row, unfiltered. A temperature of 0 is greedy.
    """
    tile = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64) if lines is None else tl.load(lines + tl.program_id(1))
    temperature = tl.load(temperatures + row)
    x = _load_tile(logits, row, vocab, TILE)
    if lines is not None:
        filters += row * FILTERS
        tallies += row * (ROUNDS * DIGITS)
        best = tl.load(bests + row)
        if tl.abs(best) < INFINITY:
            scaled = (x - best) / temperature
            top_k, top_p = _top_cuts(tallies, filters, ROUNDS, best, temperature)
            kept = (_key(x) >= tl.maximum(top_k, top_p)) & (scaled >= tl.load(filters + 2))
            if tl.load(filters + 3) > 0:
                keys, cut = _typical_cut(tallies, filters, ROUNDS, scaled)
                kept &= keys >= cut
            x = tl.where(kept, x, -INFINITY)
    peak, winner = tl.max(x, 0, return_indices=True)
    score = 0.0
    if (temperature > 0) & (tl.abs(peak) < INFINITY):
        chance = tl.minimum(tl.maximum(uniform(tl.load(seeds + row), tile, TILE), 1e-12), 1 - 2**-24)
        score, winner = tl.max((x - peak) / temperature - tl.log(-tl.log(chance)), 0, return_indices=True)
    at = row * tl.num_programs(0) + tile
    tl.store(peaks + at, peak)
    tl.store(scores + at, score)
    tl.store(winners + at, tl.minimum(tile * TILE + winner, vocab - 1))


@triton.jit(do_not_specialize=["tiles"])
def draw_rows(
    lines: tl.tensor, temperatures: tl.tensor, peaks: tl.tensor, scores: tl.tensor, winners: tl.tensor,
    tokens: tl.tensor, bests: tl.tensor, tiles: int, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a row's token, and with no `lines` its best logit too. The first of equal tokens wins."""
    row = tl.program_id(0).to(tl.int64) if lines is None else tl.load(lines + tl.program_id(0))
    temperature = tl.load(temperatures + row)
    best = -INFINITY
    for first in range(0, tiles, AT_ONCE):
        tile = first + tl.arange(0, AT_ONCE)
        best = tl.maximum(best, tl.max(tl.load(peaks + row * tiles + tile, tile < tiles, -INFINITY)))
    highest = -INFINITY
    winner = 0
    for first in range(0, tiles, AT_ONCE):
        tile = first + tl.arange(0, AT_ONCE)
        totals = tl.load(peaks + row * tiles + tile, tile < tiles, -INFINITY)
        if (temperature > 0) & (tl.abs(best) < INFINITY):
            totals = (totals - best) / temperature + tl.load(scores + row * tiles + tile, tile < tiles, 0.0)
        total, at = tl.max(totals, 0, return_indices=True)
        winner = tl.where(total > highest, first + at, winner)
        highest = tl.maximum(highest, total)
    tl.store(tokens + row, tl.load(winners + row * tiles + winner))
    if lines is None:
        tl.store(bests + row, best)
