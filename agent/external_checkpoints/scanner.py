"""Chooses the checkpoint that a start is given, or finds a reason why the job must not start."""

import hashlib
import json
import shlex
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.external_checkpoints import ScanPurpose, ScanResult
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints import resume_args
from elasticd.agent.external_checkpoints.directory import DirectoryEntry, ExternalDirectory
from elasticd.agent.external_checkpoints.run_marker import RunMarker, RunMarkerFiles
from elasticd.agent.external_checkpoints.selection import (
    CheckpointSelection,
    is_from_run,
    select_for_run,
    select_newest,
)
from elasticd.agent.external_checkpoints.validation import CheckpointContent, CheckpointDefect
from elasticd.agent.spec import Framework, ResumeSpec

_LOCK_TIMEOUT_S = 10.0  # for an earlier survey to end
_MAX_NOTES = 8


@dataclass(frozen=True)
class _PendingResume:
    """A start that was given a checkpoint, and the times of what the folder had then."""

    checkpoint: ExternalCheckpoint
    saved_at_ns: dict[str, int]


class CheckpointScanner:
    def __init__(self, rules: ResumeSpec, args: Sequence[str], state_dir: Path | None) -> None:
        self._resume_spec, self._layout, self._args = rules, rules.layout, args
        self._args_digest = hashlib.sha256(json.dumps(args).encode()).hexdigest()[:16]
        self._directory = ExternalDirectory(rules.directory, rules.layout)
        self._marker_files = RunMarkerFiles(rules.directory, state_dir)
        self._marker: RunMarker | None = None  # of this agent's run, in case every copy is deleted
        self._pending_resume: _PendingResume | None = (
            None  # until its workers have saved a later step
        )
        self._has_warned = False
        self._lock = threading.Lock()

    def scan(self, purpose: ScanPurpose, run: str | None = None) -> ScanResult:
        """Blocks, and raises OSError. Only before a launch does it touch the trainer's files."""
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise OSError(f"{self._directory.path} does not answer")
        try:
            stored = self._marker_files.read()
            if purpose != "preview" and (obstacle := self._find_other_job(stored, run)):
                return obstacle
            if purpose != "watch":
                self._directory.clear_cache()
            if purpose in ("launch", "preview"):
                return self._scan_before_launch(stored, run, is_preview=purpose == "preview")
            return self._scan_after_launch(stored, run, purpose)
        finally:
            self._lock.release()

    def _find_other_job(self, claim: RunMarker | None, run: str | None) -> ScanResult | None:
        """Two jobs in one folder would resume from each other's checkpoints."""
        if claim is None or claim.run_id is None or claim.run_id == run:
            return None
        is_alive, folder = self._marker_files.is_renewed(claim.run_id), self._directory.path
        if is_alive is None:
            return ScanResult(error=f"checking whether another job still uses {folder}")
        if is_alive:
            return ScanResult(
                refusal_reason=f"another job is saving in {folder}: give each its own folder"
            )
        return None

    def _scan_before_launch(
        self, stored: RunMarker | None, run: str | None, is_preview: bool
    ) -> ScanResult:
        entries, remarks = self._directory.list_entries(), []
        claim = stored or self._marker
        if claim is None or self._is_new_run(claim):
            earlier = select_newest(self._directory, entries)
            if refusal := self._check_existing_checkpoints(
                earlier, has_finished=bool(claim and claim.is_finished)
            ):
                return ScanResult(refusal_reason=refusal)
            if earlier.newest:
                remarks.append(f"{earlier.newest.path} is from before this run, and is left as is")
            found = {entry.name: entry.saved_at_ns for entry in entries}
            claim = RunMarker(
                str(self._directory.path), found, self._directory.read_pointer(), self._args_digest
            )
        choice = select_for_run(self._directory, entries, claim)
        may_start_again = self._resume_spec.fresh or claim.is_finished
        if not (choice.newest or may_start_again) and (loss := _describe_loss(claim, choice)):
            return ScanResult(refusal_reason=loss)
        if not is_preview:
            remarks += self._prepare_directory(entries, claim, choice)
            claim = replace(
                claim,
                last_checkpoint=choice.newest,
                content=choice.content,
                args_digest=self._args_digest,
            )
            self._save_marker(
                replace(claim, is_finished=False, has_failed=False, run_id=run), stored
            )
            saved_at = {entry.name: entry.saved_at_ns for entry in entries}
            self._pending_resume = (
                _PendingResume(choice.newest, saved_at) if choice.newest else None
            )
        return ScanResult(choice.newest, tuple(remarks[:_MAX_NOTES]))

    def _is_new_run(self, claim: RunMarker) -> bool:
        """After a failure, other arguments may be a fix or the next experiment of a sweep, so the
        run goes on only if they ask to resume. A stopped run goes on with any arguments, since a
        requeued job's may have a new address or time in them."""
        has_other_arguments = claim.args_digest != self._args_digest
        if claim.is_finished:
            return has_other_arguments or self._resume_spec.fresh
        if not (claim.has_failed and has_other_arguments):
            return False
        return not (
            claim.last_checkpoint
            and resume_args.already_resumes(self._args, self._resume_spec, claim.last_checkpoint)
        )

    def _scan_after_launch(
        self, stored: RunMarker | None, run: str | None, purpose: ScanPurpose
    ) -> ScanResult:
        claim = stored or self._marker
        if claim is None or (claim.run_id != run and purpose not in ("watch", "finish")):
            return ScanResult()  # this run was not allowed to start
        claim = replace(claim, run_id=run)
        entries, remarks = self._directory.list_entries(), []
        refusal = self._verify_resume(entries)
        choice = (
            CheckpointSelection() if refusal else select_for_run(self._directory, entries, claim)
        )
        if choice.newest:
            claim = replace(claim, last_checkpoint=choice.newest, content=choice.content)
        elif (problems := choice.problems(CheckpointDefect.WEIGHTS_ONLY)) and not self._has_warned:
            name, problem = next(iter(problems.items()))
            remarks.append(f"a restart could not resume from {name}: {problem}")
            self._has_warned = True
        if purpose in ("succeeded", "failed", "stopped"):
            has_succeeded, has_failed = purpose == "succeeded", purpose == "failed"
            claim = replace(claim, run_id=None, is_finished=has_succeeded, has_failed=has_failed)
        self._save_marker(claim, stored)
        return ScanResult(choice.newest, tuple(remarks), refusal)

    def _check_existing_checkpoints(
        self, earlier: CheckpointSelection, has_finished: bool
    ) -> str | None:
        """Returns why a new run must not start over the checkpoints that its folder already has.

        They may be this job's, from before it moved to elasticd, or another experiment's. Only the
        user knows, and says so with the script's arguments or with `--fresh`.
        """
        rules, directory = self._resume_spec, self._directory.path
        paths = [directory / name for name in earlier.problems(CheckpointDefect.WEIGHTS_ONLY)]
        if self._layout.framework is Framework.LIGHTNING:
            # Lightning overwrites no other run's files, so only an unfinished run is at stake.
            paths, earlier = [], CheckpointSelection() if has_finished else earlier
        paths += [Path(earlier.newest.path)] if earlier.newest else []
        if rules.fresh or not paths or resume_args.refers_to_path(self._args, paths[0]):
            return None
        resume = earlier.newest or ExternalCheckpoint(str(paths[0]), None, 0)
        if resume_args.already_resumes(self._args, rules, resume):
            return None
        fixes = "use another folder, or pass --fresh, which lets the trainer overwrite it"
        if earlier.newest is None:
            return f"{paths[0]} is from before this run, which would start from zero: {fixes}"
        return (
            f"{resume.path} is from before this run, which would start from zero. To resume from "
            f"it, give the script {shlex.join(resume_args.resume_flags(rules, resume))}. Otherwise {fixes}"
        )

    def _verify_resume(self, entries: Sequence[DirectoryEntry]) -> str | None:
        """Returns why the job must end, if its first save shows that it started from zero."""
        start = self._pending_resume
        if start is None or start.checkpoint.step is None:
            return None
        steps = {
            entry.name: contents.step
            for entry in entries
            if not entry.is_pointer
            and start.saved_at_ns.get(entry.name) != entry.saved_at_ns
            and (contents := self._directory.validate(entry)).defect is None
            and contents.content is CheckpointContent.OPTIMIZER
            and contents.step is not None
            and contents.is_step_certain
        }
        if not steps:
            return None
        name = max(steps, key=steps.__getitem__)
        if steps[name] >= start.checkpoint.step:
            self._pending_resume = None
            return None
        return (
            f"the script was given {start.checkpoint.path}, of step {start.checkpoint.step}, but has now "
            f"saved step {steps[name]}, so it did not resume: make it load the checkpoint that it "
            f"is given, and delete {self._directory.path / name}"
        )

    def _prepare_directory(
        self, entries: Sequence[DirectoryEntry], claim: RunMarker, choice: CheckpointSelection
    ) -> list[str]:
        """Makes a script that looks for a checkpoint by itself find the chosen one."""
        remarks = []
        for name, problem in choice.problems(CheckpointDefect.INCOMPLETE).items():
            self._directory.mark_incomplete(name)
            remarks.append(f"set aside the half-written {name}: {problem}")
        for name, problem in choice.problems(CheckpointDefect.WEIGHTS_ONLY).items():
            remarks.append(f"passed over {name}: {problem}")
        if choice.newest:
            self._directory.write_pointer(Path(choice.newest.path).name)
        elif any(entry.is_pointer and is_from_run(entry, claim) for entry in entries):
            first = claim.initial_pointer
            self._directory.write_pointer(
                first if first and (self._directory.path / first).exists() else None
            )
        return remarks

    def _save_marker(self, claim: RunMarker, stored: RunMarker | None) -> None:
        if claim != stored:
            claim = replace(claim, revision=1 + (stored or claim).revision)
            self._marker_files.write(claim)
        else:
            self._marker_files.renew()
        self._marker = claim


def _describe_loss(claim: RunMarker, choice: CheckpointSelection) -> str | None:
    """Returns what a start from zero would lose, for a run that has nothing to resume from."""
    unusable = choice.problems(CheckpointDefect.WEIGHTS_ONLY)
    if claim.last_checkpoint and not any(
        claim.last_checkpoint.path.endswith(f"/{name}") for name in unusable
    ):
        damage = choice.problems(CheckpointDefect.INCOMPLETE)
        gone = f"is damaged ({min(damage.values())})" if damage else "has vanished"
        return (
            f"this run saved {claim.last_checkpoint.path}, which {gone}, and it has no other checkpoint to "
            "resume from: put one back, or start from zero with --fresh"
        )
    if not unusable:
        return None
    name, problem = next(iter(unusable.items()))
    return (
        f"this run saved {Path(claim.directory, name)}, but cannot resume from it: {problem}. "
        "Have the trainer save its full state, and start from zero with --fresh"
    )
