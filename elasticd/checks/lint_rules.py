"""`elasticctl lint`: finds the lines of a launch script that hinder recovery.

A warning marks something that can lose work or hide a failure. A note is only advice.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, field

from elasticd.checks import env_vars
from elasticd.checks.shell_parser import ShellScript, ShellStatement, SyntaxProblem

LintLevel = Literal["warning", "note"]

_MAX_FINDINGS = 500
_MAX_QUOTED_CHARS = 80
_ELASTICD = r"\belasticd run\b"
_TORCHRUN = r"\btorchrun\b|-m\s+torch\.distributed\.(run|launch)\b"
_PYTHON = r"\bpython[\d.]*[\"']?\s[^|;&]{0,300}\.py\b"
_LAUNCH_COMMAND = (
    rf"{_ELASTICD}|{_TORCHRUN}|(^|[\s;&])(srun|deepspeed)\s|\baccelerate launch|{_PYTHON}"
)
_NOT_A_COMMAND = r"\s*((export|local|readonly)\s+)?\w+\+?=(\S*\s*$|[\"'(]|\$\()|\s*(echo|printf)\b"
_BLOCK_END = r"\s*(fi|done|esac|\}|\))\s*$"
_SYNTAX_ERROR_TEXT = {
    SyntaxProblem.CRLF: (
        "the lines end in CR LF, which sbatch refuses",
        "run dos2unix on the file",
    ),
    SyntaxProblem.BYTE_ORDER_MARK: (
        "the file begins with a byte order mark",
        "save it as UTF-8 without one",
    ),
    SyntaxProblem.TEXT_AFTER_BACKSLASH: (
        "something follows the backslash, so the command ends here",
        "make the backslash the line's last character",
    ),
    SyntaxProblem.COMMENT_IN_COMMAND: (
        "this comment ends the command",
        "move it above the command",
    ),
    SyntaxProblem.MISSING_BACKSLASH: (
        "this flag is cut off from its command",
        "end the line before it with a backslash, and leave no blank line",
    ),
    SyntaxProblem.UNCLOSED: ("a quote, bracket or here-document is never closed", "close it"),
}


class LintFinding(Struct, frozen=True, order=True):
    line: int
    rule: str
    level: LintLevel
    text: str
    fix: str = field(name="mend")


@dataclass(frozen=True)
class _PatternRule:
    """A rule that reports each match of one pattern.

    In `text`, {} stands for the match, or for its group `at` if it has one.
    """

    rule: str
    level: LintLevel
    pattern: str
    text: str
    fix: str
    only_if: str = ""  # a pattern that the script must contain; limits the rule to one finding
    unless: str = "(?!)"  # a pattern that turns the rule off for the script


_PATTERN_RULES = (
    _PatternRule(
        "torchrun",
        "note",
        _TORCHRUN,
        "torchrun imports everything again at each restart, and does not detect hangs",
        "replace it with `elasticd run`, which takes the same flags",
    ),
    _PatternRule(
        "bare-python",
        "note",
        rf"\bsrun\b[^|;&]{{0,300}}?{_PYTHON}",
        "nothing restarts this script when a rank fails",
        "put `elasticd run --python PATH` in place of python",
        unless=f"{_ELASTICD}|{_TORCHRUN}",
    ),
    _PatternRule(
        "fixed-master",
        "note",
        r"(?<=\.py)\s[^|;&]{0,2000}?(?P<at>--master[-_](addr|port))\b",
        "{} names a node that may be lost",
        "elasticd updates it under Slurm; elsewhere pass '${master_addr}' and '${master_port}'",
        unless=_ELASTICD,
    ),
    _PatternRule(
        "kill-by-name",
        "warning",
        r"\bpkill\s+(-\w+\s+){0,4}-\w*f\b|\bkillall\b",
        "{} also kills your other jobs on the node, and the agent, whose arguments name the script",
        "remove it: elasticd leaves no process behind",
    ),
    _PatternRule(
        "recovery-off",
        "warning",
        r"--max[-_]restarts[= ]\s*0\b",
        "{} turns recovery off",
        "remove it: a job then restarts for as long as it makes progress",
    ),
    _PatternRule(
        "kill-on-bad-exit",
        "warning",
        r"--kill-on-bad-exit(=1)?(?![=\w])|\bsrun\b.{0,200}?\s(?P<at>-K1?)\s",
        "with {}, one lost or drained node ends the job",
        "use --kill-on-bad-exit=0, and #SBATCH --no-kill",
    ),
    _PatternRule(
        "debugger-wait",
        "warning",
        r"--wait-for-client\b",
        "every rank waits for a debugger on one port, again at each restart",
        "remove debugpy; `elasticctl stacks` shows where the ranks are",
    ),
    _PatternRule(
        "fixed-checkpoint",
        "warning",
        r"\blast\.ckpt\b",
        "{} may be missing at the first start, and half-written after a fault",
        "remove it, and give elasticd --profile lightning to resume from the newest complete one",
        unless=r"--resume[-_]add|--profile",
    ),
    _PatternRule(
        "resets-on-restart",
        "warning",
        r"--(finetune|reset[-_]progress|no[-_]load[-_](optim|rng))(?![\w-])",
        "{} is correct for the first start, but silently resets the run at each restart",
        "give elasticd --profile megatron, which removes it once the run has saved",
        unless=r"--profile[= ]+megatron|--resume[-_]drop",
    ),
    _PatternRule(
        "exit-zero",
        "warning",
        r"--train[-_]iters\b",
        "Megatron exits with 0 when it cannot read its checkpoint",
        "give elasticd --profile megatron, or --last-step N",
        unless=r"--profile[= ]+megatron|--last[-_]step",
    ),
    _PatternRule(
        "rank-count",
        "note",
        r"--global-batch-size[= ]+\S+",
        "the number of ranks must divide {}, which not every number of nodes allows",
        "if --nnodes is a range, list the valid numbers of nodes with --node-sizes",
        unless=r"--node[-_]sizes",
    ),
    _PatternRule(
        "zero-shards",
        "note",
        r"deepspeed_stage_[123]\w*|--zero[-_]stage[= ]+[123]|--deepspeed\b",
        "the checkpoints of {} fit one world size only",
        "keep --nnodes fixed, or give elasticd a --profile, so that it waits for a new node",
        unless="--profile",
    ),
    _PatternRule(
        "lightning-slurm",
        "note",
        r"\blightning\b|--trainer\.\w+|\blast\.ckpt\b",
        "Lightning's Slurm plugin can take its ranks from SLURM_* and not from the launcher",
        "use `elasticd run`, which makes the two agree",
        only_if="#SBATCH",
        unless=_ELASTICD,
    ),
    _PatternRule(
        "braces",
        "note",
        r"(?:^|\s)(?P<at>[^\s'\"]{0,200}?\{\w+:[.\d]+[dfe]\}[^\s'\"]{0,200})",
        "{} has braces that a shell can expand, after a $ or around a comma",
        "put it in single quotes; elasticd passes it on unchanged",
    ),
    _PatternRule(
        "empty-value",
        "note",
        r"--\w[\w-]{0,80}=(?=\s)",
        "{} has an empty value",
        "if that is intended, write it as =''; elasticd passes it on unchanged",
    ),
    _PatternRule(
        "scaled-rate",
        "warning",
        r"(?i)\b(\w{0,20}_)?(lr|learning[-_]rate)[= ].{0,120}?"
        r"\b(world_size|n(um_)?nodes|n(um_)?gpus)|--(auto[-_])?scale[-_]lr\b",
        "the learning rate follows the world size, and would jump if the job were resized",
        "use a constant rate and global batch size, or keep --nnodes at one number",
        unless=r"(?s)elasticd run(?!.*--nnodes[= ]\S*:)",
    ),
)


def lint_script(script: ShellScript) -> list[LintFinding]:
    """Returns the findings in the order of their lines."""
    lines = [statement.text for statement in script.statements]
    lines += [f"#SBATCH{directive.text}" for directive in script.sbatch_directives]
    source = "\n".join(lines)
    findings = {
        _warning(line, problem.value, *_SYNTAX_ERROR_TEXT[problem])
        for line, problem in script.syntax_errors
    }
    for check in (
        _check_patterns,
        _check_env_vars,
        _check_removals,
        _check_script_end,
        _check_early_expansion,
        _check_sbatch_directives,
        _check_task_count,
    ):
        findings.update(check(script, source))
    return sorted(findings)[:_MAX_FINDINGS]


def _warning(line: int, rule: str, text: str, fix: str) -> LintFinding:
    return LintFinding(line, rule, "warning", text, fix)


def _find_matches(
    pattern: str, statements: Sequence[ShellStatement]
) -> Iterator[tuple[int, re.Match[str]]]:
    """Yields each match with its line number. Skips statements that only print text."""
    for statement in statements:
        if not re.match(r"\s*(echo|printf)\b[^|;&]*$", statement.text):
            for found in re.finditer(pattern, statement.text):
                offset = found.start("at") if found.groupdict().get("at") else found.start()
                yield statement.line_at(offset), found


def _launch_statements(script: ShellScript) -> list[ShellStatement]:
    """Returns the statements that start training, directly or through a variable."""
    launches = []
    command_variables: set[str] = set()
    for statement in script.statements:
        uses_variable = command_variables.intersection(re.findall(r"\$\{?(\w+)", statement.text))
        if not (uses_variable or re.search(_LAUNCH_COMMAND, statement.text)):
            continue
        if not re.match(_NOT_A_COMMAND, statement.text):
            launches.append(statement)
        elif assignment := re.match(r"\s*(?:\w+\s+)?(\w+)\+?=", statement.text):
            command_variables.add(assignment[1])
    return launches


def _check_patterns(script: ShellScript, source: str) -> Iterator[LintFinding]:
    for rule in _PATTERN_RULES:
        if not re.search(rule.only_if, source) or re.search(rule.unless, source):
            continue
        for line, found in _find_matches(rule.pattern, script.statements):
            quoted = (found.groupdict().get("at") or found[0])[:_MAX_QUOTED_CHARS]
            yield LintFinding(line, rule.rule, rule.level, rule.text.format(quoted), rule.fix)
            if rule.only_if:
                break


def _check_env_vars(script: ShellScript, source: str) -> Iterator[LintFinding]:
    for line, found in _find_matches(r"\b([A-Z_]{1,40})=[\"']?([^\s\"';]*)", script.statements):
        if risk := env_vars.find_risk(found[1], found[2]):
            yield _warning(line, "risky-variable", risk.text, risk.fix)


def _check_removals(script: ShellScript, source: str) -> Iterator[LintFinding]:
    """Finds `rm -r` ahead of the launch, where a requeued job runs it again."""
    before = script.statements
    if launches := _launch_statements(script):
        before = [s for s in before if s.first_line <= launches[-1].first_line]
    for line, found in _find_matches(r"\brm\s+(-\w+\s+){0,3}-\w*[rR]\w*\s+([^;&|]{1,300})", before):
        paths = found[2].strip()
        is_cache = re.search("(?i)cache|te?mp|extensions", paths)
        if is_cache and not re.search("(?i)ckpt|checkp", paths):
            text = f"a requeued or replaced node removes {paths}, which other nodes may be using"
            yield _warning(line, "removes-cache", text, "remove it by hand, before you submit")
        else:
            text = f"each start removes {paths}: a requeued job loses any checkpoints there"
            yield _warning(line, "removes-checkpoints", text, "give each run its own directory")


def _check_script_end(script: ShellScript, source: str) -> Iterator[LintFinding]:
    """Finds what hides the job's exit status, or holds its nodes after it has ended."""
    launches = _launch_statements(script)
    if not launches:
        return
    if not re.search(r"\bpipefail\b|PIPESTATUS", source):
        for line, _ in _find_matches(r"\|&?\s*tee\b", launches):
            text = "the pipeline has tee's exit status, so a failed job looks like a success"
            yield _warning(line, "pipe-hides-status", text, "add `set -o pipefail`")
    last_launch_line = launches[-1].line_at(len(launches[-1].text))
    after = [s for s in script.statements if s.first_line > last_launch_line]
    after = [s for s in after if not re.match(_BLOCK_END, s.text)]
    for line, found in _find_matches(r"\bsleep\s+(\d{2,}s?|\d+[mh])\b", after):
        text = f"`{found[0]}` holds the nodes after the job has ended"
        yield _warning(line, "sleeps", text, "remove it: all nodes agree on the job's end")
    keeps_status = re.search(r"\bset\s+(-[a-z]*e|-o errexit)|\$\?|\|\|\s*exit|\bexec\s", source)
    keeps_status = keeps_status or re.search(r"\s-[a-z]*e", script.shebang)
    if after and not keeps_status and not re.match(r"\s*wait\b", after[-1].text):
        text = "the script has this command's exit status, so a failed job looks like a success"
        yield _warning(after[-1].first_line, "hides-status", text, "add `set -e`")


def _check_early_expansion(script: ShellScript, source: str) -> Iterator[LintFinding]:
    """Finds per-node variables that the batch shell expands before srun starts the tasks."""
    if not (script.sbatch_directives and re.search(r"\bsrun\b", source)):
        return
    pattern = r"--(node[-_]rank|role)[= ]\s*\"?\$\{?(SLURM_PROCID|SLURM_NODEID|SLURMD_NODENAME)"
    statements = [s for s in script.statements if not s.is_in_quoted_heredoc]
    for line, found in _find_matches(pattern, statements):
        is_in_single_quotes = found.string.count("'", 0, found.start()) % 2 == 1
        if not is_in_single_quotes:
            text = f"the batch shell expands ${found[2]}, so every node gets the first node's value"
            fix = "write \\$ within `bash -c`, or remove the flag: elasticd reads srun's variables"
            yield _warning(line, "early-expansion", text, fix)


def _check_sbatch_directives(script: ShellScript, source: str) -> Iterator[LintFinding]:
    directives = script.sbatch_directives
    for line, _ in _find_matches(r"\s(-x|--exclude)[= ]?", directives):
        text = "a list of bad nodes that is kept by hand goes stale"
        fix = "submit with `sbatch $(elasticctl exclude)`"
        yield LintFinding(line, "fixed-exclude", "note", text, fix)
    for line, _ in _find_matches(r"--signal[= ]R?B", directives):
        text = "B: signals only the batch shell, so the job ends without saving"
        yield _warning(line, "signals-the-shell", text, "remove the B:")
    if "--signal" not in source:
        for line, _ in _find_matches(r"\s(-t|--time)[= ]", directives):
            text = "at the time limit, the job has only Slurm's KillWait in which to save"
            fix = "add #SBATCH --signal=USR1@120, and give elasticd --requeue"
            yield LintFinding(line, "no-warning", "note", text, fix)


def _check_task_count(script: ShellScript, source: str) -> Iterator[LintFinding]:
    """Finds a number of tasks per node that is neither 1 nor the number of GPUs."""
    # sbatch's own --gpus counts the GPUs of the whole job, so leave it out.
    per_node_source = re.sub(r"(#SBATCH.*)--gpus[= ]\S*", r"\1", source)
    flags = "devices|gpus|gpus-per-node|nproc[-_]per[-_]node"
    used = re.search(rf"(?:{flags})[= ]+(\d{{1,4}})\b|gpu:(?:\w+:)?(\d{{1,4}})\b", per_node_source)
    if not used:
        return
    gpus = int(used[1] or used[2])
    nodes = re.search(r"#SBATCH\s+(?:-N|--nodes)[= ]*(\d{1,6})", source)
    pattern = r"\s(?:-n|--ntasks(?P<per_node>-per-node)?)[= ]+(?P<tasks>\d{1,6})"
    for line, found in _find_matches(pattern, script.sbatch_directives):
        tasks = int(found["tasks"])
        if nodes and not found["per_node"]:
            tasks //= max(1, int(nodes[1]))
        if tasks > 1 and tasks != gpus:
            text = f"the script asks for {tasks} tasks on a node, but uses {gpus} GPUs"
            yield _warning(line, "tasks-and-gpus", text, f"use --ntasks-per-node={gpus}")
