"""The lint rules for the options of sbatch and srun."""

import re
from collections.abc import Iterator, Sequence

from elasticd.checks.lint_base import (
    ELASTICD_COMMAND,
    LintFinding,
    find_matches,
    launch_statements,
    note,
    warning,
)
from elasticd.checks.shell_parser import ShellScript, ShellStatement

_MIN_WARNING_S = 60  # which is also Slurm's default
_NO_KILL = r"\s(--no-kill|-k)(?![=\w-])"
# srun with its own options, which end at the first word that is neither an option nor a value.
_SRUN = r"\bsrun(?=\s)(?:\s+[-$\"]\S*(?:\s+\d\S*)?){0,50}"
_GPU_BINDING = r"--(gpus-per-task|ntasks-per-gpu|gpu-bind)\b|--tres-(bind|per-task)[= ]\S*gpu"


def check_slurm(script: ShellScript, source: str) -> Iterator[LintFinding]:
    for check in (_check_early_expansion, _check_sbatch_directives, _check_task_count):
        yield from check(script, source)
    # The remaining options matter only to elasticd, and may be right for another launcher.
    if re.search(ELASTICD_COMMAND, source):
        for check in (
            _check_missing_srun,
            _check_node_failure,
            _check_gpu_binding,
            _check_warning_signal,
            _check_requeue,
        ):
            yield from check(script, source)


def _check_early_expansion(script: ShellScript, source: str) -> Iterator[LintFinding]:
    """Finds per-node variables that the batch shell expands before srun starts the tasks."""
    if not (script.sbatch_directives and re.search(r"\bsrun\b", source)):
        return
    flag = r"--(node[-_]rank|machine[-_]rank|role)"
    pattern = rf"{flag}[= ]\s*\"?\$\{{?(SLURM_PROCID|SLURM_NODEID|SLURMD_NODENAME)"
    statements = [s for s in script.statements if not s.is_in_quoted_heredoc]
    for line, found in find_matches(pattern, statements):
        is_in_single_quotes = found.string.count("'", 0, found.start()) % 2 == 1
        if not is_in_single_quotes:
            text = f"the batch shell expands ${found[2]}, so every node gets the first node's value"
            fix = "write \\$ within `bash -c`, or remove the flag: elasticd reads srun's variables"
            yield warning(line, "early-expansion", text, fix)


def _check_sbatch_directives(script: ShellScript, source: str) -> Iterator[LintFinding]:
    directives = script.sbatch_directives
    for line, _ in find_matches(r"\s(-x|--exclude)[= ]?", directives):
        text = "a list of bad nodes that is kept by hand goes stale"
        fix = "submit with `sbatch $(elasticctl exclude)`"
        yield note(line, "fixed-exclude", text, fix)
    if not re.search(r"\btrap\s.*\b((SIG)?(USR[12]|TERM)|10|12|15)\b", source):
        for line, _ in find_matches(r"--signal[= ]R?B", directives):
            text = "B: signals only the batch shell, so the job ends without saving"
            yield warning(line, "signals-the-shell", text, "remove the B:")
    if "--signal" not in source:
        for line, _ in find_matches(r"\s(-t|--time)[= ]", directives):
            text = "at the time limit, the job has only Slurm's KillWait in which to save"
            fix = "add #SBATCH --signal=USR1@120, and give elasticd --requeue"
            yield note(line, "no-warning", text, fix)


def _check_task_count(script: ShellScript, source: str) -> Iterator[LintFinding]:
    """Finds a number of tasks per node that is neither 1 nor the number of GPUs."""
    # Leave out the options that count the GPUs of the whole job, or of one task.
    per_node_source = re.sub(r"(#SBATCH.*)--(gpus|tres-per-task)[= ]\S*", r"\1", source)
    flags = "devices|gpus|gpus-per-node|nproc[-_]per[-_]node"
    used = re.search(rf"(?:{flags})[= ]+(\d{{1,4}})\b|gpu:(?:\w+:)?(\d{{1,4}})\b", per_node_source)
    if not used:
        return
    gpus = int(used[1] or used[2])
    line, tasks = _tasks_per_node(script, script.sbatch_directives)
    if tasks > 1 and tasks != gpus:
        text = f"the script asks for {tasks} tasks on a node, but uses {gpus} GPUs"
        yield warning(line, "tasks-and-gpus", text, f"use --ntasks-per-node={gpus}")


def _check_missing_srun(script: ShellScript, source: str) -> Iterator[LintFinding]:
    nodes = _allocated_nodes(script) or 1
    if nodes > 1 and not re.search(r"(?i)srun|\b(ssh|pdsh|mpirun|mpiexec)\b", source):
        for line, _ in find_matches(ELASTICD_COMMAND, script.statements):
            text = f"the batch script runs on one node, so {nodes - 1} of {nodes} would be idle"
            yield warning(line, "no-srun", text, "put `srun` in front of `elasticd run`")


def _check_node_failure(script: ShellScript, source: str) -> Iterator[LintFinding]:
    """Finds the ways in which Slurm still ends a job that is meant to outlive a node."""
    sruns = list(find_matches(_SRUN, launch_statements(script, ELASTICD_COMMAND)))
    if not sruns:
        return
    line, srun = sruns[-1][0], sruns[-1][1][0]
    # A long option may be in a variable, so it counts anywhere in the commands.
    commands = "\n".join(statement.text for statement in script.statements)
    job_survives = any(find_matches(_NO_KILL, script.sbatch_directives))
    step_survives = re.search(_NO_KILL, srun) or re.search(
        r"--no-kill(?!=)|SLURM_NO_KILL", commands
    )
    has_room = _can_lose_a_node(script, commands)
    if job_survives and has_room is False:
        text = "the job needs all of its nodes, so with --no-kill it waits for a lost one and fails"
        fix = "give elasticd --nnodes MIN:MAX, or remove --no-kill so that Slurm requeues the job"
        yield warning(line, "no-spare", text, fix)
        return
    if not (job_survives or step_survives or has_room):
        return
    if script.sbatch_directives and not job_survives:
        text = "Slurm ends the job when a node fails, although elasticd could continue"
        yield warning(line, "job-dies-with-node", text, "add #SBATCH --no-kill")
    if not step_survives:
        text = "when a node fails, Slurm kills this step on all nodes, with no time to save"
        yield warning(line, "step-dies-with-node", text, "give srun --no-kill, as well as sbatch")
    if not (re.search(r"\s-K", srun) or re.search(r"--kill-on-bad-exit|KILL_BAD_EXIT", commands)):
        text = "if the cluster has KillOnBadExit=1, one lost or drained node ends the job"
        yield note(line, "site-kills-on-bad-exit", text, "give srun --kill-on-bad-exit=0")
    if found := re.search(r"\s(?:--wait[= ]|-W)\s*([1-9]\d*)", srun):
        text = f"srun kills all agents {found[1]} s after one node is lost or drained"
        yield warning(line, "srun-wait", text, "use --wait=0")


def _can_lose_a_node(script: ShellScript, commands: str) -> bool | None:
    """Returns whether --nnodes allows fewer nodes than the job has, or None if that is unknown."""
    found = re.search(r"(?:--nnodes[= ]|PET_NNODES=)\s*(\S+)", commands)
    value = found[1].strip("\"'") if found else "$SLURM_NNODES"
    if re.fullmatch(r"\\?\$\{?SLURM_(NNODES|JOB_NUM_NODES)\}?", value):
        return False
    minimum, nodes = re.fullmatch(r"(\d{1,6})(:.+)?", value), _allocated_nodes(script)
    if not (minimum and nodes) or value == "1":  # with 1, each node may run a job of its own
        return None
    return int(minimum[1]) < nodes


def _check_gpu_binding(script: ShellScript, source: str) -> Iterator[LintFinding]:
    if re.search(r"--(gpu|tres)-bind[= ]\S*none", source):
        return
    options = [*script.sbatch_directives, *launch_statements(script, ELASTICD_COMMAND)]
    if _tasks_per_node(script, options)[1] <= 1 and "--ntasks-per-gpu" not in source:
        return
    for line, found in find_matches(_GPU_BINDING, options):
        text = f"{found[0]} hides the other tasks' GPUs from the agent, which starts all workers"
        yield warning(line, "binds-gpus", text, "use --gpus-per-node, or srun --gpu-bind=none")


def _check_warning_signal(script: ShellScript, source: str) -> Iterator[LintFinding]:
    pattern = r"(?i)--signal[= ]+(?:R:)?(?:SIG)?(\w+)(?:@(\d{1,6}))?(?![\w:])"
    for line, found in find_matches(pattern, script.sbatch_directives):
        name = found[1].upper()
        if found[2] and int(found[2]) < _MIN_WARNING_S:
            text = f"a warning {found[2]} s before the time limit leaves little time to save"
            fix = "allow for one step and one save, as in --signal=USR1@120"
            yield warning(line, "late-warning", text, fix)
        if name in ("USR1", "10"):
            continue
        if _has_requeue_flag(script):
            text = f"elasticd --requeue acts only after USR1, and this sends {name}"
            yield warning(line, "wrong-signal", text, "use --signal=USR1@120")
        elif name not in ("TERM", "15", "INT", "2") and not re.search("(?i)signals.to.h", source):
            text = f"the signal {name} may end the job without a save"
            yield warning(line, "wrong-signal", text, "use --signal=USR1@120")


def _check_requeue(script: ShellScript, source: str) -> Iterator[LintFinding]:
    if not _has_requeue_flag(script):
        return
    for line, _ in find_matches(r"--no-requeue\b", script.sbatch_directives):
        text = "Slurm refuses to requeue this job, so elasticd --requeue fails"
        yield warning(line, "requeue-refused", text, "use #SBATCH --requeue")
    if not re.search(r"--open-mode[= ]+append", source):
        for line, _ in find_matches(r"--requeue\b", script.sbatch_directives):
            text = "on many clusters, a requeued job overwrites its earlier output"
            yield note(line, "requeue-truncates", text, "add #SBATCH --open-mode=append")


def _has_requeue_flag(script: ShellScript) -> bool:
    return any(find_matches(rf"{ELASTICD_COMMAND}.*\s--requeue\b", script.statements))


def _tasks_per_node(script: ShellScript, options: Sequence[ShellStatement]) -> tuple[int, int]:
    """Returns the line of the option that decides, and the number, which is 0 if it is unknown."""
    per_node = list(find_matches(r"\s--ntasks-per-node[= ]+(\d{1,6})", options))
    # In a command, -n may be an option of another program.
    totals = list(find_matches(r"\s(?:-n|--ntasks)[= ]*(\d{1,6})", script.sbatch_directives))
    if per_node:
        return per_node[-1][0], int(per_node[-1][1][1])
    if totals and (nodes := _allocated_nodes(script)):
        return totals[-1][0], int(totals[-1][1][1]) // nodes
    return 0, 0


def _allocated_nodes(script: ShellScript) -> int | None:
    """Returns the larger number of a range such as --nodes=2-4."""
    pattern = r"\s(?:-N|--nodes)[= ]*(?:\d+-)?(\d{1,6})"
    counts = [int(found[1]) for _, found in find_matches(pattern, script.sbatch_directives)]
    return counts[-1] if counts else None
