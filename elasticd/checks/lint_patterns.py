"""The lint rules that need only one regular expression each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from elasticd.checks.lint_base import (
    ACCELERATE_COMMAND,
    ELASTICD_COMMAND,
    PYTHON_COMMAND,
    TORCHRUN_COMMAND,
    TRL_COMMAND,
    LintFinding,
    LintLevel,
    find_matches,
)
from elasticd.checks.shell_parser import ShellScript

_MAX_QUOTED_CHARS = 80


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
        TORCHRUN_COMMAND,
        "torchrun imports everything again at each restart, and does not detect hangs",
        "replace it with `elasticd run`, which takes the same flags",
    ),
    _PatternRule(
        "accelerate-launch",
        "note",
        ACCELERATE_COMMAND,
        "accelerate launch does not detect hangs, and cannot run inside elasticd",
        "replace it with `elasticd run`, and keep its --config_file and other flags: without them "
        "the job loses its FSDP, DeepSpeed and precision settings",
    ),
    _PatternRule(
        "accelerate-default-config",
        "note",
        ACCELERATE_COMMAND,
        "without --config_file, accelerate launch reads the default file of `accelerate config`",
        "if the job relies on that file, name it to elasticd with --config_file",
        unless=r"--config([-_]file)?\b",
    ),
    _PatternRule(
        "accelerate-config-unused",
        "warning",
        r"\baccelerate(\s+|-)config\b",
        "`elasticd run` does not read the default file that this writes",
        "name the file to elasticd with --config_file",
        only_if=ELASTICD_COMMAND,
        unless=rf"{ELASTICD_COMMAND}.*--config([-_]file)?\b",
    ),
    _PatternRule(
        "hostfile",
        "note",
        r"--(mpirun|deepspeed)[-_]hostfile\b",
        "elasticd does not use {} to start ranks on other nodes",
        "remove it, and start `elasticd run` on each node, as srun does",
    ),
    _PatternRule(
        "trl-command",
        "note",
        TRL_COMMAND,
        "`{}` starts a launcher of its own, which cannot run inside elasticd",
        "run its script with `elasticd run --profile huggingface -m trl.scripts.NAME`, and give "
        "elasticd the --accelerate_config as --config_file",
    ),
    _PatternRule(
        "bare-python",
        "note",
        rf"\bsrun\b[^|;&]{{0,300}}?{PYTHON_COMMAND}",
        "nothing restarts this script when a rank fails",
        "put `elasticd run --python PATH` in place of python",
        unless=f"{ELASTICD_COMMAND}|{TORCHRUN_COMMAND}|{ACCELERATE_COMMAND}",
    ),
    _PatternRule(
        "fixed-master",
        "note",
        r"(?<=\.py)\s[^|;&]{0,2000}?(?P<at>--master[-_](addr|port))\b",
        "{} names a node that may be lost",
        "elasticd updates it under Slurm; elsewhere pass '${master_addr}' and '${master_port}'",
        unless=ELASTICD_COMMAND,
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
        "use --kill-on-bad-exit=0, and give --no-kill to both sbatch and srun",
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
        unless=ELASTICD_COMMAND,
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


def check_patterns(script: ShellScript, source: str) -> Iterator[LintFinding]:
    for rule in _PATTERN_RULES:
        if not re.search(rule.only_if, source) or re.search(rule.unless, source):
            continue
        for line, found in find_matches(rule.pattern, script.statements):
            quoted = (found.groupdict().get("at") or found[0])[:_MAX_QUOTED_CHARS]
            yield LintFinding(line, rule.rule, rule.level, rule.text.format(quoted), rule.fix)
            if rule.only_if:
                break
