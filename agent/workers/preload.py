"""Merges what the workers report having imported into one plan for the template."""

from dataclasses import dataclass, field
from typing import Any

from elasticd.agent.guest import context, settings, wire
from elasticd.agent.workers.environment import RANK_VARIABLES

_MAX_MODULES = 5_000
# Read when CUDA starts, which is after the fork. Python code that reads it earlier is caught.
_GPU_CHOICE = "CUDA_VISIBLE_DEVICES"
_HOOK = settings.key(settings.HOOK)


@dataclass(frozen=True)
class LentImport:
    name: str
    context: list[str]  # the parts of the context that had changed when it was imported
    changes: list[str]
    inherited: list[str]


@dataclass(frozen=True)
class Loan:
    """A plan for another node: names alone, so that no value from the network takes effect."""

    imports: list[LentImport]
    own_modules: list[str]
    own_files: list[str]
    left_out: dict[str, str]
    gpu_by_rank: bool


@dataclass
class _Import:
    """One import, as all the workers that made it have reported it."""

    file: str
    context: dict[str, Any]
    changes: set[str] = field(default_factory=set)  # that the script had made before it
    made: set[str] = field(default_factory=set)  # that the import itself made
    nested: dict[str, "_Import"] = field(default_factory=dict)  # its imports of other packages
    is_loaded: bool = True  # and did not raise
    is_opening: bool = True  # the script begins with nothing but imports up to this one
    is_hooked: bool = False  # an import hook provided some of its modules


@dataclass
class Plan:
    imports: dict[str, _Import] = field(default_factory=dict)  # the outermost ones, in order
    borrowed: list[LentImport] = field(default_factory=list)
    own_modules: set[str] = field(default_factory=set)
    own_files: set[str] = field(default_factory=set)
    left_out: dict[str, str] = field(default_factory=dict)  # name to reason
    last: str | None = None  # neither this import nor a later one is preloaded
    gpu_by_rank: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.imports or self.own_files)

    def learn(self, report: wire.Imported) -> bool:
        """Returns whether the template may now hold something that it should not."""
        self.own_modules.update(report.own_modules)
        self.own_files.update(report.own_files)
        before = self.gpu_by_rank, len(self.left_out)
        for module in report.modules[: _MAX_MODULES - len(self.imports)]:
            known = self._merge(self.imports, module)
            known.changes.update(module["changes"])
            known.made.update(module["made"])
            known.is_opening &= module["is_opening"]
            known.is_hooked |= module["is_hooked"]
            known.is_loaded &= module["is_loaded"]
            for nested in module["nested"]:
                self._merge(known.nested, nested)
        return before != (self.gpu_by_rank, len(self.left_out))

    def lend(self) -> Loan:
        imports = [
            LentImport(
                m["name"], sorted(m.get("expects", m["context"])), m["changes"], m["inherited"]
            )
            for m in self._modules()
        ]
        own = sorted(self.own_modules), sorted(self.own_files)
        return Loan(imports, *own, self.left_out, self.gpu_by_rank)

    def borrow(self, loan: Loan) -> None:
        # Importing a `__main__` would run a program.
        imports = [lent for lent in loan.imports if not lent.name.endswith("__main__")]
        self.borrowed = imports[:_MAX_MODULES]
        self.own_modules.update(loan.own_modules)
        self.own_files.update(loan.own_files)
        self.left_out |= loan.left_out
        self.gpu_by_rank |= loan.gpu_by_rank

    def order(self) -> wire.Preload:
        return wire.Preload(
            modules=self._modules(),
            own_modules=sorted(self.own_modules),
            own_files=sorted(self.own_files),
            rank_variables=[*RANK_VARIABLES, *([_GPU_CHOICE] if self.gpu_by_rank else [])],
            left_out=sorted(self.left_out),
        )

    def _merge(self, imports: dict[str, _Import], module: dict[str, Any]) -> _Import:
        name = module["name"]
        values = {k: v for k, v in module["context"].items() if k not in RANK_VARIABLES}
        known = imports.setdefault(name, _Import(module["file"], values))
        differing = context.difference(known.context, values).keys()
        self.gpu_by_rank |= _GPU_CHOICE in differing
        if differing - {_GPU_CHOICE} and self._is_wanted(name):
            what = context.describe(min(differing - {_GPU_CHOICE}))
            self.left_out[name] = f"is imported with a {what} that differs between workers"
        return known

    def _modules(self) -> list[dict[str, Any]]:
        """Returns the imports to make. One that is left out gives way to those nested in it."""
        modules = [
            {**vars(lent), "file": "", "context": {}, "is_opening": False, "expects": lent.context}
            for lent in self.borrowed
            if lent.name not in self.imports
        ]
        inherited: set[str] = set()  # what the imports that are left out have changed
        is_opening = True
        for name, outermost in self.imports.items():
            is_opening &= outermost.is_opening
            candidates = {name: outermost}
            if not (outermost.is_loaded and self._is_wanted(name)):
                candidates, is_opening = outermost.nested, False
                inherited |= outermost.made
            relevant = [k for k in inherited if outermost.is_hooked or not k.startswith(_HOOK)]
            before = {
                "is_opening": is_opening,
                "changes": sorted(outermost.changes),
                "inherited": sorted(relevant),
            }
            for candidate, one in candidates.items():
                modules.append(
                    {"name": candidate, "file": one.file, "context": one.context} | before
                )
        names = [module["name"] for module in modules]
        end = names.index(self.last) if self.last in names else _MAX_MODULES
        return [module for module in modules[:end] if self._is_wanted(module["name"])]

    def _is_wanted(self, name: str) -> bool:
        return not any(f"{name}.".startswith(f"{other}.") for other in self.left_out)
