"""Gives all ranks' entries their names in one namespace, for torch's own tools and for exports.

An entry keeps its name if all the ranks that have it agree, so pipeline stages add up to one model.
An entry that differs is listed once for each rank, as `model@rank1.weight`, and not under its plain
name: another rank would load the wrong copy from there.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch.distributed.checkpoint import metadata as dcp

from elasticd.trainer.checkpoint import errors, snapshot_format
from elasticd.trainer.checkpoint.snapshot_format import TensorChunk
from elasticd.trainer.checkpoint.state import tree
from elasticd.trainer.checkpoint.storage import disk_format
from elasticd.trainer.checkpoint.storage.disk_format import NonTensorItem, RankIndex
from elasticd.trainer.torch_private import storage_info

ItemT = TypeVar("ItemT", bound=TensorChunk | NonTensorItem)
EntryCopy = list[
    tuple[int, ItemT]
]  # the items of one whole entry, each with the rank that wrote it

_DCP_VERSION = "1.0.0"


def build_metadata(parts: Sequence[RankIndex]) -> dcp.Metadata:
    """Returns the contents of `.metadata`. Raises `ReplicasDiffer`."""
    _check_samples(parts)
    result = dcp.Metadata({}, planner_data={}, storage_data={}, version=_DCP_VERSION)
    items: list[list[TensorChunk | NonTensorItem]] = [
        [*part.chunks, *part.values] for part in parts
    ]
    common, by_rank = group_entries(items)
    own = {(f"{path[0]}@rank{rank}", *path[1:]): copy for (path, rank), copy in by_rank.items()}
    for path, copy in (common | own).items():
        key, boxes = tree.flat_key(path), []
        result.planner_data[key] = path
        for rank, item in copy:
            offsets = None
            if isinstance(item, TensorChunk):
                offsets = torch.Size(item.offsets)
                boxes.append(dcp.ChunkStorageMetadata(offsets, torch.Size(item.sizes)))
            place = storage_info(
                disk_format.data_file_name(rank), item.span.start, item.span.length
            )
            result.storage_data[dcp.MetadataIndex(key, offsets)] = place
        _, first = copy[0]
        result.state_dict_metadata[key] = (
            dcp.TensorStorageMetadata(
                dcp.TensorProperties(first.torch_dtype), torch.Size(first.shape), boxes
            )
            if isinstance(first, TensorChunk)
            else dcp.BytesStorageMetadata()
        )
    return result


def group_entries(
    items_by_rank: Sequence[Sequence[ItemT]],
) -> tuple[dict[tree.KeyPath, EntryCopy[ItemT]], dict[tuple[tree.KeyPath, int], EntryCopy[ItemT]]]:
    """Returns the entries that keep their names, and by path and rank those that differ.

    An interchangeable entry that differs is in both: its name has the first rank's copy.
    """
    copies = _group_copies(items_by_rank)
    # One rank may have a value where another has a dict.
    branches = {path[:length] for path in copies for length in range(1, len(path))}
    common: dict[tree.KeyPath, EntryCopy[ItemT]] = {}
    by_rank: dict[tuple[tree.KeyPath, int], EntryCopy[ItemT]] = {}
    for path, by_owner in copies.items():
        first = by_owner[min(by_owner)]
        clashes = path in branches or any(path[:n] in copies for n in range(1, len(path)))
        differs = clashes or len(set(map(_signature, by_owner.values()))) > 1
        if not differs or (getattr(first[0][1], "interchangeable", False) and not clashes):
            common[path] = first
        if differs:
            by_rank |= {(path, owner): copy for owner, copy in by_owner.items()}
    return common, by_rank


def _group_copies(
    items_by_rank: Sequence[Sequence[ItemT]],
) -> dict[tree.KeyPath, dict[int, EntryCopy[ItemT]]]:
    """Returns each entry's whole copies, by the lowest rank that had each."""
    found: dict[tree.KeyPath, dict[int, EntryCopy[ItemT]]] = defaultdict(lambda: defaultdict(list))
    replicas: Counter[object] = Counter()
    owners: dict[object, int] = {}
    for rank, items in enumerate(items_by_rank):
        for item in items:
            owner = rank
            if isinstance(item, TensorChunk):
                # An empty shard would share its offsets with a neighbour.
                is_empty_shard = 0 in item.sizes and 0 not in item.shape
                if is_empty_shard or item.path[0] == snapshot_format.SAMPLE_PREFIX:
                    continue
                group = rank if item.group is None and item.is_per_rank else item.group
                # If several ranks of a group saved one box, the Nth of each forms the Nth copy.
                box = (item.path, group, *item.offsets, *item.sizes)
                replica = replicas[box]
                replicas[box] += 1
                lowest = rank if replica or group is None else group
                owner = owners.setdefault((item.path, group, replica), lowest)
            found[item.path][owner].append((rank, item))
    return found


def _signature(copy: EntryCopy[ItemT]) -> frozenset[object]:
    return frozenset(
        (item.dtype, *item.shape, *item.offsets, *item.sizes, item.digest)
        if isinstance(item, TensorChunk)
        else item.digest
        for _, item in copy
    )


def _check_samples(parts: Sequence[RankIndex]) -> None:
    digests: dict[tree.KeyPath, str] = {}
    for chunk in (chunk for part in parts for chunk in part.chunks):
        is_sample = chunk.path[0] == snapshot_format.SAMPLE_PREFIX
        if is_sample and digests.setdefault(chunk.path, chunk.digest) != chunk.digest:
            raise errors.ReplicaMismatchError(str(chunk.path[1]))
