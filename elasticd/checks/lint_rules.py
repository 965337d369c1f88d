"""`elasticctl lint`: finds the lines of a launch script that hinder recovery.

A warning marks something that can lose work or hide a failure. A note is only advice. The rules of
one pattern each are in `lint_patterns.py`, and those for Slurm's options in `lint_slurm.py`.
"""

import re
from collections.abc import Iterator

from elasticd.checks import env_vars
from elasticd.checks.lint_base import LintFinding, find_matches, launch_statements, warning
from elasticd.checks.lint_launchers import check_nested_launchers
from elasticd.checks.lint_patterns import check_patterns
from elasticd.checks.lint_slurm import check_slurm
from elasticd.checks.shell_parser import ShellScript, SyntaxProblem

_MAX_FINDINGS = 500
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


def lint_script(script: ShellScript) -> list[LintFinding]:
    """Returns the findings in the order of their lines."""
    lines = [statement.text for statement in script.statements]
    lines += [f"#SBATCH{directive.text}" for directive in script.sbatch_directives]
    source = "\n".join(lines)
    findings = {
        warning(line, problem.value, *_SYNTAX_ERROR_TEXT[problem])
        for line, problem in script.syntax_errors
    }
    for check in (
        check_patterns,
        check_nested_launchers,
        _check_env_vars,
        _check_removals,
        _check_script_end,
        check_slurm,
    ):
        findings.update(check(script, source))
    return sorted(findings)[:_MAX_FINDINGS]


def _check_env_vars(script: ShellScript, source: str) -> Iterator[LintFinding]:
    for line, found in find_matches(r"\b([A-Z_]{1,40})=[\"']?([^\s\"';]*)", script.statements):
        if risk := env_vars.find_risk(found[1], found[2]):
            yield warning(line, "risky-variable", risk.text, risk.fix)


def _check_removals(script: ShellScript, source: str) -> Iterator[LintFinding]:
    """Finds `rm -r` ahead of the launch, where a requeued job runs it again."""
    before = script.statements
    if launches := launch_statements(script):
        before = [s for s in before if s.first_line <= launches[-1].first_line]
    for line, found in find_matches(r"\brm\s+(-\w+\s+){0,3}-\w*[rR]\w*\s+([^;&|]{1,300})", before):
        paths = found[2].strip()
        is_cache = re.search("(?i)cache|te?mp|extensions", paths)
        if is_cache and not re.search("(?i)ckpt|checkp", paths):
            text = f"a requeued or replaced node removes {paths}, which other nodes may be using"
            yield warning(line, "removes-cache", text, "remove it by hand, before you submit")
        else:
            text = f"each start removes {paths}: a requeued job loses any checkpoints there"
            yield warning(line, "removes-checkpoints", text, "give each run its own directory")


def _check_script_end(script: ShellScript, source: str) -> Iterator[LintFinding]:
    """Finds what hides the job's exit status, or holds its nodes after it has ended."""
    launches = launch_statements(script)
    if not launches:
        return
    if not re.search(r"\bpipefail\b|PIPESTATUS", source):
        for line, _ in find_matches(r"\|&?\s*tee\b", launches):
            text = "the pipeline has tee's exit status, so a failed job looks like a success"
            yield warning(line, "pipe-hides-status", text, "add `set -o pipefail`")
    last_launch_line = launches[-1].line_at(len(launches[-1].text))
    after = [s for s in script.statements if s.first_line > last_launch_line]
    after = [s for s in after if not re.match(_BLOCK_END, s.text)]
    for line, found in find_matches(r"\bsleep\s+(\d{2,}s?|\d+[mh])\b", after):
        text = f"`{found[0]}` holds the nodes after the job has ended"
        yield warning(line, "sleeps", text, "remove it: all nodes agree on the job's end")
    keeps_status = re.search(r"\bset\s+(-[a-z]*e|-o errexit)|\$\?|\|\|\s*exit|\bexec\s", source)
    keeps_status = keeps_status or re.search(r"\s-[a-z]*e", script.shebang)
    if after and not keeps_status and not re.match(r"\s*wait\b", after[-1].text):
        text = "the script has this command's exit status, so a failed job looks like a success"
        yield warning(after[-1].first_line, "hides-status", text, "add `set -e`")
