"""Small files that are replaced atomically, and files and folders that only their owner can use."""

import os
from pathlib import Path

PRIVATE_FILE_MODE = 0o600
PRIVATE_DIR_MODE = 0o700


def write_atomically(path: Path, text: str, sync: bool = True, private: bool = False) -> None:
    """A reader finds the old text or the new. Without `sync`, a crash of the host may lose both."""
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.unlink(missing_ok=True)  # a leftover would keep its own mode
    with open(temporary, "w", encoding="utf-8", opener=open_private if private else None) as file:
        file.write(text)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    temporary.replace(path)


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` for `open`, which creates a file that only its owner can read and write."""
    return os.open(path, flags, PRIVATE_FILE_MODE)


def make_private_dir(path: Path) -> None:
    """Creates the folder and its missing parents, all closed to other users."""
    for folder in reversed((path, *path.parents)):
        if not folder.is_dir():
            folder.mkdir(PRIVATE_DIR_MODE, exist_ok=True)


def fsync_dir(path: Path) -> None:
    """Makes a rename within the folder survive a crash of the host."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
