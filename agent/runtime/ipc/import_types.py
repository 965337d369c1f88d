"""The dictionaries that describe an import in `ImportReport` and `PreloadRequest`.

A "change" is the key of a changed attribute, setting or entry of `sys.modules`: its owner and its
name, joined by a space. A "context" holds the differences from the process's initial import
context (see `preload/import_context.py`), with None for a removed variable.
"""

from __future__ import annotations

from typing import TypedDict


class ModuleImport(TypedDict):
    """A module, and the context in which it is imported."""

    name: str
    file: str  # empty if the module has none, or if it is not known
    context: dict[str, str | None]


class NestedImport(ModuleImport):
    """An import of another package within an outermost import."""

    later_changes: list[str]  # those of the outermost import's changes that came after its end


class ReportedImport(ModuleImport):
    """An outermost import, as one worker observed it."""

    nested: list[NestedImport]
    script_changes: list[str]  # made by the script before the import
    import_changes: list[str]  # made by the import itself
    is_leading: bool  # the script ran nothing but import statements before it
    is_loaded: bool  # the import did not raise
    uses_import_hook: bool  # an import hook provided some of its modules


class PlannedImport(ModuleImport):
    """An import that the fork server is asked to make."""

    script_changes: list[str]  # made by the script before the import
    inherited_changes: list[str]  # made by earlier imports that are left out
    is_leading: bool
    # Another node's plan names the variables that were set at the import, without their values.
    # The fork server makes the import only if its earlier imports have set all of them.
    required_variables: list[str]
