"""The lint rule for a launcher that would run inside elasticd."""

from collections.abc import Iterator

from elasticd.checks.lint_base import (
    ACCELERATE_COMMAND,
    ELASTICD_COMMAND,
    TORCHRUN_COMMAND,
    TRL_COMMAND,
    LintFinding,
    find_matches,
    warning,
)
from elasticd.checks.shell_parser import ShellScript

_LAUNCHER = rf"{ACCELERATE_COMMAND}|{TORCHRUN_COMMAND}|{TRL_COMMAND}|deepspeed(?=\s)"
# What stands between `elasticd run` and the program that it is given.
_UP_TO_PROGRAM = (
    rf"{ELASTICD_COMMAND}(?:\s+-[\w-]+(?:[=\s]\s*[^\s-]\S*|(?=\s+-))){{0,40}}"
    r"(?:\s+(?:-m|--no[-_]python))?"
    r"(?:\s+(?:env|\w+=\S*|python[\d.]*|-u|(?:ba)?sh\s+-\w*c)){0,10}\s+[\"']?(?:\S{0,200}/)?"
)


def check_nested_launchers(script: ShellScript, source: str) -> Iterator[LintFinding]:
    variables = _launcher_variables(script)
    program = _LAUNCHER + (rf"|\$\{{?(?:{'|'.join(variables)})\b" if variables else "")
    pattern = rf"{_UP_TO_PROGRAM}(?P<at>{program})(?![\w.-])"
    for line, _ in find_matches(pattern, script.statements):
        text = "elasticd starts the ranks itself, and refuses to run another launcher"
        fix = "remove that launcher; `elasticd run --dry-run` with this command shows the new one"
        yield warning(line, "nested-launcher", text, fix)


def _launcher_variables(script: ShellScript) -> list[str]:
    """Returns the variables whose value begins with a launcher, or with another such variable."""
    names: list[str] = []
    pattern = rf"^\s*(?:export\s+)?(\w+)=[\"'(]\s*(?:(?:{_LAUNCHER})|\$\{{?(?P<variable>\w+))"
    for _, found in find_matches(pattern, script.statements):
        if found["variable"] in (None, *names):
            names.append(found[1])
    return names
