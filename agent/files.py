"""Replaces a small file so that a reader finds the old text or the new."""

import os
from pathlib import Path


def replace(path: Path, text: str, sync: bool = True) -> None:
    """Without `sync`, a crash of the host may leave it empty."""
    temporary = path.with_name(f".{path.name}.tmp")
    with temporary.open("w", encoding="utf-8") as file:
        file.write(text)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    temporary.replace(path)
