"""LongRoPE, as Transformers generates with it.

A sequence has the short factors while it fits the model's original context. Once it is longer, all its positions have
the long factors, even the first. So a sequence that grows past that length is prefilled again.
"""

from lorafleet_router.scheduler.sequence import Sequence


def choose_rope_factors(sequence: Sequence, short_context: int) -> int:
    """Sets `long_rope` for a sequence that is about to start, and returns how many positions can run with that.

    `short_context` is the most tokens that run with the short factors, or 0 for a model without LongRoPE.
    """
    positions = sequence.max_length - 1  # the last token is sampled, and does not run
    if not short_context or sequence.long_rope:
        return positions
    if len(sequence.tokens) <= short_context:
        return min(positions, short_context)
    sequence.long_rope = True
    sequence.block_hashes.clear()
    return positions
