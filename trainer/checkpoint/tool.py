"""`elasticctl checkpoints`: lists, verifies and exports. It only reads, so the job may be running.

It takes its request as JSON in its argument, and prints its answer as JSON.
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from safetensors import SafetensorError
from safetensors.torch import save_file

from elasticd.trainer.checkpoint.errors import CheckpointError, CorruptCheckpoint
from elasticd.trainer.checkpoint.load.saved_state import slices_covering
from elasticd.trainer.checkpoint.load.sources import DiskSource
from elasticd.trainer.checkpoint.snapshot_format import TensorChunk
from elasticd.trainer.checkpoint.state import leaf_codec, tree
from elasticd.trainer.checkpoint.storage import dcp_metadata, disk_format, paths


def describe_checkpoint(directory: Path, step: int, verify: bool) -> dict[str, Any]:
    path = paths.step_dir(directory, step)
    entry = {"step": step, "path": str(path), "verified": False, "problem": None}
    entry |= dict.fromkeys(("time", "bytes", "world_size"))
    try:
        seal = disk_format.read_manifest(path, step)
        entry["time"], entry["world_size"] = (
            (path / disk_format.MANIFEST_FILE).stat().st_mtime,
            seal.world_size,
        )
        entry["bytes"] = sum(file.size for file in seal.files.values())
        if verify:
            disk_format.verify_files(path, seal)
    except (CorruptCheckpoint, CheckpointError) as problem:
        return entry | {"problem": str(problem)}
    return entry | {"verified": verify}


def read_full_tensors(path: Path, step: int, name: str) -> dict[str, torch.Tensor]:
    """Returns one object's tensors. One that differs between ranks is named `KEY@rankR`."""
    seal = disk_format.read_manifest(path, step)
    source = DiskSource(path, seal)
    if name not in (names := source.small_state(0)["skeleton"]):
        raise CheckpointError(f"{path} has no {name!r}: --object takes one of {', '.join(names)}")

    def described(rank: int, chunk: TensorChunk) -> TensorChunk:
        if chunk.digest:
            return chunk
        # Format 1 has no digests. It names the objects in which more than buffers differ.
        digest = leaf_codec.tensor_digest(source.tensor(rank, chunk))
        return replace(chunk, digest=digest, interchangeable=name not in seal.unportable)

    common, by_rank = dcp_metadata.group_entries(
        [
            [described(rank, chunk) for chunk in source.chunks(rank) if chunk.path[0] == name]
            for rank in range(source.world_size)
        ]
    )
    copies = {tree.flat_key(where[1:]) or name: copy for where, copy in common.items()}
    for (where, rank), copy in by_rank.items():
        if where not in common:
            copies[f"{tree.flat_key(where[1:]) or name}@rank{rank}"] = copy
    tensors = {}
    for key, copy in copies.items():
        _, first = copy[0]
        tensors[key] = torch.empty(first.shape, dtype=first.torch_dtype)
        for excerpt, box in slices_covering(first.path, copy, [0] * len(first.shape), first.shape):
            tensors[key][box] = source.tensor(excerpt.rank, excerpt.chunk)[excerpt.box]
    return tensors


def export_safetensors(
    directory: Path, steps: list[int], name: str, target: Path
) -> dict[str, Any]:
    """The newest of those steps that is good."""
    if target.exists():
        raise CheckpointError(f"{target} exists: remove it, or choose another name")
    problems = []
    for entry in (describe_checkpoint(directory, step, verify=True) for step in steps):
        if entry["problem"]:
            problems.append(f"step {entry['step']}: {entry['problem']}")
            continue
        tensors = read_full_tensors(Path(entry["path"]), entry["step"], name)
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


def find_directory(given: Path) -> Path:
    """Returns `given`, or the one folder directly in it that has checkpoints if it has none."""
    if paths.list_steps(given):
        return given
    found = []
    for folder_path in sorted(given.iterdir()):
        with contextlib.suppress(OSError):  # a file, or another user's folder
            if paths.list_steps(folder_path):
                found.append(folder_path)
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:5]) + (", ..." if len(found) > 5 else "")
        raise CheckpointError(f"{given} has checkpoints in several folders ({names}): name one")
    return found[0] if found else given


def handle_request(request: dict[str, Any]) -> list[dict[str, Any]]:
    directory = find_directory(Path(request["directory"]).absolute())
    steps = [step for step in paths.list_steps(directory) if request["step"] in (None, step)]
    if not steps and (request["step"] is not None or request["export"]):
        raise CheckpointError(f"{directory} has no such checkpoint")
    if request["export"]:
        return [export_safetensors(directory, steps, request["object"], Path(request["export"]))]
    return [describe_checkpoint(directory, step, request["verify"]) for step in reversed(steps)]


def main() -> None:
    try:
        print(json.dumps({"checkpoints": handle_request(json.loads(sys.argv[-1]))}))
    except OSError as error:
        print(json.dumps({"error": f"cannot read {error.filename} ({error.strerror})"}))
    except (CheckpointError, CorruptCheckpoint) as error:
        print(json.dumps({"error": str(error)}))
