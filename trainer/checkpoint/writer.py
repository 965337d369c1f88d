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
from dataclasses import replace
from pathlib import Path

from elasticd.agent.snapshots.messages import Write, Written
from elasticd.trainer.checkpoint import dcp_index, shelf, snapshot, tree, values
from elasticd.trainer.checkpoint import folder as files
from elasticd.trainer.checkpoint.errors import Damaged
from elasticd.trainer.checkpoint.folder import Part, Seal, Value
from elasticd.trainer.checkpoint.snapshot import Label, Snapshot


def write(fd: int, order: Write) -> Written:
    """Never raises, since whoever waits for the outcome is elsewhere."""
    folder = Path(order.folder)
    try:
        return Written(order.ticket, committed=_write(Snapshot(fd, order.size), order))
    except Damaged as damage:
        return Written(order.ticket, error=f"a snapshot is damaged: {damage}", is_damaged=True)
    except snapshot.ReplicasDiffer as error:
        return Written(order.ticket, error=str(error), is_fatal=True)
    except OSError as error:
        if shelf.is_fenced(folder.parent):
            return Written(order.ticket, error=shelf.why_fenced(folder.parent), is_fenced=True)
        directory = folder.parent.parent
        is_missing = error.errno in (errno.ENOENT, errno.ENOTDIR) and not os.path.isdir(directory)
        return Written(order.ticket, error=_explain(error, directory), is_missing=is_missing)
    except Exception as error:
        reason = f"the checkpoint writer failed: {type(error).__name__}: {error}"
        return Written(order.ticket, error=reason)


def mark_failure(folder: Path, rank: int, world_size: int) -> None:
    try:
        folder.mkdir(exist_ok=True)
        (folder / files.data_name(rank)).unlink(missing_ok=True)
        (folder / f"failed-{rank}").touch()
        if claimed := _claim(folder, world_size):
            shutil.rmtree(claimed)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)


def _write(source: Snapshot, order: Write) -> bool:
    """Returns whether this call committed the checkpoint."""
    label, folder = source.manifest.label, Path(order.folder)
    try:
        shelf.restore_staging(folder.parent)
        _remove_abandoned(folder)  # first, since that makes room
        folder.mkdir(exist_ok=True)  # without parents: a fenced staging folder must stay gone
        _write_part(source, folder)
    except Exception:
        mark_failure(folder, label.rank, label.world_size)
        raise
    claimed = _claim(folder, label.world_size)
    if claimed is None:
        return False
    try:
        if any(claimed.glob("failed-*")):
            return False
        _seal(claimed, label)
        if order.is_after_step:
            shelf.commit_after_step(claimed, label.step)
            return True
        shelf.commit(claimed, label.step, label.run)
    finally:
        shutil.rmtree(claimed, ignore_errors=True)
    with contextlib.suppress(OSError):  # the next commit tries again
        shelf.retain(folder.parent, label.step, order.keep)
    return True


def _write_part(source: Snapshot, folder: Path) -> None:
    manifest = source.manifest
    rank = manifest.label.rank
    small = source.read(manifest.small)
    chunks, leaves, spares = [], [], set(manifest.spares)
    with files.create(folder / files.data_name(rank)) as data:
        for chunk in (chunk for n, chunk in enumerate(manifest.chunks) if n not in spares):
            source.check([(chunk.span.start, chunk.span.length)])
            tensor = source.tensor(chunk)
            span = data.append(snapshot.dump(tensor))
            chunks.append(replace(chunk, span=span, digest=values.digest(tensor)))
        for path, leaf in tree.leaves(snapshot.load(small)["skeleton"]).items():
            if not tree.is_marker(leaf):
                span = data.append(values.for_torch_load(path, leaf))
                leaves.append(Value(path, span, values.digest_of_leaf(leaf)))
        small_span = data.append(small)
    part = Part(data.sum, chunks, leaves, small_span)
    unfinished = folder / f"unfinished-{rank}"
    with files.create(unfinished) as file:
        file.append(files.PART.dump_json(part))
    unfinished.rename(folder / files.part_name(rank))


def _claim(folder: Path, world_size: int) -> Path | None:
    """If all ranks are accounted for, one writer gets the folder."""
    try:
        names = set(os.listdir(folder))
        if all(files.part_name(r) in names or f"failed-{r}" in names for r in range(world_size)):
            return folder.rename(folder.with_name(f"{folder.name}-claimed"))
    except FileNotFoundError:  # if another writer was quicker, all is well
        if not folder.parent.exists():
            raise
    return None


def _remove_abandoned(folder: Path) -> None:
    """A slow rank may still be at work on the last save, but not on one before it."""
    for other in sorted(path for path in folder.parent.glob("save-*") if path < folder)[:-1]:
        shutil.rmtree(other, ignore_errors=True)


def _seal(folder: Path, label: Label) -> None:
    sums, parts = {}, []
    for rank in range(label.world_size):
        data = (folder / files.part_name(rank)).read_bytes()
        parts.append(files.PART.validate_json(data))
        sums[files.part_name(rank)] = files.sum_of(data)
        sums[files.data_name(rank)] = parts[-1].data
    with files.create(folder / files.DCP_METADATA) as file:
        file.append(pickle.dumps(dcp_index.metadata(parts)))
    sums[files.DCP_METADATA] = file.sum
    seal = Seal(label.step, label.world_size, label.run, label.generation, sums)
    files.write_seal(folder, seal)


def _explain(error: OSError, directory: Path) -> str:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    mend = "free some space, or keep fewer checkpoints" if full else "check that file system"
    return f"cannot write in {directory} ({error.strerror}): {mend}"
