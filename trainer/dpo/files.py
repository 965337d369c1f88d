"""Files that a kill cannot leave half written, digests of contents, and copies on a local disk."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from elasticd.trainer.dpo.errors import InputError, reading, writing

_ABANDONED_S = 3600


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}.unfinished")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in path.parent.glob(f".{path.name}.*.unfinished"):
            with contextlib.suppress(FileNotFoundError):  # a newer one may be another run's
                if other.stat().st_mtime < time.time() - _ABANDONED_S:
                    other.unlink()
        try:
            with unfinished.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def digest_of(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, default=str, sort_keys=True).encode())


def content_digest(path: Path, cache: Path) -> str:
    """It is remembered for as long as the file is untouched, since every restart asks."""
    memo = cache / "digests" / _stamp(path)
    with contextlib.suppress(OSError):
        if len(known := memo.read_text(errors="replace")) == 16:
            return known
    checksum = xxhash.xxh3_64()
    with reading(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum.update(block)
    with replacing(memo) as file:
        file.write(checksum.hexdigest().encode())
    return checksum.hexdigest()


def staged(path: Path, folder: Path | None) -> Path:
    """The first of a node's ranks to come makes the copy, and the others wait for it."""
    if folder is None:
        return path
    copy = folder / _stamp(path) / path.name
    with writing(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with (copy.parent / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not copy.exists():
                with path.open("rb") as original, replacing(copy) as file:
                    shutil.copyfileobj(original, file, 1 << 20)
    return copy


def _stamp(path: Path) -> str:
    with reading(path):
        stat = path.stat()
    if not path.is_file():
        raise InputError(f"{path} is not a plain file: name one")
    return digest_of(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
