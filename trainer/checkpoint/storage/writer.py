"""The one writer: turns a rank's snapshot into its part of a DCP folder.

Writers do not talk to each other, so a save can end after its workers have died. Each leaves a
part or a mark of failure in the save's folder, and whoever finds all ranks accounted for commits
the folder or removes it.
"""

import contextlib
import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import msgspec
from msgspec.structs import replace

from elasticd.agent.runtime.ipc.snapshot_messages import ShardWritten, WriteShard
from elasticd.trainer.checkpoint import errors
from elasticd.trainer.checkpoint.errors import CorruptCheckpoint
from elasticd.trainer.checkpoint.snapshot_format import SnapshotHeader, SnapshotReader
from elasticd.trainer.checkpoint.state import leaf_codec, tree
from elasticd.trainer.checkpoint.storage import commit, dcp_metadata, staging_dirs
from elasticd.trainer.checkpoint.storage import disk_format as files
from elasticd.trainer.checkpoint.storage.disk_format import (
    CheckpointManifest,
    NonTensorItem,
    RankIndex,
)


def write_snapshot(fd: int, order: WriteShard) -> ShardWritten:
    """Never raises, since whoever waits for the outcome is elsewhere."""
    folder = Path(order.directory)
    try:
        return ShardWritten(
            order.request_id, committed=_write_and_commit(SnapshotReader(fd, order.size), order)
        )
    except CorruptCheckpoint as damage:
        return ShardWritten(
            order.request_id, error=f"a snapshot is damaged: {damage}", is_corrupt=True
        )
    except errors.ReplicaMismatchError as error:
        return ShardWritten(order.request_id, error=str(error), is_fatal=True)
    except OSError as error:
        if staging_dirs.is_fenced(folder.parent):
            return ShardWritten(
                order.request_id, error=staging_dirs.fenced_message(folder.parent), is_fenced=True
            )
        directory = folder.parent.parent
        is_missing = error.errno in (errno.ENOENT, errno.ENOTDIR) and not os.path.isdir(directory)
        return ShardWritten(
            order.request_id, error=_describe_os_error(error, directory), is_missing=is_missing
        )
    except Exception as error:
        reason = f"the checkpoint writer failed: {type(error).__name__}: {error}"
        return ShardWritten(order.request_id, error=reason)


def mark_failure(folder: Path, rank: int, world_size: int) -> None:
    try:
        folder.mkdir(exist_ok=True)
        (folder / files.data_file_name(rank)).unlink(missing_ok=True)
        (folder / f"failed-{rank}").touch()
        if claimed := _claim_commit(folder, world_size):
            shutil.rmtree(claimed)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)


def _write_and_commit(source: SnapshotReader, order: WriteShard) -> bool:
    """Returns whether this call committed the checkpoint."""
    label, folder = source.manifest.header, Path(order.directory)
    try:
        staging_dirs.recreate_if_deleted(folder.parent)
        _remove_abandoned(folder)  # first, since that makes room
        folder.mkdir(exist_ok=True)  # without parents: a fenced staging folder must stay gone
        _write_shard(source, folder)
    except Exception:
        mark_failure(folder, label.rank, label.world_size)
        raise
    claimed = _claim_commit(folder, label.world_size)
    if claimed is None:
        return False
    try:
        if any(claimed.glob("failed-*")):
            return False
        _write_metadata(claimed, label)
        if order.is_after_step:
            commit.commit_after_step(claimed, label.step)
            return True
        commit.commit_checkpoint(claimed, label.step, label.run)
    finally:
        shutil.rmtree(claimed, ignore_errors=True)
    with contextlib.suppress(OSError):  # the next commit tries again
        commit.apply_retention(folder.parent, label.step, order.keep)
    return True


def _write_shard(source: SnapshotReader, folder: Path) -> None:
    manifest = source.manifest
    rank = manifest.header.rank
    small = source.read(manifest.small_state)
    chunks, leaves, spares = [], [], set(manifest.redundant_chunks)
    with files.create_file(folder / files.data_file_name(rank)) as data:
        for chunk in (chunk for n, chunk in enumerate(manifest.chunks) if n not in spares):
            source.verify([(chunk.span.start, chunk.span.length)])
            tensor = source.tensor(chunk)
            span = data.append(leaf_codec.torch_dumps(tensor))
            chunks.append(replace(chunk, span=span, digest=leaf_codec.tensor_digest(tensor)))
        for path, leaf in tree.flatten(leaf_codec.torch_loads(small)["skeleton"]).items():
            if not tree.is_marker(leaf):
                span = data.append(leaf_codec.to_dcp_bytes(path, leaf))
                leaves.append(NonTensorItem(path, span, leaf_codec.leaf_digest(leaf)))
        small_span = data.append(small)
    part = RankIndex(data.checksum, chunks, leaves, small_span)
    unfinished = folder / f"unfinished-{rank}"
    with files.create_file(unfinished) as file:
        file.append(json.dumps(msgspec.to_builtins(part)).encode())
    unfinished.rename(folder / files.index_file_name(rank))


def _claim_commit(folder: Path, world_size: int) -> Path | None:
    """If all ranks are accounted for, one writer gets the folder."""
    try:
        names = set(os.listdir(folder))
        if all(
            files.index_file_name(r) in names or f"failed-{r}" in names for r in range(world_size)
        ):
            return folder.rename(folder.with_name(f"{folder.name}-claimed"))
    except FileNotFoundError:  # if another writer was quicker, all is well
        if not folder.parent.exists():
            raise
    return None


def _remove_abandoned(folder: Path) -> None:
    """A slow rank may still be at work on the last save, but not on one before it."""
    for other in sorted(path for path in folder.parent.glob("save-*") if path < folder)[:-1]:
        shutil.rmtree(other, ignore_errors=True)


def _write_metadata(folder: Path, label: SnapshotHeader) -> None:
    sums, parts = {}, []
    for rank in range(label.world_size):
        data = (folder / files.index_file_name(rank)).read_bytes()
        parts.append(msgspec.convert(json.loads(data), files.RankIndex))
        sums[files.index_file_name(rank)] = files.file_checksum(data)
        sums[files.data_file_name(rank)] = parts[-1].data
    with files.create_file(folder / files.DCP_METADATA_FILE) as file:
        file.append(pickle.dumps(dcp_metadata.build_metadata(parts)))
    sums[files.DCP_METADATA_FILE] = file.checksum
    seal = CheckpointManifest(label.step, label.world_size, label.run, label.generation, sums)
    files.write_manifest(folder, seal)


def _describe_os_error(error: OSError, directory: Path) -> str:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    mend = "free some space, or keep fewer checkpoints" if full else "check that file system"
    return f"cannot write in {directory} ({error.strerror}): {mend}"
