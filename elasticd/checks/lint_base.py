"""What all lint rules share: the finding, and ways to search a script's statements."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct, field

from elasticd.checks.shell_parser import ShellScript, ShellStatement

LintLevel = Literal["warning", "note"]

ELASTICD_COMMAND = r"\belasticd run\b"
TORCHRUN_COMMAND = r"\btorchrun\b|-m\s+torch\.distributed\.(run|launch)\b"
ACCELERATE_COMMAND = r"\baccelerate(\s+|-)launch\b|-m\s+accelerate\.commands\.launch\b"
TRL_COMMAND = r"\btrl\s+(sft|dpo|grpo|kto|reward|rloo|distillation)\b"
PYTHON_COMMAND = r"\bpython[\d.]*[\"']?\s[^|;&]{0,300}\.py\b"
_LAUNCH_COMMAND = (
    rf"{ELASTICD_COMMAND}|{TORCHRUN_COMMAND}|{ACCELERATE_COMMAND}|{TRL_COMMAND}|{PYTHON_COMMAND}"
    r"|(^|[\s;&])(srun|deepspeed)\s"
)
_NOT_A_COMMAND = r"\s*((export|local|readonly)\s+)?\w+\+?=(\S*\s*$|[\"'(]|\$\()|\s*(echo|printf)\b"


class LintFinding(Struct, frozen=True, order=True):
    line: int
    rule: str
    level: LintLevel
    text: str
    fix: str = field(name="mend")


def warning(line: int, rule: str, text: str, fix: str) -> LintFinding:
    return LintFinding(line, rule, "warning", text, fix)


def note(line: int, rule: str, text: str, fix: str) -> LintFinding:
    return LintFinding(line, rule, "note", text, fix)


def find_matches(
    pattern: str, statements: Sequence[ShellStatement]
) -> Iterator[tuple[int, re.Match[str]]]:
    """Yields each match with its line number. Skips statements that only print text."""
    for statement in statements:
        if not re.match(r"\s*(echo|printf)\b[^|;&]*$", statement.text):
            for found in re.finditer(pattern, statement.text):
                offset = found.start("at") if found.groupdict().get("at") else found.start()
                yield statement.line_at(offset), found


def launch_statements(script: ShellScript, command: str = _LAUNCH_COMMAND) -> list[ShellStatement]:
    """Returns the statements that run the command, directly or through a variable."""
    launches = []
    command_variables: set[str] = set()
    for statement in script.statements:
        uses_variable = command_variables.intersection(re.findall(r"\$\{?(\w+)", statement.text))
        if not (uses_variable or re.search(command, statement.text)):
            continue
        if not re.match(_NOT_A_COMMAND, statement.text):
            launches.append(statement)
        elif assignment := re.match(r"\s*(?:\w+\s+)?(\w+)\+?=", statement.text):
            command_variables.add(assignment[1])
    return launches
