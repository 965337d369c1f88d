"""Finds the folder of a Hugging Face model, at one revision for all nodes and all restarts."""

import contextlib
import json
from pathlib import Path

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.errors import explained, extra
from elasticd.trainer.dpo.ranks import Ranks
from elasticd.trainer.dpo.weight_files import model_files_exist

_FILES = [
    *("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"),
    *("model.safetensors", "model*-of-*.safetensors"),
]
_PIN = "model-revision.json"


def locate(name: str, out_dir: Path, ranks: Ranks) -> tuple[Path, str | None]:
    """Collective. Returns the folder, and the commit if the model is from the hub."""

    def choose_commit() -> str | None:
        # The hub's cache names each snapshot's folder after its commit.
        return None if Path(name).is_dir() else _download(name, _pinned(name, out_dir)).name

    commit = ranks.on_first(choose_commit)
    folders = ranks.on_each(lambda: str(_download(name, commit)) if commit else name)
    return Path(folders[ranks.rank]), commit


def pin(name: str, commit: str, out_dir: Path) -> None:
    """Makes later starts of the run use this commit, whichever node is the first."""
    if _pinned(name, out_dir) != commit:
        with files.replacing(out_dir / _PIN) as file:
            file.write(json.dumps({name: commit}).encode())


def _pinned(name: str, out_dir: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        return str(json.loads((out_dir / _PIN).read_bytes())[name])
    return None


def _download(name: str, commit: str | None) -> Path:
    """Asks the hub only if the local cache lacks the model, so a restart does not wait for it."""
    hub = extra("huggingface_hub", "huggingface", "a Hugging Face model")
    options = {"revision": commit, "allow_patterns": _FILES}
    with contextlib.suppress(OSError, ValueError):
        folder = Path(hub.snapshot_download(name, **options, local_files_only=True))
        settings = [folder / "config.json", folder / "tokenizer_config.json"]
        if all(path.exists() for path in settings) and model_files_exist(folder):
            return folder
    with explained(f"--model {name} is no folder, and the hub does not have it for us"):
        return Path(hub.snapshot_download(name, **options))
