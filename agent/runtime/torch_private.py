"""Every use of torch's private API in the runtime package.

The probe's functions never import torch. If the job's release of torch has a different API, they
return less information and do not raise.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import runpy
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# gloo and NCCL have separate flight recorders. A CPU build of torch lacks NCCL's.
_DUMP_FUNCTIONS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_API_MISMATCH_ERRORS = (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError)
_DEFAULT_TIMEOUT_S = 1800.0
# The releases in which `torch._C` is known to load without the rest of torch. In another, the
# attempt may abort the process.
_BARE_EXTENSION_VERSIONS = ("2.13.",)
_last_ignored_group_id: dict[str, int] = {}  # by backend; group ids only increase


@dataclass(frozen=True)
class LiveProcessGroup:
    name: str
    ranks: list[int]
    timeout_s: float
    operation_count: int


@dataclass(frozen=True)
class LiveBackend:
    """One backend of a process group. Under "cpu:gloo,cuda:nccl", a group has two."""

    group_name: str
    name: str  # "gloo" or "nccl"
    ranks: list[int]  # the global ranks, in the order of their ranks in the group
    timeout_s: float
    operation_count: int  # gloo counts sends and receives too, and NCCL does not
    status_id: str = ""  # its key in the flight recorder's `pg_status`; known only for NCCL


def dump_flight_recorder(with_entries: bool) -> dict[str, Any]:
    """Returns each backend's dump. The counters take microseconds, and the entries about 0.1 s."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    dumps = {}
    for backend, name in _DUMP_FUNCTIONS.items():
        if dump_function := getattr(c10d, name, None):
            with contextlib.suppress(*_API_MISMATCH_ERRORS):
                dump = json.loads(dump_function(with_entries, False))
                dumps[backend] = _drop_ignored_groups(backend, dump)
    return dumps


def ignore_existing_groups() -> None:
    """Leaves the process groups created so far out of later dumps, after an in-process restart.

    The flight recorder keeps destroyed groups, with collectives that will never complete, and new
    groups reuse their names.
    """
    with contextlib.suppress(ValueError):
        for backend, group in collective_counters():
            _last_ignored_group_id[backend] = max(
                _last_ignored_group_id.get(backend, -1), int(group)
            )


def collective_counters() -> dict[tuple[str, str], tuple[int, int]]:
    """Returns the last enqueued and last completed collective, by backend and local group id."""
    with contextlib.suppress(*_API_MISMATCH_ERRORS):
        return {
            (backend, group): (
                int(status["last_enqueued_collective"]),
                int(status["last_completed_collective"]),
            )
            for backend, dump in dump_flight_recorder(with_entries=False).items()
            for group, status in dump.get("pg_status", {}).items()
        }
    return {}


def operation_counts() -> list[int]:
    """Returns how many collectives each group has begun, even if the flight recorder is off.

    On gloo, sends and receives count too.
    """
    return [_operation_count(group) for group in _group_names()]


def live_backends() -> list[LiveBackend]:
    """Returns the gloo and NCCL backends of the existing groups, the default group's first."""
    found = {}
    for group, group_name in _group_names().items():
        with contextlib.suppress(*_API_MISMATCH_ERRORS):
            group_ranks = _world().pg_group_ranks[group]
            for device in group._device_types:
                backend = group._get_backend(device)
                backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
                if (name := backend.name()) in _DUMP_FUNCTIONS:
                    found[group_name, name] = LiveBackend(
                        group_name=str(group_name),
                        name=name,
                        ranks=sorted(group_ranks, key=group_ranks.get),
                        timeout_s=backend.options._timeout.total_seconds(),
                        operation_count=_operation_count(backend),
                        status_id=str(backend.uid) if name == "nccl" else "",
                    )
    return list(found.values())


def live_groups() -> list[LiveProcessGroup]:
    """Returns the existing process groups. The flight recorder also lists destroyed ones."""
    groups = []
    for group, name in _group_names().items():
        with contextlib.suppress(*_API_MISMATCH_ERRORS):
            ranks = sorted(_world().pg_group_ranks[group])
            groups.append(
                LiveProcessGroup(str(name), ranks, _timeout_s(group), _operation_count(group))
            )
    return groups


def nccl_groups() -> dict[str, LiveProcessGroup]:
    """Returns the existing NCCL groups, by their id in the flight recorder's status counters.

    `operation_count` counts the collectives of the NCCL backend, without sends and receives.
    """
    return {
        backend.status_id: LiveProcessGroup(
            backend.group_name, sorted(backend.ranks), backend.timeout_s, backend.operation_count
        )
        for backend in live_backends()
        if backend.name == "nccl"
    }


def enable_nccl_timing() -> None:
    """Makes the existing NCCL groups record a start event for each collective from now on.

    This only sets an atomic flag, so it is safe at any time. It cannot be undone.
    """
    for group in _group_names():
        with contextlib.suppress(*_API_MISMATCH_ERRORS):
            if _nccl_backend(group):
                group._enable_collectives_timing()


def load_tcp_store_class() -> Any:
    """Returns the TCPStore class, for a process that uses nothing else of torch, and no numpy.

    Where possible, only torch's native extension is loaded. That takes a fraction of the time and
    memory of `import torch`.
    """
    spec = importlib.util.find_spec("torch")
    package_dirs = list(spec.submodule_search_locations or ()) if spec else []
    with contextlib.suppress(ImportError, OSError, IndexError):
        version = runpy.run_path(f"{package_dirs[0]}/version.py")["__version__"]
        if version.startswith(_BARE_EXTENSION_VERSIONS):
            try:
                for name in ("torch", "torch.distributed"):
                    sys.modules[name] = types.ModuleType(name)
                sys.modules["torch"].__path__ = package_dirs
                # The extension imports numpy if it can, which takes time and starts BLAS threads.
                sys.modules["numpy"] = None  # type: ignore[assignment]
                extension = importlib.import_module("torch._C")
            except ImportError:  # some builds rely on `import torch` to find CUDA's libraries
                del sys.modules["torch"], sys.modules["torch.distributed"], sys.modules["numpy"]
            else:
                extension._c10d_init()
                return extension._distributed_c10d.TCPStore
    return importlib.import_module("torch.distributed").TCPStore


def _drop_ignored_groups(backend: str, dump: dict[str, Any]) -> dict[str, Any]:
    if (last_ignored := _last_ignored_group_id.get(backend)) is not None:
        dump["pg_status"] = {
            group_id: status
            for group_id, status in dump.get("pg_status", {}).items()
            if int(group_id) > last_ignored
        }
        dump["entries"] = [
            entry for entry in dump.get("entries", []) if entry["pg_id"] > last_ignored
        ]
    return dump


def call_in_data_loader(callback: Callable[[], None]) -> None:
    """Runs the callback if this fork becomes a DataLoader's process, after torch's signal setup."""
    module: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    if set_handlers := getattr(module, "_set_worker_signal_handlers", None):

        def set_handlers_and_call() -> None:
            set_handlers()
            callback()

        module._set_worker_signal_handlers = set_handlers_and_call


def _world() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._world


def _group_names() -> dict[Any, str]:
    with contextlib.suppress(*_API_MISMATCH_ERRORS):
        return dict(_world().pg_names)
    return {}


def _nccl_backend(group: Any) -> Any:
    backends = map(group._get_backend, group._device_types)
    return next((each for each in backends if type(each).__name__ == "ProcessGroupNCCL"), None)


def _operation_count(group: Any) -> int:
    with contextlib.suppress(*_API_MISMATCH_ERRORS):
        return int(group._get_sequence_number_for_group())
    return 0


def _timeout_s(group: Any) -> float:
    with contextlib.suppress(*_API_MISMATCH_ERRORS):
        backends = map(group._get_backend, group._device_types)
        return float(min(backend.options._timeout.total_seconds() for backend in backends))
    return _DEFAULT_TIMEOUT_S
