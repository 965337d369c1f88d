"""Splits a shell script into statements, without running or expanding anything.

Launch scripts keep their commands in strings, arrays and here-documents. A statement therefore
keeps its text as written, apart from comments and line continuations.
"""

import bisect
import contextlib
import re
import sys
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

MAX_BYTES = 1 << 20
_BYTE_ORDER_MARK = "\ufeff"
_HEREDOC = re.compile(r"""<<-?[ \t]*\\?(['"]?)([A-Za-z_][\w.-]*)\1""")
# A here-document is parsed as shell if it goes to such a program, a batch file or a variable.
_SHELL_HEREDOC_COMMAND = re.compile(
    r"\b(bash|sh|zsh|sbatch|srun|ssh|read)\b|\.(sbatch|slurm)\b|=\W*\(cat"
)
_FLAG = re.compile(r"\s*--\w[\w-]*(\s|=|$)")
_CASE_ARM = re.compile(r"\s*[\w=*?-]+(\s*\|\s*[\w=*?-]+)*\s*\)")
_MAX_HEREDOC_DEPTH = 4


class SyntaxProblem(Enum):
    """The values are the names of lint rules."""

    CRLF = "crlf"
    BYTE_ORDER_MARK = "encoding"
    TEXT_AFTER_BACKSLASH = "text-after-backslash"
    COMMENT_IN_COMMAND = "comment-in-command"
    MISSING_BACKSLASH = "missing-backslash"
    UNCLOSED = "unclosed"


@dataclass(frozen=True)
class ShellStatement:
    text: str
    first_line: int
    line_offsets: tuple[int, ...] = ()  # the offset in `text` of each line after the first
    is_in_quoted_heredoc: bool = False  # its variables are expanded by a later shell

    def line_at(self, offset: int) -> int:
        return self.first_line + bisect.bisect_right(self.line_offsets, offset)


@dataclass
class ShellScript:
    shebang: str = ""
    statements: list[ShellStatement] = field(default_factory=list)
    sbatch_directives: list[ShellStatement] = field(default_factory=list)  # without "#SBATCH"
    syntax_errors: list[tuple[int, SyntaxProblem]] = field(default_factory=list)  # with the line


class _Heredoc(NamedTuple):
    end_marker: str
    is_quoted: bool


def parse_file(name: str) -> ShellScript:
    """Parses a file, or the standard input for `-`. Raises OSError if that is not a script."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OSError(f"cannot read {name} ({error.strerror})") from None
    if len(data) > MAX_BYTES:
        raise OSError(f"{name} is not a launch script: it is larger than 1 MiB")
    if b"\0" in data:
        raise OSError(f"{name} is binary or in UTF-16, which no shell runs: save it as UTF-8")
    return parse(data.decode(errors="replace"))


def parse(text: str) -> ShellScript:
    script = ShellScript()
    if text.startswith(_BYTE_ORDER_MARK):
        script.syntax_errors.append((1, SyntaxProblem.BYTE_ORDER_MARK))
        text = text.removeprefix(_BYTE_ORDER_MARK)
    if text.startswith("#!"):
        script.shebang = text.partition("\n")[0]
    if "\r" in text:
        line = text.count("\n", 0, text.index("\r")) + 1
        script.syntax_errors.append((line, SyntaxProblem.CRLF))
    _ShellParser(script, re.split(r"\r\n?|\n", text)).parse_lines()
    script.statements.sort(key=lambda statement: statement.first_line)
    return script


class _ShellParser:
    """Parses the lines of a script, or of a here-document within one, into `script`."""

    def __init__(
        self,
        script: ShellScript,
        lines: list[str],
        first_line: int = 1,
        depth: int = 0,
        is_in_quoted_heredoc: bool = False,
    ) -> None:
        self._script = script
        self._lines = lines
        self._first_line = first_line
        self._depth = depth
        self._is_in_quoted_heredoc = is_in_quoted_heredoc
        self._index = 0  # of the next line to read
        self._open_delimiters: list[str] = []  # quotes and parentheses
        self._pending_heredocs: list[_Heredoc] = []  # their bodies follow the current line

    def parse_lines(self) -> None:
        statements = self._script.statements
        while self._index < len(self._lines):
            number, line = self._first_line + self._index, self._lines[self._index]
            if line.startswith("#SBATCH"):
                directive = re.sub(r"\s#.*", "", line.removeprefix("#SBATCH"))
                self._script.sbatch_directives.append(ShellStatement(directive, number))
            statement = self._read_statement()
            if statements and _FLAG.match(statement.text) and not _CASE_ARM.match(statement.text):
                self._attach_stray_flag(statement)
            elif statement.text.strip():
                statements.append(statement)

    def _attach_stray_flag(self, flag: ShellStatement) -> None:
        """Appends a flag to the command from which it was cut off, so that the rules see both."""
        command = self._script.statements[-1]
        error_lines = (line for line, _ in self._script.syntax_errors)
        if not any(command.first_line <= line <= flag.first_line for line in error_lines):
            self._report(flag.first_line, SyntaxProblem.MISSING_BACKSLASH)
        self._script.statements[-1] = _join_statements(command, flag)

    def _read_statement(self) -> ShellStatement:
        first_line = self._first_line + self._index
        text = ""
        line_offsets: list[int] = []
        continues = False
        while self._index < len(self._lines):
            line, continues = self._read_line(is_continuation=continues)
            ends_in_backslash = continues and line.rstrip().endswith("\\")
            text += (line.rstrip()[:-1] if ends_in_backslash else line) + " "
            while self._pending_heredocs and not continues:
                is_shell = bool(_SHELL_HEREDOC_COMMAND.search(text))
                line_count = self._read_heredoc(self._pending_heredocs.pop(0), is_shell)
                line_offsets += [len(text)] * line_count
            if not (continues or self._open_delimiters or line.rstrip().endswith(("|", "&&"))):
                break
            line_offsets.append(len(text))
        if self._open_delimiters:
            self._report(first_line, SyntaxProblem.UNCLOSED)
        return ShellStatement(text, first_line, tuple(line_offsets), self._is_in_quoted_heredoc)

    def _read_line(self, is_continuation: bool) -> tuple[str, bool]:
        """Returns the next line without its comment, and whether it is meant to continue."""
        number, raw = self._first_line + self._index, self._lines[self._index]
        self._index += 1
        line = self._scan_line(raw)
        trailing_backslashes = len(line.rstrip()) - len(line.rstrip().rstrip("\\"))
        continues = trailing_backslashes % 2 == 1
        if continues and (raw != line or not raw.endswith("\\")):
            self._report(number, SyntaxProblem.TEXT_AFTER_BACKSLASH)
        if is_continuation and raw.lstrip().startswith("#") and not self._open_delimiters:
            self._report(number, SyntaxProblem.COMMENT_IN_COMMAND)
            continues = raw.endswith("\\") or self._is_next_line_a_flag()
        return line, continues

    def _scan_line(self, line: str) -> str:
        """Tracks quotes, parentheses and here-documents. Returns the line without its comment."""
        at, delimiters = 0, self._open_delimiters
        while at < len(line):
            char, previous = line[at], line[at - 1 : at]
            inside = delimiters[-1] if delimiters else ""
            if char == inside and char in "'\"":
                delimiters.pop()
            elif inside == "'":
                pass
            elif char == "\\":
                if not line[at + 1 : at + 2].isspace():
                    at += 1  # skip the escaped character
            elif char == "(" and (inside != '"' or previous == "$"):
                delimiters.append(char)
            elif inside == '"':
                pass
            elif char in "'\"":
                delimiters.append(char)
            elif char == ")" and inside == "(":
                delimiters.pop()
            elif char == "#" and not previous.strip():
                return line[:at]
            elif line.startswith("<<<", at):
                at += 2
            elif delimiters[-2:] == ["(", "("]:
                pass  # within (( )), << is a shift
            elif found := _HEREDOC.match(line, at):
                is_quoted = bool(found[1]) or "\\" in found[0]
                self._pending_heredocs.append(_Heredoc(found[2], is_quoted))
                at = found.end() - 1
            at += 1
        return line

    def _is_next_line_a_flag(self) -> bool:
        return self._index < len(self._lines) and self._lines[self._index].lstrip().startswith("-")

    def _read_heredoc(self, heredoc: _Heredoc, is_shell: bool) -> int:
        """Consumes the body and the end marker, and returns the number of their lines."""
        start, lines = self._index, self._lines
        ends = (n for n in range(start, len(lines)) if lines[n].strip() == heredoc.end_marker)
        end = next(ends, len(lines))
        if end == len(lines):
            self._report(self._first_line + start - 1, SyntaxProblem.UNCLOSED)
        if is_shell and self._depth < _MAX_HEREDOC_DEPTH:
            inner = ShellScript()
            _ShellParser(
                inner,
                lines[start:end],
                first_line=self._first_line + start,
                depth=self._depth + 1,
                is_in_quoted_heredoc=heredoc.is_quoted,
            ).parse_lines()
            self._script.statements += inner.statements
            self._script.sbatch_directives += inner.sbatch_directives
            self._script.syntax_errors += inner.syntax_errors
        self._index = end + 1
        return self._index - start

    def _report(self, line: int, problem: SyntaxProblem) -> None:
        self._script.syntax_errors.append((line, problem))


def _join_statements(first: ShellStatement, second: ShellStatement) -> ShellStatement:
    seam = len(first.text)
    lines_between = second.first_line - first.first_line - len(first.line_offsets)
    line_offsets = (
        *first.line_offsets,
        *[seam] * lines_between,
        *(seam + offset for offset in second.line_offsets),
    )
    return ShellStatement(
        first.text + second.text, first.first_line, line_offsets, first.is_in_quoted_heredoc
    )
