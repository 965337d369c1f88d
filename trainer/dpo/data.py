"""Preference pairs: from JSON Lines, through a byte tokenizer, to padded batches."""

import codecs
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from elasticd.trainer.dpo.config import InputError

# The tokens are the 256 bytes and these.
BEGIN, END = 256, 257
VOCABULARY = 258
MAX_LINE_BYTES = 16 << 20


@dataclass(frozen=True)
class Pair:
    prompt: bytes
    chosen: bytes
    rejected: bytes


@dataclass(frozen=True)
class Batch:
    """The chosen sequences of all pairs, and then the rejected ones."""

    inputs: torch.Tensor
    targets: torch.Tensor
    in_completion: torch.Tensor
    weights: torch.Tensor  # one a pair: 1, or 0 for a filler


def read_pairs(path: Path, block_size: int) -> list[Pair]:
    pairs = []
    for number, line in _lines(path):
        try:
            pairs.append(_parse(line, block_size))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not pairs:
        raise InputError(f"{path} has no pairs: give it a line of JSON for each")
    return pairs


def digest(pairs: Sequence[Pair]) -> str:
    checksum = xxhash.xxh3_64()
    for pair in pairs:
        for text in (pair.prompt, pair.chosen, pair.rejected):
            checksum.update(len(text).to_bytes(8, "big") + text)
    return checksum.hexdigest()


def collate(pairs: Sequence[Pair], device: torch.device) -> Batch:
    """Without pairs, the batch is one filler: every rank must take part in every FSDP call."""
    weights = torch.ones(len(pairs)) if pairs else torch.zeros(1)
    pairs = pairs or [Pair(b"", b"", b"")]
    texts = [(p.prompt, p.chosen) for p in pairs] + [(p.prompt, p.rejected) for p in pairs]
    length = max(len(prompt) + len(completion) for prompt, completion in texts) + 2
    tokens = torch.full((len(texts), length), END)
    in_completion = torch.zeros(len(texts), length - 1, dtype=torch.bool)
    for row, (prompt, completion) in enumerate(texts):
        end = len(prompt) + len(completion) + 1
        tokens[row, :end] = torch.tensor([BEGIN, *prompt, *completion])
        in_completion[row, len(prompt) : end] = True
    tokens = tokens.to(device)
    return Batch(tokens[:, :-1], tokens[:, 1:], in_completion.to(device), weights.to(device))


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                raise InputError(f"{path} is in UTF-16: save it as UTF-8")
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                if len(line) == MAX_LINE_BYTES:
                    raise InputError(f"{path}, line {number}: over 16 MiB; put each pair on a line")
                if line := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, line
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the file name") from None


def _parse(line: bytes, block_size: int) -> Pair:
    try:
        row = json.loads(line.decode())
    except UnicodeDecodeError:
        raise ValueError("not UTF-8: save the file as UTF-8") from None
    except (json.JSONDecodeError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply")
        raise ValueError(f"not JSON ({cause}): put each pair on a line of its own") from None
    if not isinstance(row, dict):
        raise ValueError("not an object with prompt, chosen and rejected")
    row = {key.strip().lower(): value for key, value in row.items()}
    chosen, rejected = _text(row, "chosen"), _text(row, "rejected")
    if "prompt" in row:
        prompt = _text(row, "prompt")
    else:
        prompt = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - text, not paths
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    pair = Pair(prompt.encode(), chosen.encode(), rejected.encode())
    tokens = len(pair.prompt) + max(len(pair.chosen), len(pair.rejected)) + 1
    if tokens > block_size:
        raise ValueError(f"{tokens} tokens, and --block_size is {block_size}: raise it")
    return pair


def _text(row: dict[str, object], name: str) -> str:
    value = row.get(name)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string" if name in row else f"{name} is missing")
    return value
