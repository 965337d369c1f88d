"""File helpers: atomic writes, content digests, and copies on a node's local disk."""

import contextlib
import fcntl
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from elasticd.agent import files as agent_files
from elasticd.trainer.dpo.errors import InputError, explain_read_errors, explain_write_errors

_STALE_TEMP_FILE_S = 3600
_DIGEST_CHARS = 16
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` once it is complete. Runs may share a cache directory."""
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # An old temporary file is left from a killed writer. A recent one may be another run's.
        for leftover in path.parent.glob(f".{path.name}.*.tmp"):
            with contextlib.suppress(FileNotFoundError):
                if leftover.stat().st_mtime < time.time() - _STALE_TEMP_FILE_S:
                    leftover.unlink()
        with (
            agent_files.atomic_replace(path, concurrent=True) as temporary,
            temporary.open("wb") as file,
        ):
            yield file


def hash_values(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, default=str, sort_keys=True).encode())


def content_digest(path: Path, cache_dir: Path) -> str:
    """Returns a hash of the file's content.

    Every restart needs the hash, so it is cached until the file changes.
    """
    memo = cache_dir / "digests" / file_fingerprint(path)
    with contextlib.suppress(OSError):
        cached = memo.read_text(errors="replace")
        if len(cached) == _DIGEST_CHARS:
            return cached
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


def copy_to_local_cache(path: Path, local_cache_dir: Path | None) -> Path:
    """Returns the path of a local copy, or `path` itself if there is no local cache.

    The first of a node's ranks to arrive makes the copy, and the others wait for it.
    """
    if local_cache_dir is None:
        return path
    copy = _make_user_dir(local_cache_dir) / file_fingerprint(path) / path.name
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
        raise InputError(f"{path} is not a regular file: give the name of one file")
    return hash_values(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _make_user_dir(parent: Path) -> Path:
    """Returns a directory in `parent` whose files no other user can read or replace."""
    user = os.geteuid()
    directory = parent / f"elasticd-{user}"
    fix = "give --local_cache_dir a directory of your own"
    with explain_write_errors(directory):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The owner of `parent`, or of a symbolic link with that name, could swap the directory.
        if not {parent.lstat().st_uid, parent.stat().st_uid} <= {user, 0}:
            raise InputError(f"{parent} belongs to another user: {fix}")
        directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
    if status.st_uid != user or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise InputError(f"{directory} is not your private directory: remove it, or {fix}")
    return directory
