"""Files that a kill cannot leave half written, digests of contents, and copies on a local disk."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from elasticd.trainer.dpo.errors import InputError, explain_read_errors, explain_write_errors

_STALE_TEMP_FILE_S = 3600
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}.unfinished")
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in path.parent.glob(f".{path.name}.*.unfinished"):
            with contextlib.suppress(FileNotFoundError):  # a newer one may be another run's
                if other.stat().st_mtime < time.time() - _STALE_TEMP_FILE_S:
                    other.unlink()
        try:
            with unfinished.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def hash_values(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, default=str, sort_keys=True).encode())


def content_digest(path: Path, cache: Path) -> str:
    """It is remembered for as long as the file is untouched, since every restart asks."""
    memo = cache / "digests" / file_fingerprint(path)
    with contextlib.suppress(OSError):
        if len(known := memo.read_text(errors="replace")) == 16:
            return known
    checksum = xxhash.xxh3_64()
    with explain_read_errors(path), path.open("rb") as file:
        reject_lfs_pointer(path, file.peek())
        while block := file.read(1 << 20):
            checksum.update(block)
    with atomic_write(memo) as file:
        file.write(checksum.hexdigest().encode())
    return checksum.hexdigest()


def reject_lfs_pointer(path: Path, first_bytes: bytes) -> None:
    if first_bytes.startswith(_LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def copy_to_local_cache(path: Path, folder: Path | None) -> Path:
    """The first of a node's ranks to come makes the copy, and the others wait for it."""
    if folder is None:
        return path
    copy = _make_private_dir(folder) / file_fingerprint(path) / path.name
    with explain_write_errors(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with (copy.parent / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not copy.exists():
                with path.open("rb") as original, atomic_write(copy) as file:
                    shutil.copyfileobj(original, file, 1 << 20)
    return copy


def file_fingerprint(path: Path) -> str:
    """Returns a value that changes whenever the file is written or replaced."""
    with explain_read_errors(path):
        status = path.stat()
    if not path.is_file():
        raise InputError(f"{path} is not a plain file: name one")
    return hash_values(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _make_private_dir(parent: Path) -> Path:
    """Returns a folder in `parent` whose files no other user can read or replace."""
    user = os.geteuid()
    folder = parent / f"elasticd-{user}"
    fix = "give --local_cache_dir a folder of your own"
    with explain_write_errors(folder):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The owner of `parent`, or of a link in its place, could swap the folder for another.
        if not {parent.lstat().st_uid, parent.stat().st_uid} <= {user, 0}:
            raise InputError(f"{parent} belongs to another user: {fix}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    if status.st_uid != user or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise InputError(f"{folder} is not your private folder: remove it, or {fix}")
    return folder
