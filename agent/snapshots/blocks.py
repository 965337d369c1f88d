"""A snapshot's bytes are opaque to the agent, and are followed by a checksum for each block.

So any range can be checked alone, by whoever reads it. All of this blocks, without the GIL.
"""

import importlib
import os
from collections.abc import Iterable, Iterator, Sequence

import xxhash

BLOCK_BYTES = 1 << 18
SUM_BYTES = 8


def sums_length(size: int) -> int:
    return -(-size // BLOCK_BYTES) * SUM_BYTES


def sealed_size(size: int) -> int:
    return size + sums_length(size)


def numbers(ranges: Iterable[Sequence[int]]) -> set[int]:
    """Of the blocks that the ranges touch. A range is a start and a length."""
    return {
        number
        for start, length in ranges
        if length
        for number in range(start // BLOCK_BYTES, -(-(start + length) // BLOCK_BYTES))
    }


def checksum(block: memoryview) -> bytes:
    return xxhash.xxh3_64(block).digest()


def prepare_to_seal() -> None:
    """On a busy host or a network file system, this import takes seconds."""
    importlib.import_module("numpy")


def seal(fd: int, size: int, floats: Sequence[Sequence[int]]) -> bool:
    """Appends the checksums, and returns whether the floats are finite.

    Each run of floats is a start, a length, the bytes in one, and the mask of its exponent.
    """
    sums, is_finite = bytearray(), True
    for start, block in _read(fd, size):
        sums += checksum(block)
        for first, length, width, mask in floats:
            part = block[max(0, first - start) : max(0, first + length - start)]
            is_finite = is_finite and _are_finite(part, width, mask)
    os.pwrite(fd, sums, size)
    return is_finite


def is_intact(fd: int, size: int) -> bool:
    sums = b"".join(checksum(block) for _, block in _read(fd, size))
    return sums == os.pread(fd, len(sums), size)


def _read(fd: int, size: int) -> Iterator[tuple[int, memoryview]]:
    """Unlike a mapping, this does not count the snapshot as the reader's when memory runs out."""
    buffer = memoryview(bytearray(BLOCK_BYTES))
    for start in range(0, size, BLOCK_BYTES):
        yield start, buffer[: os.preadv(fd, [buffer[: size - start]], start)]


def _are_finite(data: memoryview, width: int, mask: int) -> bool:
    import numpy as np  # an agent whose job takes no snapshots does without it

    return not data or bool((np.frombuffer(data, f"u{width}") & mask).max() != mask)
