"""All that the guest needs of torch's private API. It never imports torch itself."""

from __future__ import annotations

import json
import sys

# gloo and NCCL have a flight recorder each, and a CPU build lacks the second.
_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


def completed_collectives() -> int:
    """A number that changes with each. It is 0 without torch, or without a flight recorder."""
    total = 0
    c10d = sys.modules.get("torch._C._distributed_c10d")
    for name in _RECORDERS:
        dump = getattr(c10d, name, None)
        if dump is None:
            continue
        try:
            groups = json.loads(dump(False, False)).get("pg_status", {})
            total += sum(int(group["last_completed_collective"]) + 1 for group in groups.values())
        except (KeyError, TypeError, ValueError, RuntimeError):
            continue  # another torch, with another layout
    return total
