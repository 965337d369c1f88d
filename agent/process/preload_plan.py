"""Merges what the workers report having imported into one plan for the template."""

from dataclasses import dataclass, field
from typing import Any

from elasticd.agent.process.environment import RANK_VARIABLES
from elasticd.agent.runtime.ipc import helper_messages, worker_messages
from elasticd.agent.runtime.preload import global_settings, import_context

_MAX_MODULES = 5_000
# Read when CUDA starts, which is after the fork. Python code that reads it earlier is caught.
_VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
_IMPORT_HOOK_KEY_PREFIX = global_settings.change_key(global_settings.IMPORT_HOOK_PREFIX)


@dataclass(frozen=True)
class SharedImport:
    name: str
    context: list[str]  # the parts of the context that had changed when it was imported
    changes: list[str]
    inherited: list[str]


@dataclass(frozen=True)
class SharedPreloadPlan:
    """A plan for another node: names alone, so that no value from the network takes effect."""

    imports: list[SharedImport]
    job_modules: list[str]
    job_files: list[str]
    left_out: dict[str, str]
    has_gpu_per_rank: bool


@dataclass
class _MergedImport:
    """One import, as all the workers that made it have reported it."""

    file: str
    context: dict[str, Any]
    script_changes: set[str] = field(default_factory=set)  # that the script had made before it
    import_changes: set[str] = field(default_factory=set)  # that the import itself made
    nested: dict[str, "_MergedImport"] = field(
        default_factory=dict
    )  # its imports of other packages
    is_loaded: bool = True  # and did not raise
    is_leading: bool = True  # the script begins with nothing but imports up to this one
    uses_import_hook: bool = False  # an import hook provided some of its modules


@dataclass
class PreloadPlan:
    imports: dict[str, _MergedImport] = field(default_factory=dict)  # the outermost ones, in order
    shared_imports: list[SharedImport] = field(default_factory=list)
    job_modules: set[str] = field(default_factory=set)
    job_files: set[str] = field(default_factory=set)
    left_out: dict[str, str] = field(default_factory=dict)  # name to reason
    cutoff_module: str | None = None  # neither this import nor a later one is preloaded
    has_gpu_per_rank: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.imports or self.job_files)

    def add_report(self, report: worker_messages.ImportReport) -> bool:
        """Returns whether the template may now hold something that it should not."""
        self.job_modules.update(report.job_modules)
        self.job_files.update(report.job_files)
        before = self.has_gpu_per_rank, len(self.left_out)
        for module in report.modules[: _MAX_MODULES - len(self.imports)]:
            known = self._merge(self.imports, module)
            known.script_changes.update(module["changes"])
            known.import_changes.update(module["made"])
            known.is_leading &= module["is_opening"]
            known.uses_import_hook |= module["is_hooked"]
            known.is_loaded &= module["is_loaded"]
            for nested in module["nested"]:
                self._merge(known.nested, nested)
        return before != (self.has_gpu_per_rank, len(self.left_out))

    def to_shared(self) -> SharedPreloadPlan:
        imports = [
            SharedImport(
                m["name"], sorted(m.get("expects", m["context"])), m["changes"], m["inherited"]
            )
            for m in self._modules_to_preload()
        ]
        own = sorted(self.job_modules), sorted(self.job_files)
        return SharedPreloadPlan(imports, *own, self.left_out, self.has_gpu_per_rank)

    def add_shared(self, loan: SharedPreloadPlan) -> None:
        # Importing a `__main__` would run a program.
        imports = [lent for lent in loan.imports if not lent.name.endswith("__main__")]
        self.shared_imports = imports[:_MAX_MODULES]
        self.job_modules.update(loan.job_modules)
        self.job_files.update(loan.job_files)
        self.left_out |= loan.left_out
        self.has_gpu_per_rank |= loan.has_gpu_per_rank

    def to_request(self) -> helper_messages.PreloadRequest:
        return helper_messages.PreloadRequest(
            modules=self._modules_to_preload(),
            job_modules=sorted(self.job_modules),
            job_files=sorted(self.job_files),
            rank_variables=[
                *RANK_VARIABLES,
                *([_VISIBLE_DEVICES_VARIABLE] if self.has_gpu_per_rank else []),
            ],
            left_out=sorted(self.left_out),
        )

    def _merge(self, imports: dict[str, _MergedImport], module: dict[str, Any]) -> _MergedImport:
        name = module["name"]
        values = {k: v for k, v in module["context"].items() if k not in RANK_VARIABLES}
        known = imports.setdefault(name, _MergedImport(module["file"], values))
        differing = import_context.difference(known.context, values).keys()
        self.has_gpu_per_rank |= _VISIBLE_DEVICES_VARIABLE in differing
        if differing - {_VISIBLE_DEVICES_VARIABLE} and self._is_included(name):
            what = import_context.describe(min(differing - {_VISIBLE_DEVICES_VARIABLE}))
            self.left_out[name] = f"is imported with a {what} that differs between workers"
        return known

    def _modules_to_preload(self) -> list[dict[str, Any]]:
        """Returns the imports to make. One that is left out gives way to those nested in it."""
        modules = [
            {**vars(lent), "file": "", "context": {}, "is_opening": False, "expects": lent.context}
            for lent in self.shared_imports
            if lent.name not in self.imports
        ]
        inherited: set[str] = set()  # what the imports that are left out have changed
        is_opening = True
        for name, outermost in self.imports.items():
            is_opening &= outermost.is_leading
            candidates = {name: outermost}
            if not (outermost.is_loaded and self._is_included(name)):
                candidates, is_opening = outermost.nested, False
                inherited |= outermost.import_changes
            relevant = [
                k
                for k in inherited
                if outermost.uses_import_hook or not k.startswith(_IMPORT_HOOK_KEY_PREFIX)
            ]
            before = {
                "is_opening": is_opening,
                "changes": sorted(outermost.script_changes),
                "inherited": sorted(relevant),
            }
            for candidate, one in candidates.items():
                modules.append(
                    {"name": candidate, "file": one.file, "context": one.context} | before
                )
        names = [module["name"] for module in modules]
        end = names.index(self.cutoff_module) if self.cutoff_module in names else _MAX_MODULES
        return [module for module in modules[:end] if self._is_included(module["name"])]

    def _is_included(self, name: str) -> bool:
        return not any(f"{name}.".startswith(f"{other}.") for other in self.left_out)
