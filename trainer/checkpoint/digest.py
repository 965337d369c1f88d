"""A digest of a tensor's bits that is computed on the tensor's device.

Copying a large state to pageable host memory to hash it there would take many seconds. Instead, the
digest is the sum of the tensor's 32-bit words, each multiplied by a fixed random number, modulo
2**64. Two different tensors have the same digest with a probability of about 2**-32 at worst.

Integer sums do not depend on their order, so all devices get the same result, and the digests of a
tensor's shards add up to that of the full tensor. Checkpoints store these digests, so the factors
must never change.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
import torch

MODULUS = 2**64
# A word's factor is the product of one for its row and one for its column.
_ROW_BYTES = 1 << 16
_WORD_BYTES = 4
_MAX_ROWS = 512  # on a GPU, the products of these rows take 64 MiB


def digest(tensor: torch.Tensor) -> int:
    return digest_shards([(tensor, 0)])[0]


def digest_shards(shards: Iterable[tuple[torch.Tensor, int]]) -> list[int]:
    """Returns a digest for each pair of a shard and its offset in the full tensor, in bytes."""
    # The host reads no result until all kernels are enqueued, so that a GPU does not idle.
    pending = [(offset // _ROW_BYTES, _row_sums(shard, offset)) for shard, offset in shards]
    digests = []
    for first_row, sums in pending:
        row_sums = sums.cpu().numpy()
        end_row = first_row + len(row_sums)
        factors = _random_factors(seed=1, count=1 << end_row.bit_length())[first_row:end_row]
        digests.append(int(row_sums @ factors) % MODULUS)
    return digests


def _row_sums(shard: torch.Tensor, offset: int) -> torch.Tensor:
    flat = shard.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if not flat.numel():
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    # A tensor of one element counts as contiguous with any stride, but `view` needs stride 1.
    data = flat.as_strided(flat.shape, [1]).view(torch.uint8)
    factors = _column_factors(data.device)
    multiply = _multiply_on_cpu if data.is_cpu else _multiply_on_gpu
    pieces = _split_into_rows(data, offset)
    return torch.cat([multiply(words, factors[at : at + words.shape[1]]) for at, words in pieces])


def _multiply_on_cpu(words: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """numpy needs no temporary matrix, which makes it ten times as fast as torch on a CPU."""
    return torch.from_numpy(np.einsum("ij,j->i", words.numpy(), factors.numpy()))


def _multiply_on_gpu(words: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return (words * factors).sum(1)  # CUDA has no matrix product of such integers


def _split_into_rows(data: torch.Tensor, offset: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields matrices of words, each with its first column. The ends may be parts of rows."""
    start, size = 0, len(data)
    while start < size:
        in_row = (offset + start) % _ROW_BYTES
        rows = 0 if in_row else min((size - start) // _ROW_BYTES, _MAX_ROWS)
        end = min(size, start + (rows * _ROW_BYTES or _ROW_BYTES - in_row))
        piece = data[start:end]
        padding = (in_row % _WORD_BYTES, -(offset + end) % _WORD_BYTES)
        if any(padding):  # the rest of the word is in another shard, or beyond the end
            piece = torch.nn.functional.pad(piece, padding)
        elif piece.storage_offset() % _WORD_BYTES:
            piece = piece.clone()
        yield in_row // _WORD_BYTES, piece.view(torch.int32).view(rows or 1, -1)
        start = end


@functools.cache
def _column_factors(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(_random_factors(0, _ROW_BYTES // _WORD_BYTES)).to(device)


@functools.cache
def _random_factors(seed: int, count: int) -> np.ndarray:
    """Returns odd numbers. numpy guarantees that PCG64's output is the same in every release."""
    return np.asarray(np.random.PCG64(seed).random_raw(count)).view(np.int64) | 1
