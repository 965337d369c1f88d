"""Attaches elasticd's callback to the framework of `--profile`, once the script has imported it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable

from .ipc.profile import ProfileSettings
from .preload import import_events, origins

_HUGGINGFACE_INTEGRATION = "elasticd.trainer.huggingface"
_LIGHTNING_ENTRY_POINTS = "lightning.pytorch.callbacks_factory"


def _attach_to_huggingface() -> str:
    try:
        integration = importlib.import_module(_HUGGINGFACE_INTEGRATION)
    except ModuleNotFoundError as error:
        if not f"{_HUGGINGFACE_INTEGRATION}.".startswith(f"{error.name}."):
            raise
        return _describe_missing_library()
    if not hasattr(integration, "attach"):
        return _describe_missing_library()
    integration.attach()
    return ""


def _check_lightning_entry_point() -> str:
    """Checks that Lightning will find the entry point through which it adds the callback itself."""
    from importlib import metadata  # Lightning has imported it, but other jobs do not need it

    try:
        groups = {entry.group for entry in metadata.distribution("elasticd").entry_points}
    except metadata.PackageNotFoundError:
        groups = set()
    return "" if _LIGHTNING_ENTRY_POINTS in groups else _describe_missing_library()


def _describe_missing_library() -> str:
    return (
        f"elasticd is not installed for {sys.executable}, or is too old there: "
        "install the agent's release of elasticd in that environment"
    )


# For each profile, the framework's modules, and what to do after the first of them is imported.
_ATTACHMENTS: dict[str, tuple[tuple[str, ...], Callable[[], str]]] = {
    "huggingface": (("transformers.trainer",), _attach_to_huggingface),
    "lightning": (("lightning.pytorch", "pytorch_lightning"), _check_lightning_entry_point),
}


class FrameworkHook:
    """A finder on `sys.meta_path` that finds nothing, and waits for the framework's import to end.

    The callback is attached as the last action of that import. The import tracker therefore does
    not take the changes for the script's, and the fork server makes them too: a warm worker
    inherits them with the preloaded framework.
    """

    def __init__(self, profile: ProfileSettings | None) -> None:
        self._modules, self._attach = _ATTACHMENTS.get(profile.name if profile else "", ((), str))
        self._is_attached = False
        self._problem = ""
        self._on_problem: Callable[[str], None] | None = None

    def install(self) -> None:
        if self._modules:
            sys.meta_path.insert(0, self)

    def report_to(self, on_problem: Callable[[str], None]) -> None:
        """Has `on_problem` called with the reason if attaching fails, or has failed already."""
        self._on_problem = on_problem
        if self._problem:
            on_problem(self._problem)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # A script may import the integration first. Then that import ends after the framework's.
        if name in self._modules or name == _HUGGINGFACE_INTEGRATION:
            import_events.call_after_import(name, self._attach_if_ready)

    def _attach_if_ready(self) -> None:
        is_imported = any(
            name in sys.modules and not origins.is_loading(name) for name in self._modules
        )
        if self._is_attached or not is_imported or origins.is_loading(_HUGGINGFACE_INTEGRATION):
            return
        self._is_attached = True
        try:
            self._problem = self._attach()
        except Exception as error:  # the job must run as it would without the callback
            self._problem = f"elasticd's callback could not be attached: {error!r}"[:500]
        if self._problem and self._on_problem:
            self._on_problem(self._problem)
