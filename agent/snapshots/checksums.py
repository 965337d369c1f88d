"""Block checksums of a snapshot's bytes, and the test that its weights are finite.

The agent treats a shard as opaque bytes, followed by one checksum for each block. Functions that
read a shard are blocking, but release the GIL.

elasticd has three kinds of checksum. They answer different questions, and all three are stored:

- Block checksums (here; XXH3-64 of each 256 KiB) let a rank verify just the ranges that it reads
  from a snapshot, which may be on another node.
- File checksums (`trainer/checkpoint/storage/disk_format.py`; XXH3-128) verify a checkpoint on
  disk. Its files are in DCP's format, so their bytes differ from the snapshot's.
- Tensor digests (`trainer/checkpoint/sharding/replication.py`) do not detect corruption. They
  compare values between ranks, to check that a tensor saved only once is the same on all.
"""

import importlib
import os
from collections.abc import Iterable, Iterator, Sequence

import xxhash

BLOCK_BYTES = 1 << 18
CHECKSUM_BYTES = 8


def checksums_size(size: int) -> int:
    return _count_blocks(size) * CHECKSUM_BYTES


def size_with_checksums(size: int) -> int:
    return size + checksums_size(size)


def block_indices(ranges: Iterable[Sequence[int]]) -> set[int]:
    """Returns the indices of the blocks that the ranges touch. A range is a start and a length."""
    return {
        index
        for start, length in ranges
        if length
        for index in range(start // BLOCK_BYTES, _count_blocks(start + length))
    }


def block_checksum(block: memoryview) -> bytes:
    return xxhash.xxh3_64(block).digest()


def preload_numpy() -> None:
    """Imports numpy ahead of its use. On a busy host or network storage, that takes seconds."""
    importlib.import_module("numpy")


def append_checksums(fd: int, size: int, float_ranges: Sequence[Sequence[int]]) -> bool:
    """Writes the checksums after the first `size` bytes, and returns whether all floats are finite.

    A float range is a start, a length, the size of one float, and the bit mask of its exponent.
    """
    digests = bytearray()
    is_finite = True
    for block_start, block in _read_blocks(fd, size):
        digests += block_checksum(block)
        for start, length, width, mask in float_ranges:
            floats = block[max(0, start - block_start) : max(0, start + length - block_start)]
            is_finite = is_finite and _are_finite(floats, width, mask)
    os.pwrite(fd, digests, size)
    return is_finite


def describe_non_finite(rank: int, step: int) -> str:
    """Returns the message for a shard for which `append_checksums` returned False."""
    return (
        f"rank {rank}'s weights are not finite at step {step}. The last good step is kept. If such "
        "values are intended, pass check_finite=False"
    )


def is_intact(fd: int, size: int) -> bool:
    digests = b"".join(block_checksum(block) for _, block in _read_blocks(fd, size))
    return digests == os.pread(fd, len(digests), size)


def _count_blocks(size: int) -> int:
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES


def _read_blocks(fd: int, size: int) -> Iterator[tuple[int, memoryview]]:
    """Yields each block with its offset.

    With `mmap`, the OOM killer would count the snapshot as memory of this process.
    """
    buffer = memoryview(bytearray(BLOCK_BYTES))
    for start in range(0, size, BLOCK_BYTES):
        yield start, buffer[: os.preadv(fd, [buffer[: size - start]], start)]


def _are_finite(data: memoryview, width: int, mask: int) -> bool:
    """Returns whether no float has all exponent bits set, which would mean infinity or NaN."""
    import numpy as np  # imported here, because an agent without snapshots does not need it

    return not data or bool((np.frombuffer(data, f"u{width}") & mask).max() != mask)
