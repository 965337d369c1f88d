"""`elasticctl checkpoints`: lists, verifies and exports. It only reads, so the job may be running.

It takes its request as JSON in its argument, and prints its answer as JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from elasticd.trainer.checkpoint import folder, shelf, tree
from elasticd.trainer.checkpoint.errors import CheckpointError, Damaged
from elasticd.trainer.checkpoint.sources import Folder


def describe(directory: Path, step: int, verify: bool) -> dict[str, Any]:
    path = shelf.step_folder(directory, step)
    entry = {"step": step, "path": str(path), "verified": False, "problem": None}
    entry |= dict.fromkeys(("time", "bytes", "world_size"))
    try:
        seal = folder.read_seal(path, step)
        entry["time"], entry["world_size"] = (path / folder.SEAL).stat().st_mtime, seal.world_size
        entry["bytes"] = sum(file.size for file in seal.files.values())
        if verify:
            folder.verify(path, seal)
    except (Damaged, CheckpointError) as problem:
        return entry | {"problem": str(problem)}
    return entry | {"verified": verify}


def whole_tensors(path: Path, step: int, name: str) -> dict[str, torch.Tensor]:
    """Of one object. Where ranks had their own, they are the first rank's."""
    source = Folder(path, folder.read_seal(path, step))
    if name not in (names := source.small_state(0)["skeleton"]):
        raise CheckpointError(f"{path} has no {name!r}: --object takes one of {', '.join(names)}")
    if source.is_unportable(name, 0):
        raise CheckpointError(f"the weights of {name!r} were split by hand, and cannot be joined")
    tensors: dict[str, torch.Tensor] = {}
    for rank in range(source.world_size):
        for chunk in source.chunks(rank).values():
            if chunk.path[0] == name and not (rank and chunk.personal):
                key = tree.key_of(chunk.path[1:])
                if key not in tensors:
                    tensors[key] = torch.empty(chunk.shape, dtype=chunk.torch_dtype)
                box = (slice(a, a + n) for a, n in zip(chunk.offsets, chunk.sizes, strict=True))
                tensors[key][tuple(box)] = source.tensor(rank, chunk)
    return tensors


def export(directory: Path, steps: list[int], name: str, target: Path) -> dict[str, Any]:
    """The newest of those steps that is good."""
    if target.exists():
        raise CheckpointError(f"{target} exists: remove it, or choose another name")
    problems = []
    for entry in (describe(directory, step, verify=True) for step in steps):
        if entry["problem"]:
            problems.append(f"step {entry['step']}: {entry['problem']}")
            continue
        tensors = whole_tensors(Path(entry["path"]), entry["step"], name)
        unfinished = target.with_name(f".{target.name}.unfinished")
        try:
            unfinished.touch()
            mode = unfinished.stat().st_mode  # safetensors ignores the umask
            save_file(tensors, unfinished, {"format": "pt", "step": str(entry["step"])})
            unfinished.chmod(mode)
            unfinished.rename(target)
        except (OSError, SafetensorError, KeyError) as error:
            unfinished.unlink(missing_ok=True)
            raise CheckpointError(f"cannot write {target} ({error})") from None
        return entry | {"exported": str(target), "tensors": len(tensors)}
    raise CheckpointError(f"no good checkpoint in {directory} ({'; '.join(problems[:5])})")


def answer(request: dict[str, Any]) -> list[dict[str, Any]]:
    directory = Path(request["directory"]).absolute()
    # The DPO trainer's folder is as good a name for its checkpoints as their own.
    if (directory / "checkpoints").is_dir() and not shelf.steps_in(directory):
        directory /= "checkpoints"
    steps = [step for step in shelf.steps_in(directory) if request["step"] in (None, step)]
    if not steps and (request["step"] is not None or request["export"]):
        raise CheckpointError(f"{directory} has no such checkpoint")
    if request["export"]:
        return [export(directory, steps, request["object"], Path(request["export"]))]
    return [describe(directory, step, request["verify"]) for step in reversed(steps)]


def main() -> None:
    try:
        print(json.dumps({"checkpoints": answer(json.loads(sys.argv[-1]))}))
    except OSError as error:
        print(json.dumps({"error": f"cannot read {error.filename} ({error.strerror})"}))
    except (CheckpointError, Damaged) as error:
        print(json.dumps({"error": str(error)}))
