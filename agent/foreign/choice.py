"""Chooses the newest checkpoint in a folder that its trainer can resume from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from elasticd.agent.core.record import Resume
from elasticd.agent.foreign.claim import Claim
from elasticd.agent.foreign.contents import Contents, Flaw, Holds
from elasticd.agent.foreign.folder import Entry, Folder
from elasticd.agent.foreign.layouts import Framework

_HOLDS_LESS = Contents(
    flaw=Flaw.WEIGHTS_ONLY, problem="it holds less state than this run's other checkpoints"
)


@dataclass(frozen=True)
class Choice:
    newest: Resume | None = None
    holds: Holds = Holds.UNKNOWN
    passed_over: dict[str, Contents] = field(default_factory=dict)  # the newer ones, by name

    def problems(self, flaw: Flaw) -> dict[str, str]:
        return {name: one.problem for name, one in self.passed_over.items() if one.flaw is flaw}


def choose(folder: Folder, entries: Sequence[Entry], least: Holds = Holds.UNKNOWN) -> Choice:
    """Chooses the newest of the checkpoints that hold the most, and at least `least`."""
    best, newer = Choice(), dict[str, Contents]()
    for entry in entries:
        if entry.is_pointer:
            continue
        contents = folder.inspect(entry)
        is_better = best.newest is None or contents.holds > best.holds
        if contents.flaw is None and contents.holds >= least and is_better:
            path, saved_at = str(folder.path / entry.name), entry.saved_at / 1e9
            resume = Resume(path, contents.step, saved_at, contents.world_size)
            best = Choice(resume, contents.holds, dict(newer))
            if best.holds is Holds.OPTIMIZER:
                break
        newer[entry.name] = contents if contents.flaw else _HOLDS_LESS
    return best if best.newest else Choice(passed_over=newer)


def choose_own(folder: Folder, entries: Sequence[Entry], claim: Claim) -> Choice:
    """Chooses among this run's checkpoints, and none that is newer than the pointer's."""
    own = [entry for entry in entries if is_own(entry, claim)]
    if folder.layout.pointer is None:
        return choose(folder, own, claim.holds)
    candidates = [entry for entry in own if not entry.is_pointer]
    committed = [folder.pointed_at()] if any(entry.is_pointer for entry in own) else []
    committed += [Path(claim.made.path).name] if claim.made else []
    for name in committed:
        for at, entry in enumerate(candidates):
            if entry.name == name and folder.inspect(entry).flaw is not Flaw.NOT_A_CHECKPOINT:
                return choose(folder, candidates[at:])
    # Nothing is committed. DeepSpeed's files show whether a save is complete. Megatron's do not,
    # so its newest cannot be trusted.
    if folder.layout.framework is Framework.MEGATRON and claim.made is None:
        candidates = candidates[1:]
    return choose(folder, candidates)


def is_own(entry: Entry, claim: Claim) -> bool:
    """Returns whether the entry was written since the run's first start."""
    return claim.found.get(entry.name) not in (entry.saved_at, entry.changed_at)
