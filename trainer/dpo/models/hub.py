"""Finds the folder of a Hugging Face model, at one revision for all nodes and all restarts."""

import contextlib
import json
from pathlib import Path

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.errors import explain_library_errors, import_optional
from elasticd.trainer.dpo.models.weight_files import model_files_exist

_DOWNLOAD_PATTERNS = [
    *("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"),
    *("model.safetensors", "model*-of-*.safetensors"),
]
_REVISION_FILE = "model-revision.json"


def locate_model(name: str, out_dir: Path, ranks: StartupCollectives) -> tuple[Path, str | None]:
    """Collective. Returns the folder, and the commit if the model is from the hub."""

    def choose_commit() -> str | None:
        # The hub's cache names each snapshot's folder after its commit.
        return (
            None
            if Path(name).is_dir()
            else _download(name, _read_pinned_revision(name, out_dir)).name
        )

    commit = ranks.run_on_rank0(choose_commit)
    folders = ranks.run_on_all(lambda: str(_download(name, commit)) if commit else name)
    return Path(folders[ranks.rank]), commit


def pin_revision(name: str, commit: str, out_dir: Path) -> None:
    """Makes later starts of the run use this commit, whichever node is the first."""
    if _read_pinned_revision(name, out_dir) != commit:
        with files.atomic_write(out_dir / _REVISION_FILE) as file:
            file.write(json.dumps({name: commit}).encode())


def _read_pinned_revision(name: str, out_dir: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        return str(json.loads((out_dir / _REVISION_FILE).read_bytes())[name])
    return None


def _download(name: str, commit: str | None) -> Path:
    """Asks the hub only if the local cache lacks the model, so a restart does not wait for it."""
    hub = import_optional("huggingface_hub", "huggingface", "a Hugging Face model")
    options = {"revision": commit, "allow_patterns": _DOWNLOAD_PATTERNS}
    with contextlib.suppress(OSError, ValueError):
        folder = Path(hub.snapshot_download(name, **options, local_files_only=True))
        settings = [folder / "config.json", folder / "tokenizer_config.json"]
        if all(path.exists() for path in settings) and model_files_exist(folder):
            return folder
    with explain_library_errors(
        f"--model {name} is no folder, and the hub does not have it for us"
    ):
        return Path(hub.snapshot_download(name, **options))
