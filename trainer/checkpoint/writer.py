"""The one writer: turns a rank's snapshot into its part of a DCP folder.

Writers do not talk to each other, so a save can end after its workers have died. Each leaves a
part or a mark of failure in the save's folder, and whoever finds all ranks accounted for commits
the folder or removes it.
"""

import contextlib
import errno
import os
import pickle
import shutil
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import xxhash
from torch.distributed.checkpoint import metadata as dcp

from elasticd.trainer.checkpoint import folder as files
from elasticd.trainer.checkpoint import shelf, snapshot, tree
from elasticd.trainer.checkpoint.folder import Part, Seal, Value
from elasticd.trainer.checkpoint.snapshot import Label, Snapshot, Span
from elasticd.trainer.checkpoint.torch_private import storage_info

_DCP_VERSION = "1.0.0"


@dataclass(frozen=True)
class Outcome:
    committed: bool = False
    error: str = ""


def write(fd: int) -> Outcome:
    """Never raises, since whoever waits for the outcome is elsewhere."""
    try:
        return _write(Snapshot(fd))
    except Exception as error:
        return Outcome(error=f"the checkpoint writer failed: {type(error).__name__}: {error}")


def _write(source: Snapshot) -> Outcome:
    label = source.manifest.label
    folder = Path(label.folder)
    try:
        try:
            folder.mkdir(exist_ok=True)  # without parents: a fenced staging folder must stay gone
            _write_part(source, folder)
        except Exception:
            _mark_failure(folder, label)
            raise
        return Outcome(committed=_finish(folder, label))
    except OSError as error:
        return Outcome(error=_explain(error, folder.parent))


def _write_part(source: Snapshot, folder: Path) -> None:
    manifest = source.manifest
    rank = manifest.label.rank
    small = source.read(manifest.small)
    digests: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    chunks, values = [], []
    with files.create(folder / files.data_name(rank)) as data:
        for chunk in manifest.chunks:
            chunks.append(replace(chunk, span=data.append(snapshot.dump(source.tensor(chunk)))))
            if chunk.personal:
                digests[str(chunk.path[0])].update(source.read(chunk.span))
        for path, value in tree.leaves(snapshot.load(small)["skeleton"]).items():
            if not tree.is_marker(value):
                digests[str(path[0])].update(repr((path, value)).encode())
                if rank == 0:
                    values.append(Value(path, data.append(snapshot.dump(value))))
        small_span = data.append(small)
    own = {name: digest.hexdigest() for name, digest in digests.items()}
    part = Part(data.sum, chunks, values, small_span, own, manifest.label.weight_digests)
    unfinished = folder / f"unfinished-{rank}"
    with files.create(unfinished) as file:
        file.append(files.PART.dump_json(part))
    unfinished.rename(folder / files.part_name(rank))


def _mark_failure(folder: Path, label: Label) -> None:
    try:
        (folder / files.data_name(label.rank)).unlink(missing_ok=True)
        (folder / f"failed-{label.rank}").touch()
        _finish(folder, label)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)


def _finish(folder: Path, label: Label) -> bool:
    """Returns whether this call committed the checkpoint."""
    ranks = range(label.world_size)
    claimed = folder.with_name(f"{folder.name}-claimed")
    try:
        names = set(os.listdir(folder))
        if not all(files.part_name(r) in names or f"failed-{r}" in names for r in ranks):
            return False
        folder.rename(claimed)
    except FileNotFoundError:
        if folder.parent.exists():
            return False  # another writer was quicker
        raise
    try:
        if any(name.startswith("failed-") for name in names):
            return False
        _seal(claimed, label)
        shelf.commit(claimed, label.step)
    finally:
        shutil.rmtree(claimed, ignore_errors=True)
    with contextlib.suppress(OSError):  # the next commit tries again
        shelf.retain(folder.parent, label.step, label.keep)
        _remove_abandoned(folder)
    return True


def _remove_abandoned(folder: Path) -> None:
    """Each rank writes its saves in order, so none is still at work on an earlier one."""
    for other in folder.parent.iterdir():
        if (
            other.name.startswith("save-")
            and other.name < folder.name
            and "claimed" not in other.name
        ):
            shutil.rmtree(other)


def _seal(folder: Path, label: Label) -> None:
    sums, parts = {}, []
    for rank in range(label.world_size):
        data = (folder / files.part_name(rank)).read_bytes()
        parts.append(files.PART.validate_json(data))
        sums[files.part_name(rank)] = files.sum_of(data)
        sums[files.data_name(rank)] = parts[-1].data
    with files.create(folder / files.DCP_METADATA) as file:
        file.append(pickle.dumps(_dcp_metadata(parts)))
    sums[files.DCP_METADATA] = file.sum
    unportable = snapshot.differing([part.weight_digests for part in parts])
    differing = snapshot.differing([part.digests for part in parts])
    seal = Seal(
        label.step, label.world_size, label.run, label.generation, unportable, differing, sums
    )
    files.write_seal(folder, seal)


def _dcp_metadata(parts: list[Part]) -> dcp.Metadata:
    """DCP's reader sees rank 0's state, with the shards of all ranks."""
    metadata = dcp.Metadata({}, planner_data={}, storage_data={}, version=_DCP_VERSION)

    def locate(path: tree.Path, offsets: list[int] | None, rank: int, span: Span) -> str:
        key = tree.key_of(path)
        metadata.planner_data[key] = path
        place = storage_info(files.data_name(rank), span.start, span.length)
        metadata.storage_data[dcp.MetadataIndex(key, offsets)] = place
        return key

    for value in parts[0].values:
        metadata.state_dict_metadata[locate(value.path, None, 0, value.span)] = (
            dcp.BytesStorageMetadata()
        )
    for rank, part in enumerate(parts):
        for chunk in part.chunks:
            # An empty shard would share its offsets with a neighbour.
            if rank and (chunk.personal or 0 in chunk.sizes):
                continue
            properties = dcp.TensorProperties(dtype=chunk.torch_dtype)
            entry = metadata.state_dict_metadata.setdefault(
                locate(chunk.path, chunk.offsets, rank, chunk.span),
                dcp.TensorStorageMetadata(properties, torch.Size(chunk.shape), []),
            )
            assert isinstance(entry, dcp.TensorStorageMetadata)
            box = dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
            entry.chunks.append(box)
    return metadata


def _explain(error: OSError, staging: Path) -> str:
    directory = staging.parent
    if isinstance(error, FileNotFoundError) and not os.path.exists(staging):
        return shelf.why_fenced(staging)
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    mend = "free some space, or keep fewer checkpoints" if full else "check that file system"
    return f"cannot write in {directory} ({error.strerror}): {mend}"
