"""Small faults to plant in the Triton kernels, each of which the self-check must find."""

from typing import NamedTuple


class Mutant(NamedTuple):
    module: str  # in `kernels.triton`
    old: str  # a piece of its source
    new: str
    stopped_in: str  # the part of the self-check that must find it, as the error words it


BASE = "a step of the base model"
LONG_ROW = "the decode of a long row"
EAGER = "a step without a graph"
TABLES = "an adapter on the tables"
SAMPLING = "in sampling"
MUTANTS = {
    "attend drops the carry between tiles": Mutant("attention", "acc * fade[:, None]", "acc * 0", BASE),
    "attend gives all splits the first's keys": Mutant("attention", "split = tl.load(item + 6)", "split = 0", BASE),
    "attend mixes up a prefill's splits": Mutant("attention", "offset * splits +", "offset +", BASE),
    "attend skips the rows past 16": Mutant(
        "attention", "if count == 0:", "if (count == 0) | ((count == 1) & (first > 16)):", "a step of many rows"
    ),
    "merge takes only the first split": Mutant("attention", "split < tl.load(line + 1)", "split < 1", BASE),
    "rope_and_store turns the wrong way": Mutant("pointwise", "- y * sin, y * cos +", "+ y * sin, y * cos -", BASE),
    "rope_and_store stores no values": Mutant("pointwise", "(head >= HEADS + KV_HEADS)", "(head < 0)", BASE),
    "add_norm divides by the padded width": Mutant("pointwise", "tl.sum(h * h) / N", "tl.sum(h * h) / WIDE", BASE),
    "activate swaps gate and up": Mutant(
        "pointwise", "activation(gate, GELU) * up", "activation(up, GELU) * gate", BASE
    ),
    "adjust drops the shift": Mutant("pointwise", "* gain + shift).to", "* gain).to", "a step with gains and shifts"),
    "shrink reads one rank block for all": Mutant("lora", "+ block * COLUMNS + column", "+ column", LONG_ROW),
    "shrink drops the blocks past the first": Mutant(
        "lora", "tl.minimum(blocks_here, blocks - 1)", "0 * blocks_here", EAGER
    ),
    "sum_low takes only the first split": Mutant("lora", "(split < splits)", "(split < 1)", EAGER),
    "expand reads one rank block for all": Mutant(
        "lora", "first + block * columns + column", "first + column", LONG_ROW
    ),
    "expand drops the base product": Mutant("lora", ".to(tl.float32) if ADD", ".to(tl.float32) * 0 if ADD", EAGER),
    "expand_activate takes gate's B for up's": Mutant("lora", "own, entry + 3,", "own, entry,", EAGER),
    "embed_adapted finds no replaced row": Mutant("ends", "PAGE) <= ids, at + half", "PAGE) < ids, at + half", TABLES),
    "head_replace stops after a tile": Mutant("ends", "if first < count:", "if first < 1:", TABLES),
    "head_shrink reads one rank block for all": Mutant(
        "ends", "WIDE) + ranks[:, None] * HIDDEN", "WIDE) + ranks[:, None] % RANK * HIDDEN", TABLES
    ),
    "head_expand drops the shift": Mutant("ends", "y += tl.load(pool", "y += 0 * tl.load(pool", TABLES),
    "tally counts tokens for top-p": Mutant("sampling", "1.0, tl.exp(scaled))", "1.0, 1.0)", SAMPLING),
    "draw_tiles ignores min-p": Mutant("sampling", " & (scaled >= tl.load(filters + 2))", "", SAMPLING),
    "draw_tiles takes one logarithm": Mutant("sampling", "- tl.log(-tl.log(chance))", "+ tl.log(chance)", SAMPLING),
    "draw_rows ignores the tiles' noise": Mutant("sampling", "+ tl.load(scores", "+ 0 * tl.load(scores", SAMPLING),
    "uniform is the same in each tile": Mutant("sampling", "tile * (TILE // 4) + ", "", SAMPLING),
}
