"""Reads flight records: where a rank stands in each group, and how long collectives took it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..torch_private import LiveProcessGroup

RecorderEntry = dict[str, Any]

# The others take sizes that may differ between ranks.
_SAME_SIZE_COLLECTIVES = ("all_reduce", "broadcast")


def extract_entries(records: dict[str, Any]) -> list[RecorderEntry]:
    entries = (entry for record in records.values() for entry in record.get("entries", []))
    return [entry for entry in entries if entry.get("process_group")]


def group_states(
    groups: Sequence[LiveProcessGroup], entries: Sequence[RecorderEntry]
) -> list[dict[str, Any]]:
    """Groups are matched by name, and collectives by a number that sends do not move."""
    by_name: dict[str, list[RecorderEntry]] = {}
    for entry in entries:
        if not entry.get("is_p2p"):
            by_name.setdefault(entry["process_group"][0], []).append(entry)
    result = []
    for group in groups:
        own = by_name.get(group.name, [])
        pending = next((entry for entry in own if not _is_complete(entry)), None)
        entered = own[-1]["collective_seq_id"] if own else 0
        # With NCCL's timing on, the record shows what the GPU has begun, not only the host.
        is_timed = any("duration_ms" in entry for entry in own)
        if pending and is_timed and pending.get("state") == "scheduled":
            entered, pending = pending["collective_seq_id"] - 1, None
        result.append(
            {
                "name": group.name,
                "members": as_ranges(group.ranks),
                "entered": entered,
                "pending": pending and pending["collective_seq_id"],
                "operation": _describe_operation(pending) if pending else "",
                "timeout_s": group.timeout_s,
            }
        )
    return result


def has_pending_p2p(entries: Sequence[RecorderEntry]) -> bool:
    return any(entry.get("is_p2p") and not _is_complete(entry) for entry in entries)


def p2p_group_names(entries: Sequence[RecorderEntry]) -> set[str]:
    """The groups that carry sends and receives. gloo records none, but they use up numbers."""
    return {
        entry["process_group"][0]
        for entry in entries
        if entry.get("is_p2p")
        or (
            entry["profiling_name"].startswith("gloo")
            and entry["op_id"] != entry["collective_seq_id"]
        )
    }


def device_busy_share(entries: Sequence[RecorderEntry], since_ns: int) -> float | None:
    """From NCCL's timing on the device. Groups overlap, so the one that waits most counts."""
    timed = [e for e in entries if "duration_ms" in e and e["time_created_ns"] >= since_ns]
    if len(timed) < 10:
        return None
    inside_ms: dict[str, float] = {}
    for entry in timed[:-1]:
        name = entry["process_group"][0]
        inside_ms[name] = inside_ms.get(name, 0.0) + entry["duration_ms"]
    span_ms = (timed[-1]["time_created_ns"] - timed[0]["time_created_ns"]) / 1e6
    return max(0.0, 1 - max(inside_ms.values()) / span_ms) if span_ms > 0 else None


def as_ranges(ranks: Sequence[int]) -> list[list[int]]:
    """Sorted ranks as start, stop and step. A mesh's groups take one range each."""
    ranges: list[list[int]] = []
    for rank in ranks:
        last = ranges[-1] if ranges else None
        if last and (last[1] - last[0] == 1 or rank - last[1] + 1 == last[2]):
            last[1:] = rank + 1, rank - last[1] + 1
        else:
            ranges.append([rank, rank + 1, 1])
    return ranges


def _is_complete(entry: RecorderEntry) -> bool:
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def _describe_operation(entry: RecorderEntry) -> str:
    name = str(entry["profiling_name"]).partition(":")[2][:60]
    if name not in _SAME_SIZE_COLLECTIVES or not entry.get("input_sizes"):
        return name
    return f"{name} of {''.join(entry.get('input_dtypes', [])[:1])}{entry['input_sizes'][0]}"[:120]
