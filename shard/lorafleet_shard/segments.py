"""Index arithmetic in NumPy for ragged batches, whose segments lie end to end in one array."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def segment_offsets(counts: Ints) -> Ints:
    """Each element's index within its segment. For segments of [2, 3] elements, that is [0, 1, 0, 1, 2]."""
    starts: Ints = counts.cumsum() - counts
    return np.arange(counts.sum()) - starts.repeat(counts)


def find_runs(values: NDArray[np.integer]) -> tuple[Ints, Ints]:
    """The first index and the length of each run of equal values."""
    is_edge = np.ones(len(values) + 1, np.bool_)
    is_edge[1:-1] = values[1:] != values[:-1]
    edges = is_edge.nonzero()[0]
    return edges[:-1], edges[1:] - edges[:-1]


def split_segments(lengths: Ints, size: int) -> tuple[Ints, Ints, Ints]:
    """Splits segments into pieces of at most `size`. Returns each piece's segment, its offset there and its length."""
    num_pieces = (lengths + (size - 1)) // size
    segments = np.arange(len(lengths)).repeat(num_pieces)
    offsets = segment_offsets(num_pieces) * size
    return segments, offsets, np.minimum(lengths[segments] - offsets, size)
