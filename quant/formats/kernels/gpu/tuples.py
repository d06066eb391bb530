"""Converts between tuples of vectors and tiles. A tile's new axis lies in one thread's registers, so no data moves."""

import triton
import triton.language as tl


@triton.jit
def stack(vectors: tl.tuple) -> tl.tensor:
    """Stacks n vectors [threads] into a tile [threads, n], where n is a power of 2."""
    half: tl.constexpr = len(vectors) // 2
    if half == 0:
        tile = tl.reshape(vectors[0], (vectors[0].shape[0], vectors[0].numel // vectors[0].shape[0]))
    else:
        pairs: tl.tuple = ()
        for index in tl.static_range(half):
            pairs += (tl.join(vectors[index], vectors[index + half]),)
        tile = stack(pairs)
    return tile


@triton.jit
def unstack(tile: tl.tensor) -> tl.tuple:
    """Returns the columns of a tile [threads, n]."""
    threads: tl.constexpr = tile.shape[0]
    half: tl.constexpr = tile.shape[1] // 2
    if half == 0:
        vectors: tl.tuple = (tl.reshape(tile, (threads,)),)
    else:
        even, odd = tl.split(tl.reshape(tile, (threads, half, 2)))
        evens, odds = unstack(even), unstack(odd)
        vectors = ()
        for index in tl.static_range(half):
            vectors += (evens[index], odds[index])
    return vectors


@triton.jit
def rotate(vectors: tl.tuple, last: tl.tensor) -> tl.tuple:
    """Drops the first vector and appends another, since a tuple's items cannot be set by a loop's index."""
    return vectors[1:] + (last,)  # noqa: RUF005 (Triton cannot unpack)
