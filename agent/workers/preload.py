"""Merges what the workers report having imported into one plan for the template."""

from dataclasses import dataclass, field
from typing import Any

from elasticd.agent.guest import wire
from elasticd.agent.workers.environment import RANK_VARIABLES

_MAX_MODULES = 5_000
# Read when CUDA starts, which is after the fork. Python code that reads it earlier is caught.
_GPU_CHOICE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Loan:
    """A plan for another node: names alone, so that no value from the network takes effect."""

    modules: dict[str, list[str]]  # each with the variables that had changed when it was imported
    own_modules: list[str]
    watched: list[str]
    left_out: dict[str, str]
    gpu_by_rank: bool


@dataclass
class Plan:
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)  # in order of import
    own_modules: set[str] = field(default_factory=set)
    watched: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # name to reason
    gpu_by_rank: bool = False

    def learn(self, report: wire.Imported) -> bool:
        """Returns whether the template may now hold something that it should not."""
        self.own_modules.update(report.own_modules)
        self.watched = report.watched | self.watched
        outdated = False
        for module in report.modules[: _MAX_MODULES - len(self.modules)]:
            name = module["name"]
            env = {k: v for k, v in module["env"].items() if k not in RANK_VARIABLES}
            if name not in self.modules or "expects" in self.modules[name]:
                self.modules[name] = {**module, "env": env}
            known = self.modules[name]["env"]
            differing = {k for k in env.keys() | known.keys() if env.get(k) != known.get(k)}
            if _GPU_CHOICE in differing and not self.gpu_by_rank:
                self.gpu_by_rank = outdated = True
            if differing - {_GPU_CHOICE} and self._is_wanted(name):
                variable = min(differing - {_GPU_CHOICE})
                self.left_out[name] = f"is imported with a {variable} that differs between ranks"
                outdated = True
        return outdated

    def lend(self) -> Loan:
        modules = {name: sorted(m.get("expects", m["env"])) for name, m in self.modules.items()}
        return Loan(
            modules, sorted(self.own_modules), list(self.watched), self.left_out, self.gpu_by_rank
        )

    def borrow(self, loan: Loan) -> None:
        for name, variables in list(loan.modules.items())[: _MAX_MODULES - len(self.modules)]:
            if not name.endswith("__main__"):  # importing that would run a program
                self.modules.setdefault(
                    name, {"name": name, "file": "", "env": {}, "expects": variables}
                )
        self.own_modules.update(loan.own_modules)
        self.watched = dict.fromkeys(loan.watched, -1) | self.watched  # -1: as it is here and now
        self.left_out |= loan.left_out
        self.gpu_by_rank |= loan.gpu_by_rank

    def order(self) -> wire.Preload:
        return wire.Preload(
            modules=[module for name, module in self.modules.items() if self._is_wanted(name)],
            own_modules=sorted(self.own_modules),
            watched=dict(self.watched),
            rank_variables=[*RANK_VARIABLES, *([_GPU_CHOICE] if self.gpu_by_rank else [])],
            left_out=sorted(self.left_out),
        )

    def _is_wanted(self, name: str) -> bool:
        return not any(f"{name}.".startswith(f"{other}.") for other in self.left_out)
