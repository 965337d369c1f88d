"""Merges the workers' import reports into one plan of what the fork server should import."""

from dataclasses import dataclass, field

from elasticd.agent.runtime.ipc import helper_messages, worker_messages
from elasticd.agent.runtime.ipc.import_types import ModuleImport, PlannedImport
from elasticd.agent.runtime.preload import global_settings, import_context

_MAX_MODULES = 5_000
# This variable may differ between workers, because CUDA reads it only when it is initialized,
# after the fork. If it does differ, an import that reads it from Python is left out.
_VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
_IMPORT_HOOK_KEY_PREFIX = global_settings.change_key(global_settings.IMPORT_HOOK_PREFIX)


@dataclass(frozen=True)
class SharedImport:
    """A `PlannedImport` without its file and the values of its context."""

    name: str
    required_variables: list[str]
    script_changes: list[str]
    inherited_changes: list[str]


@dataclass(frozen=True)
class SharedPreloadPlan:
    """A plan for a spare node, with names only, so that no value from the network is applied."""

    imports: list[SharedImport]
    job_modules: list[str]
    job_files: list[str]
    left_out: dict[str, str]
    has_gpu_per_rank: bool


@dataclass
class _MergedImport:
    """The `ReportedImport`s of one module from all workers, merged."""

    file: str
    context: dict[str, str | None]
    script_changes: set[str] = field(default_factory=set)
    import_changes: set[str] = field(default_factory=set)
    nested: dict[str, "_MergedImport"] = field(default_factory=dict)
    later_changes: set[str] = field(default_factory=set)  # of a nested import
    is_loaded: bool = True
    is_leading: bool = True
    uses_import_hook: bool = False


@dataclass
class PreloadPlan:
    rank_variables: tuple[str, ...]  # an import that reads one of these cannot be preloaded
    rank_aliases: tuple[str, ...]  # the launcher's names for the ranks
    imports: dict[str, _MergedImport] = field(default_factory=dict)  # the outermost ones, in order
    shared_imports: list[SharedImport] = field(default_factory=list)  # from another node
    job_modules: set[str] = field(default_factory=set)
    job_files: set[str] = field(default_factory=set)
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by module name
    cutoff_module: str | None = None  # neither this import nor a later one is preloaded
    has_gpu_per_rank: bool = False  # CUDA_VISIBLE_DEVICES differs between workers

    @property
    def is_empty(self) -> bool:
        return not (self.imports or self.job_files)

    def add_report(self, report: worker_messages.ImportReport) -> bool:
        """Merges a report, and returns whether already preloaded imports may now be invalid."""
        self.job_modules.update(report.job_modules)
        self.job_files.update(report.job_files)
        had_gpu_per_rank = self.has_gpu_per_rank
        left_out_count = len(self.left_out)
        for reported in report.modules[: _MAX_MODULES - len(self.imports)]:
            merged = self._merge(self.imports, reported)
            merged.script_changes.update(reported["script_changes"])
            merged.import_changes.update(reported["import_changes"])
            merged.is_leading &= reported["is_leading"]
            merged.uses_import_hook |= reported["uses_import_hook"]
            merged.is_loaded &= reported["is_loaded"]
            for nested in reported["nested"]:
                self._merge(merged.nested, nested).later_changes = set(nested["later_changes"])
        return self.has_gpu_per_rank != had_gpu_per_rank or len(self.left_out) != left_out_count

    def to_shared(self) -> SharedPreloadPlan:
        imports = [
            SharedImport(
                name=planned["name"],
                required_variables=sorted([*planned["required_variables"], *planned["context"]]),
                script_changes=planned["script_changes"],
                inherited_changes=planned["inherited_changes"],
            )
            for planned in self._modules_to_preload()
        ]
        return SharedPreloadPlan(
            imports=imports,
            job_modules=sorted(self.job_modules),
            job_files=sorted(self.job_files),
            left_out=self.left_out,
            has_gpu_per_rank=self.has_gpu_per_rank,
        )

    def add_shared(self, plan: SharedPreloadPlan) -> None:
        # Importing a `__main__` module would run a program.
        imports = [shared for shared in plan.imports if not shared.name.endswith("__main__")]
        self.shared_imports = imports[:_MAX_MODULES]
        self.job_modules.update(plan.job_modules)
        self.job_files.update(plan.job_files)
        self.left_out |= plan.left_out
        self.has_gpu_per_rank |= plan.has_gpu_per_rank

    def to_request(self) -> helper_messages.PreloadRequest:
        rank_variables = list(self.rank_variables)
        if self.has_gpu_per_rank:
            rank_variables.append(_VISIBLE_DEVICES_VARIABLE)
        return helper_messages.PreloadRequest(
            modules=self._modules_to_preload(),
            job_modules=sorted(self.job_modules),
            job_files=sorted(self.job_files),
            rank_variables=rank_variables,
            rank_aliases=list(self.rank_aliases),
            left_out=sorted(self.left_out),
        )

    def _merge(self, imports: dict[str, _MergedImport], reported: ModuleImport) -> _MergedImport:
        """Finds or adds the module in `imports`. Leaves it out if its context differs by worker."""
        name = reported["name"]
        context = {k: v for k, v in reported["context"].items() if k not in self.rank_variables}
        merged = imports.setdefault(name, _MergedImport(reported["file"], context))
        differing = set(import_context.difference(merged.context, context))
        self.has_gpu_per_rank |= _VISIBLE_DEVICES_VARIABLE in differing
        differing.discard(_VISIBLE_DEVICES_VARIABLE)
        if differing and self._is_included(name):
            what = import_context.describe(min(differing))
            self.left_out[name] = f"is imported with a {what} that differs between workers"
        return merged

    def _modules_to_preload(self) -> list[PlannedImport]:
        modules = [*self._plan_shared_imports(), *self._plan_reported_imports()]
        names = [module["name"] for module in modules]
        end = names.index(self.cutoff_module) if self.cutoff_module in names else _MAX_MODULES
        return [module for module in modules[:end] if self._is_included(module["name"])]

    def _plan_shared_imports(self) -> list[PlannedImport]:
        return [
            PlannedImport(
                name=shared.name,
                file="",
                context={},
                script_changes=shared.script_changes,
                inherited_changes=shared.inherited_changes,
                is_leading=False,
                required_variables=shared.required_variables,
            )
            for shared in self.shared_imports
            if shared.name not in self.imports
        ]

    def _plan_reported_imports(self) -> list[PlannedImport]:
        """Returns the outermost imports, with each that is left out replaced by its nested ones."""
        planned = []
        inherited: set[str] = set()  # the changes made by the imports left out so far
        is_leading = True
        for outermost_name, outermost in self.imports.items():
            earlier = set(inherited)
            if outermost.is_loaded and self._is_included(outermost_name):
                candidates = {outermost_name: outermost}
                is_leading &= outermost.is_leading
            else:
                candidates = outermost.nested
                is_leading = False
                inherited |= outermost.import_changes
            # An import hook that a library installed matters only to the imports that it serves.
            inherited_changes = sorted(
                key
                for key in inherited
                if outermost.uses_import_hook or not key.startswith(_IMPORT_HOOK_KEY_PREFIX)
            )
            script_changes = sorted(outermost.script_changes)
            planned += [
                PlannedImport(
                    name=name,
                    file=candidate.file,
                    context=candidate.context,
                    script_changes=script_changes,
                    inherited_changes=[
                        key
                        for key in inherited_changes
                        if key in earlier or key not in candidate.later_changes
                    ],
                    is_leading=is_leading,
                    required_variables=[],
                )
                for name, candidate in candidates.items()
            ]
        return planned

    def _is_included(self, name: str) -> bool:
        """Returns whether neither the module nor a package that contains it is left out."""
        return not any(f"{name}.".startswith(f"{other}.") for other in self.left_out)
