"""The traps. A warning costs work or hides a failure; a note is worth knowing."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, field

from elasticd.checks import env_vars
from elasticd.checks.shell_parser import ShellScript, ShellStatement

LintLevel = Literal["warning", "note"]

_MAX_FINDINGS = 500
_ELASTICD = r"\belasticd run\b"
_TORCHRUN = r"\btorchrun\b|-m\s+torch\.distributed\.(run|launch)\b"
_PYTHON = r"\bpython[\d.]*[\"']?\s[^|;&]{0,300}\.py\b"
_LAUNCH_COMMAND = (
    rf"{_ELASTICD}|{_TORCHRUN}|(^|[\s;&])(srun|deepspeed)\s|\baccelerate launch|{_PYTHON}"
)
_NOT_A_COMMAND = r"\s*((export|local|readonly)\s+)?\w+\+?=(\S*\s*$|[\"'(]|\$\()|\s*(echo|printf)\b"
_BLOCK_END = r"\s*(fi|done|esac|\}|\))\s*$"
_SYNTAX_ERROR_TEXT = {
    "crlf": ("the lines end in CR LF, which sbatch refuses", "run dos2unix on it"),
    "encoding": ("it begins with a byte order mark", "save it as plain UTF-8"),
    "text_after_backslash": (
        "something follows the backslash, so the command ends here",
        "make the backslash the line's last character",
    ),
    "comment_in_command": ("this comment ends the command", "move it above the command"),
    "missing_backslash": (
        "this flag is cut off from its command",
        "end the line before it with a backslash, and leave no blank line",
    ),
    "unclosed": ("a quote, bracket or here-document is never closed", "close it"),
}


class LintFinding(Struct, frozen=True, order=True):
    line: int
    rule: str
    level: LintLevel
    text: str
    fix: str = field(name="mend")


@dataclass(frozen=True)
class _PatternRule:
    """A trap that one match shows. The text may quote that as {}."""

    rule: str
    level: LintLevel
    pattern: str
    text: str
    fix: str
    only_if: str = ""  # somewhere in the script, which then has the trap once
    unless: str = "(?!)"


_PATTERN_RULES = (
    _PatternRule(
        "torchrun",
        "note",
        _TORCHRUN,
        "torchrun restarts cold, and sees no hang",
        "put `elasticd run` in its place: the flags stay",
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
        "under Slurm, elasticd renews it; elsewhere pass '${master_addr}' and '${master_port}'",
        unless=_ELASTICD,
    ),
    _PatternRule(
        "kill-by-name",
        "warning",
        r"\bpkill\s+(-\w+\s+){0,4}-\w*f\b|\bkillall\b",
        "{} also hits your other jobs on the node, and the agent, whose arguments name the script",
        "drop it: elasticd leaves no process behind",
    ),
    _PatternRule(
        "recovery-off",
        "warning",
        r"--max[-_]restarts[= ]\s*0\b",
        "{} turns recovery off",
        "drop it: a job then restarts for as long as it makes progress",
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
        "drop debugpy; `elasticctl stacks` shows where the ranks are",
    ),
    _PatternRule(
        "fixed-checkpoint",
        "warning",
        r"\blast\.ckpt\b",
        "{} may be missing at the first start, and half-written after a fault",
        "drop it, and give elasticd --profile lightning, which passes the newest whole one",
        unless=r"--resume[-_]add|--profile",
    ),
    _PatternRule(
        "resets-on-restart",
        "warning",
        r"--(finetune|reset[-_]progress|no[-_]load[-_](optim|rng))(?![\w-])",
        "{} is right at first, and silently resets the run at any restart",
        "give elasticd --profile megatron, which drops it once the run has saved",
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
        "the ranks must divide {}, and not every number of nodes does",
        "if --nnodes is a range, list those that do with --node-sizes",
        unless=r"--node[-_]sizes",
    ),
    _PatternRule(
        "zero-shards",
        "note",
        r"deepspeed_stage_[123]\w*|--zero[-_]stage[= ]+[123]|--deepspeed\b",
        "the checkpoints of {} fit one world size only",
        "keep --nnodes fixed, or give elasticd a --profile: it then waits for a replacement",
        unless="--profile",
    ),
    _PatternRule(
        "lightning-slurm",
        "note",
        r"\blightning\b|--trainer\.\w+|\blast\.ckpt\b",
        "Lightning's Slurm plug-in can take its ranks from SLURM_* in place of the launcher's",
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
        "if that is meant, write it as =''; elasticd passes it on unchanged",
    ),
    _PatternRule(
        "scaled-rate",
        "warning",
        r"(?i)\b(\w{0,20}_)?(lr|learning[-_]rate)[= ].{0,120}?"
        r"\b(world_size|n(um_)?nodes|n(um_)?gpus)|--(auto[-_])?scale[-_]lr\b",
        "the learning rate follows the world size, and would jump if the job were resized",
        "fix the rate and the global batch, or keep --nnodes at one number",
        unless=r"(?s)elasticd run(?!.*--nnodes[= ]\S*:)",
    ),
)


def lint_script(script: ShellScript) -> list[LintFinding]:
    whole = "\n".join(statement.text for statement in script.statements)
    whole += "".join(f"\n#SBATCH{directive.text}" for directive in script.sbatch_directives)
    traps = {
        LintFinding(line, kind.replace("_", "-"), "warning", *_SYNTAX_ERROR_TEXT[kind])
        for line, kind in script.syntax_errors
    }
    for one in _PATTERN_RULES:
        if re.search(one.only_if, whole) and not re.search(one.unless, whole):
            matches = list(_find_matches(one.pattern, script.statements))
            for line, found in matches[: 1 if one.only_if else None]:
                words = found.groupdict().get("at") or found[0]
                traps.add(
                    LintFinding(line, one.rule, one.level, one.text.format(words[:80]), one.fix)
                )
    for rule in (
        _check_env_vars,
        _check_removals,
        _check_script_end,
        _check_early_expansion,
        _check_sbatch_directives,
    ):
        traps.update(rule(script, whole))
    return sorted(traps)[:_MAX_FINDINGS]


def _find_matches(
    pattern: str, statements: Sequence[ShellStatement]
) -> Iterator[tuple[int, re.Match[str]]]:
    for statement in statements:
        if not re.match(r"\s*(echo|printf)\b[^|;&]*$", statement.text):
            for found in re.finditer(pattern, statement.text):
                at = found.start("at") if found.groupdict().get("at") else found.start()
                yield statement.line_at(at), found


def _launch_statements(script: ShellScript) -> list[ShellStatement]:
    """A command may be in a variable, and is launched where that is used."""
    launches, holders = [], set[str]()
    for statement in script.statements:
        used = holders.intersection(re.findall(r"\$\{?(\w+)", statement.text))
        if not (used or re.search(_LAUNCH_COMMAND, statement.text)):
            continue
        if not re.match(_NOT_A_COMMAND, statement.text):
            launches.append(statement)
        elif name := re.match(r"\s*(?:\w+\s+)?(\w+)\+?=", statement.text):
            holders.add(name[1])
    return launches


def _check_env_vars(script: ShellScript, whole: str) -> Iterator[LintFinding]:
    for line, found in _find_matches(r"\b([A-Z_]{1,40})=[\"']?([^\s\"';]*)", script.statements):
        if risk := env_vars.find_risk(found[1], found[2]):
            yield LintFinding(line, "risky-variable", "warning", *risk)


def _check_removals(script: ShellScript, whole: str) -> Iterator[LintFinding]:
    launches = _launch_statements(script)
    before = [
        s for s in script.statements if not launches or s.first_line <= launches[-1].first_line
    ]
    for line, found in _find_matches(r"\brm\s+(-\w+\s+){0,3}-\w*[rR]\w*\s+([^;&|]{1,300})", before):
        what = found[2].strip()
        if re.search(r"(?i)cache|te?mp|extensions", what) and not re.search(
            "(?i)ckpt|checkp", what
        ):
            text = f"a requeued or replaced node removes {what}, which others may be using"
            yield LintFinding(
                line, "removes-cache", "warning", text, "remove it by hand, before you submit"
            )
        else:
            text = (
                f"each start removes {what}: if checkpoints are there, a requeue starts from zero"
            )
            yield LintFinding(
                line, "removes-checkpoints", "warning", text, "give each run its own folder"
            )


def _check_script_end(script: ShellScript, whole: str) -> Iterator[LintFinding]:
    launches = _launch_statements(script)
    if not launches:
        return
    last = launches[-1]
    if not re.search(r"\bpipefail\b|PIPESTATUS", whole):
        for line, _ in _find_matches(r"\|&?\s*tee\b", launches):
            text = "the pipe has tee's exit status, so a failed job looks like a success"
            yield LintFinding(line, "pipe-hides-status", "warning", text, "add `set -o pipefail`")
    after = [s for s in script.statements if s.first_line > last.line_at(len(last.text))]
    after = [s for s in after if not re.match(_BLOCK_END, s.text)]
    for line, found in _find_matches(r"\bsleep\s+(\d{2,}s?|\d+[mh])\b", after):
        text = f"`{found[0]}` holds the nodes after the job has ended"
        yield LintFinding(line, "sleeps", "warning", text, "drop it: all nodes agree on the end")
    keeps_status = re.search(r"\bset\s+(-[a-z]*e|-o errexit)|\$\?|\|\|\s*exit|\bexec\s", whole)
    keeps_status = keeps_status or re.search(r"\s-[a-z]*e", script.shebang)
    if after and not keeps_status and not re.match(r"\s*wait\b", after[-1].text):
        text = "the script has this command's exit status, so a failed job looks like a success"
        yield LintFinding(after[-1].first_line, "hides-status", "warning", text, "add `set -e`")


def _check_early_expansion(script: ShellScript, whole: str) -> Iterator[LintFinding]:
    if not (script.sbatch_directives and re.search(r"\bsrun\b", whole)):
        return
    pattern = r"--(node[-_]rank|role)[= ]\s*\"?\$\{?(SLURM_PROCID|SLURM_NODEID|SLURMD_NODENAME)"
    for line, found in _find_matches(
        pattern, [s for s in script.statements if not s.is_in_quoted_heredoc]
    ):
        if found.string.count("'", 0, found.start()) % 2 == 0:
            text = f"the batch shell expands ${found[2]}, so every node gets the first one's"
            mend = "write \\$ within `bash -c`, or drop the flag: elasticd asks srun"
            yield LintFinding(line, "early-expansion", "warning", text, mend)


def _check_sbatch_directives(script: ShellScript, whole: str) -> Iterator[LintFinding]:
    directives = script.sbatch_directives
    for line, _ in _find_matches(r"\s(-x|--exclude)[= ]?", directives):
        text = "a list of bad nodes that is kept by hand goes stale"
        mend = "submit with `sbatch $(elasticctl exclude)`"
        yield LintFinding(line, "fixed-exclude", "note", text, mend)
    for line, _ in _find_matches(r"--signal[= ]R?B", directives):
        text = "B: signals the batch shell alone, which ends without a save"
        yield LintFinding(line, "signals-the-shell", "warning", text, "drop the B:")
    if "--signal" not in whole:
        for line, _ in _find_matches(r"\s(-t|--time)[= ]", directives):
            text = "at the time limit, the job has only Slurm's KillWait to save"
            mend = "add #SBATCH --signal=USR1@120, and give elasticd --requeue"
            yield LintFinding(line, "no-warning", "note", text, mend)
    # sbatch's own --gpus counts those of the whole job.
    of_a_node = re.sub(r"(#SBATCH.*)--gpus[= ]\S*", r"\1", whole)
    flags = "devices|gpus|gpus-per-node|nproc[-_]per[-_]node"
    used = re.search(rf"(?:{flags})[= ]+(\d{{1,4}})\b|gpu:(?:\w+:)?(\d{{1,4}})\b", of_a_node)
    nodes = re.search(r"#SBATCH\s+(?:-N|--nodes)[= ]*(\d{1,6})", whole)
    for line, found in _find_matches(r"\s(?:-n|--ntasks(-per-node)?)[= ]+(\d{1,6})", directives):
        tasks = int(found[2]) // (max(1, int(nodes[1])) if nodes and not found[1] else 1)
        if used and tasks > 1 and tasks != (gpus := int(used[1] or used[2])):
            text = f"it asks for {tasks} tasks on a node, but uses {gpus} GPUs"
            yield LintFinding(
                line, "tasks-and-gpus", "warning", text, f"use --ntasks-per-node={gpus}"
            )
