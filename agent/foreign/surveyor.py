"""Chooses the checkpoint that a start is given, or finds a reason why the job must not start."""

import hashlib
import json
import shlex
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from elasticd.agent.core.record import Resume
from elasticd.agent.core.scout import Purpose, Survey
from elasticd.agent.foreign.choice import Choice, choose, choose_own, is_own
from elasticd.agent.foreign.claim import Claim, ClaimFiles
from elasticd.agent.foreign.contents import Flaw, Holds
from elasticd.agent.foreign.folder import Entry, Folder
from elasticd.agent.foreign.layouts import Framework
from elasticd.agent.spec import Resumption
from elasticd.agent.workers import arguments

_BUSY_S = 10.0  # for an earlier survey to end
_MAX_REMARKS = 8


@dataclass(frozen=True)
class _Start:
    """A start that was given a checkpoint, and the times of what the folder had then."""

    given: Resume
    saved_at: dict[str, int]


class Surveyor:
    def __init__(self, rules: Resumption, args: Sequence[str], state_dir: Path | None) -> None:
        self._rules, self._layout, self._args = rules, rules.layout, args
        self._digest = hashlib.sha256(json.dumps(args).encode()).hexdigest()[:16]
        self._folder = Folder(rules.directory, rules.layout)
        self._claim_files = ClaimFiles(rules.directory, state_dir)
        self._claim: Claim | None = None  # of this agent's run, in case every copy is deleted
        self._start: _Start | None = None  # until its workers have saved a later step
        self._has_warned = False
        self._busy = threading.Lock()

    def survey(self, purpose: Purpose, run: str | None = None) -> Survey:
        """Blocks, and raises OSError. Only before a launch does it touch the trainer's files."""
        if not self._busy.acquire(timeout=_BUSY_S):
            raise OSError(f"{self._folder.path} does not answer")
        try:
            stored = self._claim_files.read()
            if purpose != "preview" and (obstacle := self._find_other_job(stored, run)):
                return obstacle
            if purpose != "watch":
                self._folder.forget()
            if purpose in ("launch", "preview"):
                return self._before_a_start(stored, run, is_preview=purpose == "preview")
            return self._after_a_start(stored, run, purpose)
        finally:
            self._busy.release()

    def _find_other_job(self, claim: Claim | None, run: str | None) -> Survey | None:
        """Two jobs in one folder would resume from each other's checkpoints."""
        if claim is None or claim.run is None or claim.run == run:
            return None
        is_alive, folder = self._claim_files.is_renewed(claim.run), self._folder.path
        if is_alive is None:
            return Survey(error=f"checking whether another job still uses {folder}")
        if is_alive:
            return Survey(refusal=f"another job is saving in {folder}: give each its own folder")
        return None

    def _before_a_start(self, stored: Claim | None, run: str | None, is_preview: bool) -> Survey:
        entries, remarks = self._folder.entries(), []
        claim = stored or self._claim
        if claim is None or self._begins_a_new_run(claim):
            earlier = choose(self._folder, entries)
            if refusal := self._protect(earlier, has_finished=bool(claim and claim.is_finished)):
                return Survey(refusal=refusal)
            if earlier.newest:
                remarks.append(f"{earlier.newest.path} is from before this run, and is left as is")
            found = {entry.name: entry.saved_at for entry in entries}
            claim = Claim(str(self._folder.path), found, self._folder.pointed_at(), self._digest)
        choice = choose_own(self._folder, entries, claim)
        may_start_again = self._rules.fresh or claim.is_finished
        if not (choice.newest or may_start_again) and (loss := _describe_loss(claim, choice)):
            return Survey(refusal=loss)
        if not is_preview:
            remarks += self._tidy(entries, claim, choice)
            claim = replace(claim, made=choice.newest, holds=choice.holds, arguments=self._digest)
            self._store(replace(claim, is_finished=False, has_failed=False, run=run), stored)
            saved_at = {entry.name: entry.saved_at for entry in entries}
            self._start = _Start(choice.newest, saved_at) if choice.newest else None
        return Survey(choice.newest, tuple(remarks[:_MAX_REMARKS]))

    def _begins_a_new_run(self, claim: Claim) -> bool:
        """After a failure, other arguments may be a fix or the next experiment of a sweep, so the
        run goes on only if they ask to resume. A stopped run goes on with any arguments, since a
        requeued job's may have a new address or time in them."""
        has_other_arguments = claim.arguments != self._digest
        if claim.is_finished:
            return has_other_arguments or self._rules.fresh
        if not (claim.has_failed and has_other_arguments):
            return False
        return not (claim.made and arguments.asks_to_resume(self._args, self._rules, claim.made))

    def _after_a_start(self, stored: Claim | None, run: str | None, purpose: Purpose) -> Survey:
        claim = stored or self._claim
        if claim is None or (claim.run != run and purpose not in ("watch", "finish")):
            return Survey()  # this run was not allowed to start
        claim = replace(claim, run=run)
        entries, remarks = self._folder.entries(), []
        refusal = self._check_the_resume(entries)
        choice = Choice() if refusal else choose_own(self._folder, entries, claim)
        if choice.newest:
            claim = replace(claim, made=choice.newest, holds=choice.holds)
        elif (problems := choice.problems(Flaw.WEIGHTS_ONLY)) and not self._has_warned:
            name, problem = next(iter(problems.items()))
            remarks.append(f"a restart could not resume from {name}: {problem}")
            self._has_warned = True
        if purpose in ("succeeded", "failed", "stopped"):
            has_succeeded, has_failed = purpose == "succeeded", purpose == "failed"
            claim = replace(claim, run=None, is_finished=has_succeeded, has_failed=has_failed)
        self._store(claim, stored)
        return Survey(choice.newest, tuple(remarks), refusal)

    def _protect(self, earlier: Choice, has_finished: bool) -> str | None:
        """Returns why a new run must not start over the checkpoints that its folder already has.

        They may be this job's, from before it moved to elasticd, or another experiment's. Only the
        user knows, and says so with the script's arguments or with `--fresh`.
        """
        rules, directory = self._rules, self._folder.path
        paths = [directory / name for name in earlier.problems(Flaw.WEIGHTS_ONLY)]
        if self._layout.framework is Framework.LIGHTNING:
            # Lightning overwrites no other run's files, so only an unfinished run is at stake.
            paths, earlier = [], Choice() if has_finished else earlier
        paths += [Path(earlier.newest.path)] if earlier.newest else []
        if rules.fresh or not paths or arguments.refers_to(self._args, paths[0]):
            return None
        resume = earlier.newest or Resume(str(paths[0]), None, 0)
        if arguments.asks_to_resume(self._args, rules, resume):
            return None
        fixes = "use another folder, or pass --fresh, which lets the trainer overwrite it"
        if earlier.newest is None:
            return f"{paths[0]} is from before this run, which would start from zero: {fixes}"
        return (
            f"{resume.path} is from before this run, which would start from zero. To resume from "
            f"it, give the script {shlex.join(arguments.added(rules, resume))}. Otherwise {fixes}"
        )

    def _check_the_resume(self, entries: Sequence[Entry]) -> str | None:
        """Returns why the job must end, if its first save shows that it started from zero."""
        start = self._start
        if start is None or start.given.step is None:
            return None
        steps = {
            entry.name: contents.step
            for entry in entries
            if not entry.is_pointer
            and start.saved_at.get(entry.name) != entry.saved_at
            and (contents := self._folder.inspect(entry)).flaw is None
            and contents.holds is Holds.OPTIMIZER
            and contents.step is not None
            and contents.is_step_certain
        }
        if not steps:
            return None
        name = max(steps, key=steps.__getitem__)
        if steps[name] >= start.given.step:
            self._start = None
            return None
        return (
            f"the script was given {start.given.path}, of step {start.given.step}, but has now "
            f"saved step {steps[name]}, so it did not resume: make it load the checkpoint that it "
            f"is given, and delete {self._folder.path / name}"
        )

    def _tidy(self, entries: Sequence[Entry], claim: Claim, choice: Choice) -> list[str]:
        """Makes a script that looks for a checkpoint by itself find the chosen one."""
        remarks = []
        for name, problem in choice.problems(Flaw.INCOMPLETE).items():
            self._folder.set_aside(name)
            remarks.append(f"set aside the half-written {name}: {problem}")
        for name, problem in choice.problems(Flaw.WEIGHTS_ONLY).items():
            remarks.append(f"passed over {name}: {problem}")
        if choice.newest:
            self._folder.point_at(Path(choice.newest.path).name)
        elif any(entry.is_pointer and is_own(entry, claim) for entry in entries):
            first = claim.pointed_at
            self._folder.point_at(first if first and (self._folder.path / first).exists() else None)
        return remarks

    def _store(self, claim: Claim, stored: Claim | None) -> None:
        if claim != stored:
            claim = replace(claim, serial=1 + (stored or claim).serial)
            self._claim_files.write(claim)
        else:
            self._claim_files.renew()
        self._claim = claim


def _describe_loss(claim: Claim, choice: Choice) -> str | None:
    """Returns what a start from zero would lose, for a run that has nothing to resume from."""
    unusable = choice.problems(Flaw.WEIGHTS_ONLY)
    if claim.made and not any(claim.made.path.endswith(f"/{name}") for name in unusable):
        damage = choice.problems(Flaw.INCOMPLETE)
        gone = f"is damaged ({min(damage.values())})" if damage else "has vanished"
        return (
            f"this run saved {claim.made.path}, which {gone}, and it has no other checkpoint to "
            "resume from: put one back, or start from zero with --fresh"
        )
    if not unusable:
        return None
    name, problem = next(iter(unusable.items()))
    return (
        f"this run saved {Path(claim.directory, name)}, but cannot resume from it: {problem}. "
        "Have the trainer save its full state, and start from zero with --fresh"
    )
