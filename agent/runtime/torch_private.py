"""All that the guest needs of torch's private API. A probe never imports torch itself.

Another torch may have another layout. Each function then says less, and raises nothing.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import runpy
import sys
import types
from dataclasses import dataclass
from typing import Any

# gloo and NCCL have a flight recorder each, and a CPU build lacks the second.
_DUMP_FUNCTIONS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_API_MISMATCH_ERRORS = (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError)
_DEFAULT_TIMEOUT_S = 1800.0
_BARE_EXTENSION_VERSIONS = ("2.13.",)  # where it is known to work: a wrong guess aborts the process
_last_ignored_group_id: dict[str, int] = {}  # by backend. A process's group ids only rise


@dataclass(frozen=True)
class LiveProcessGroup:
    name: str
    ranks: list[int]
    timeout_s: float
    operation_count: int


def dump_flight_recorder(with_entries: bool) -> dict[str, Any]:
    """By backend. The counters take microseconds, and the entries a tenth of a second."""
    c10d, found = sys.modules.get("torch._C._distributed_c10d"), {}
    for backend, name in _DUMP_FUNCTIONS.items():
        if dump := getattr(c10d, name, None):
            with contextlib.suppress(*_API_MISMATCH_ERRORS):
                found[backend] = _drop_ignored_groups(
                    backend, json.loads(dump(with_entries, False))
                )
    return found


def ignore_existing_groups() -> None:
    """The recorder keeps them, with collectives that never end, and their names come again."""
    with contextlib.suppress(ValueError):
        for backend, group in collective_counters():
            _last_ignored_group_id[backend] = max(
                _last_ignored_group_id.get(backend, -1), int(group)
            )


def collective_counters() -> dict[tuple[str, str], tuple[int, int]]:
    """The last enqueued and completed collective, by backend and by this process's group id."""
    with contextlib.suppress(*_API_MISMATCH_ERRORS):
        return {
            (backend, group): (
                int(s["last_enqueued_collective"]),
                int(s["last_completed_collective"]),
            )
            for backend, record in dump_flight_recorder(with_entries=False).items()
            for group, s in record.get("pg_status", {}).items()
        }
    return {}


def total_operation_count() -> int:
    """A number that changes with each collective. It needs no recorder, and on gloo it counts
    sends and receives too."""
    return sum(_operation_count(group) for group in _group_names())


def live_groups() -> list[LiveProcessGroup]:
    """Destroyed groups linger in the recorder, but not here."""
    groups = []
    for group, name in _group_names().items():
        with contextlib.suppress(*_API_MISMATCH_ERRORS):
            ranks = sorted(_world().pg_group_ranks[group])
            groups.append(
                LiveProcessGroup(str(name), ranks, _timeout_s(group), _operation_count(group))
            )
    return groups


def load_tcp_store_class() -> Any:
    """TCPStore, for a process that needs no more of torch. The extension alone loads in a fifth
    of the time and half the memory."""
    spec = importlib.util.find_spec("torch")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    with contextlib.suppress(ImportError, OSError, IndexError):
        if runpy.run_path(f"{folders[0]}/version.py")["__version__"].startswith(
            _BARE_EXTENSION_VERSIONS
        ):
            try:
                for name in ("torch", "torch.distributed"):
                    sys.modules[name] = types.ModuleType(name)
                sys.modules["torch"].__path__ = folders
                extension = importlib.import_module("torch._C")
            except ImportError:  # as where the package has to find CUDA's libraries for it
                del sys.modules["torch"], sys.modules["torch.distributed"]
            else:
                extension._c10d_init()
                return extension._distributed_c10d.TCPStore
    return importlib.import_module("torch.distributed").TCPStore


def _drop_ignored_groups(backend: str, record: dict[str, Any]) -> dict[str, Any]:
    if (last := _last_ignored_group_id.get(backend)) is not None:
        record["pg_status"] = {
            k: v for k, v in record.get("pg_status", {}).items() if int(k) > last
        }
        record["entries"] = [entry for entry in record.get("entries", []) if entry["pg_id"] > last]
    return record


def _world() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._world


def _group_names() -> dict[Any, str]:
    with contextlib.suppress(*_API_MISMATCH_ERRORS):
        return dict(_world().pg_names)
    return {}


def _operation_count(group: Any) -> int:
    with contextlib.suppress(*_API_MISMATCH_ERRORS):
        return int(group._get_sequence_number_for_group())
    return 0


def _timeout_s(group: Any) -> float:
    with contextlib.suppress(*_API_MISMATCH_ERRORS):
        backends = map(group._get_backend, group._device_types)
        return float(min(backend.options._timeout.total_seconds() for backend in backends))
    return _DEFAULT_TIMEOUT_S
