"""A snapshot's bytes are opaque to the agent, and are followed by a checksum for each block.

So any range can be checked alone, by whoever reads it. All of this blocks, without the GIL.
"""

import importlib
import os
from collections.abc import Iterable, Iterator, Sequence

import xxhash

BLOCK_BYTES = 1 << 18
CHECKSUM_BYTES = 8


def checksums_size(size: int) -> int:
    return -(-size // BLOCK_BYTES) * CHECKSUM_BYTES


def size_with_checksums(size: int) -> int:
    return size + checksums_size(size)


def block_indices(ranges: Iterable[Sequence[int]]) -> set[int]:
    """Of the blocks that the ranges touch. A range is a start and a length."""
    return {
        number
        for start, length in ranges
        if length
        for number in range(start // BLOCK_BYTES, -(-(start + length) // BLOCK_BYTES))
    }


def block_checksum(block: memoryview) -> bytes:
    return xxhash.xxh3_64(block).digest()


def preload_numpy() -> None:
    """On a busy host or a network file system, this import takes seconds."""
    importlib.import_module("numpy")


def append_checksums(fd: int, size: int, floats: Sequence[Sequence[int]]) -> bool:
    """Appends the checksums, and returns whether the floats are finite.

    Each run of floats is a start, a length, the bytes in one, and the mask of its exponent.
    """
    sums, is_finite = bytearray(), True
    for start, block in _read_blocks(fd, size):
        sums += block_checksum(block)
        for first, length, width, mask in floats:
            part = block[max(0, first - start) : max(0, first + length - start)]
            is_finite = is_finite and _are_finite(part, width, mask)
    os.pwrite(fd, sums, size)
    return is_finite


def is_intact(fd: int, size: int) -> bool:
    sums = b"".join(block_checksum(block) for _, block in _read_blocks(fd, size))
    return sums == os.pread(fd, len(sums), size)


def _read_blocks(fd: int, size: int) -> Iterator[tuple[int, memoryview]]:
    """Unlike a mapping, this does not count the snapshot as the reader's when memory runs out."""
    buffer = memoryview(bytearray(BLOCK_BYTES))
    for start in range(0, size, BLOCK_BYTES):
        yield start, buffer[: os.preadv(fd, [buffer[: size - start]], start)]


def _are_finite(data: memoryview, width: int, mask: int) -> bool:
    import numpy as np  # an agent whose job takes no snapshots does without it

    return not data or bool((np.frombuffer(data, f"u{width}") & mask).max() != mask)
