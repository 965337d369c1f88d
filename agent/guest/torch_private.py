"""All that the guest needs of torch's private API. It never imports torch itself."""

from __future__ import annotations

import json
import sys

# gloo and NCCL have a flight recorder each, and a CPU build lacks the second.
_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


def has_completed_a_collective() -> bool:
    """False also where torch is not loaded, or has no flight recorder."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    for name in _RECORDERS:
        dump = getattr(c10d, name, None)
        if dump is None:
            continue
        try:
            groups = json.loads(dump(False, False)).get("pg_status", {})
            if any(int(group["last_completed_collective"]) >= 0 for group in groups.values()):
                return True
        except (KeyError, TypeError, ValueError, RuntimeError):
            continue  # another torch, with another layout
    return False
