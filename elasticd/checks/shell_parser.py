"""Cuts a shell script into statements, without running or expanding anything.

Launch scripts keep their commands in strings, arrays and here-documents, so a statement's text
stays as it is written, less its comments.
"""

import bisect
import codecs
import contextlib
import re
import sys
from dataclasses import dataclass, field

from elasticd.text import detect_encoding

MAX_BYTES = 1 << 20
_HEREDOC = re.compile(r"""<<-?[ \t]*\\?(['"]?)([A-Za-z_][\w.-]*)\1""")
# The body of a here-document is shell if it goes to one of these, to a script or into a variable.
_SHELL_HEREDOC_COMMAND = re.compile(
    r"\b(bash|sh|zsh|sbatch|srun|ssh|read)\b|\.(sbatch|slurm)\b|=\W*\(cat"
)
_FLAG = re.compile(r"\s*--\w[\w-]*(\s|=|$)")
_CASE_ARM = re.compile(r"\s*[\w=*?-]+(\s*\|\s*[\w=*?-]+)*\s*\)")
_MAX_HEREDOC_DEPTH = 4


@dataclass(frozen=True)
class ShellStatement:
    text: str
    first_line: int
    line_offsets: tuple[int, ...] = ()  # where in the text each further line begins
    is_in_quoted_heredoc: bool = False  # in a quoted here-document, which a later shell expands

    def line_at(self, offset: int) -> int:
        return self.first_line + bisect.bisect_right(self.line_offsets, offset)


@dataclass
class ShellScript:
    shebang: str = ""
    statements: list[ShellStatement] = field(default_factory=list)
    sbatch_directives: list[ShellStatement] = field(default_factory=list)  # for sbatch
    syntax_errors: list[tuple[int, str]] = field(default_factory=list)  # line and kind


def parse_file(name: str) -> ShellScript:
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OSError(f"cannot read {name} ({error.strerror})") from None
    text = data.decode(detect_encoding(data), "replace")
    if len(data) > MAX_BYTES or "\0" in text:
        raise OSError(f"{name} is not a launch script: it is binary, or over 1 MiB")
    script = parse(text)
    script.syntax_errors += [(1, "encoding")] * (
        detect_encoding(data) == "utf-16" or data.startswith(codecs.BOM_UTF8)
    )
    return script


def parse(text: str) -> ShellScript:
    script = ShellScript(shebang=text.partition("\n")[0] if text.startswith("#!") else "")
    if "\r" in text:
        script.syntax_errors.append((text.count("\n", 0, text.index("\r")) + 1, "crlf"))
    _ShellParser(script, re.split(r"\r\n?|\n", text), 1, 0, False).parse_lines()
    script.statements.sort(key=lambda statement: statement.first_line)
    return script


class _ShellParser:
    def __init__(
        self, script: ShellScript, lines: list[str], first: int, depth: int, late: bool
    ) -> None:
        self._script, self._lines, self._first_line = script, lines, first
        self._depth, self._is_in_quoted_heredoc = depth, late
        self._index = 0  # the next line
        self._open_delimiters: list[str] = []  # quotes and brackets
        self._pending_heredocs: list[
            tuple[str, bool]
        ] = []  # to come: the end mark, and if it is quoted

    def parse_lines(self) -> None:
        while self._index < len(self._lines):
            number, line = self._first_line + self._index, self._lines[self._index]
            if line.startswith("#SBATCH"):
                self._script.sbatch_directives.append(
                    ShellStatement(re.sub(r"\s#.*", "", line[7:]), number)
                )
            statement = self._read_statement()
            last = self._script.statements[-1:]
            if _FLAG.match(statement.text) and not _CASE_ARM.match(statement.text) and last:
                # It was meant to go on from the last, so the rules had better see it there.
                if not any(
                    last[0].first_line <= at <= number for at, _ in self._script.syntax_errors
                ):
                    self._script.syntax_errors.append((number, "missing_backslash"))
                self._script.statements[-1] = _join_statements(last[0], statement)
            elif statement.text.strip():
                self._script.statements.append(statement)

    def _read_statement(self) -> ShellStatement:
        first, text, breaks, goes_on = self._first_line + self._index, "", [], False
        while self._index < len(self._lines):
            number, raw = self._first_line + self._index, self._lines[self._index]
            self._index += 1
            line, was_continued = self._scan_line(raw), goes_on
            goes_on = (len(line.rstrip()) - len(line.rstrip().rstrip("\\"))) % 2 == 1
            if (goes_on and not raw.endswith("\\")) or (goes_on and raw != line):
                self._script.syntax_errors.append((number, "text_after_backslash"))
            if was_continued and raw.lstrip().startswith("#") and not self._open_delimiters:
                self._script.syntax_errors.append((number, "comment_in_command"))
                goes_on = raw.endswith("\\") or self._is_next_line_a_flag()
            text += (line.rstrip()[:-1] if line.rstrip().endswith("\\") and goes_on else line) + " "
            for mark, is_quoted in () if goes_on else self._take_heredocs():
                skipped = self._read_heredoc(
                    mark, is_quoted, bool(_SHELL_HEREDOC_COMMAND.search(text))
                )
                breaks += [len(text)] * skipped
            if not (goes_on or self._open_delimiters or line.rstrip().endswith(("|", "&&"))):
                break
            breaks.append(len(text))
        if self._open_delimiters:
            self._script.syntax_errors.append((first, "unclosed"))
        return ShellStatement(text, first, tuple(breaks), self._is_in_quoted_heredoc)

    def _scan_line(self, line: str) -> str:
        """Follows quotes and brackets, and returns the line without its comment."""
        at, opened = 0, self._open_delimiters
        while at < len(line):
            char, inside = line[at], opened[-1] if opened else ""
            if inside == "'":
                opened[-1:] = [] if char == "'" else ["'"]
            elif char == "\\":
                at += not line[at + 1 : at + 2].isspace()
            elif char == '"':
                opened[:] = opened[:-1] if inside == '"' else [*opened, '"']
            elif char == "(" and (inside != '"' or line[at - 1 : at] == "$"):
                opened.append("(")
            elif inside == '"':
                pass
            elif char == "'":
                opened.append("'")
            elif char == ")" and inside == "(":
                opened.pop()
            elif char == "#" and not line[at - 1 : at].strip():
                return line[:at]
            elif line.startswith("<<<", at):
                at += 2
            elif char == "<" and opened[-2:] != ["(", "("] and (here := _HEREDOC.match(line, at)):
                self._pending_heredocs.append((here[2], bool(here[1]) or "\\" in here[0]))
                at = here.end() - 1
            at += 1
        return line

    def _is_next_line_a_flag(self) -> bool:
        return any(
            line.lstrip().startswith("-") for line in self._lines[self._index : self._index + 1]
        )

    def _take_heredocs(self) -> list[tuple[str, bool]]:
        documents, self._pending_heredocs = self._pending_heredocs, []
        return documents

    def _read_heredoc(self, mark: str, is_quoted: bool, is_shell: bool) -> int:
        """Returns how many lines it took."""
        start, lines = self._index, self._lines
        end = next((n for n in range(start, len(lines)) if lines[n].strip() == mark), len(lines))
        if end == len(lines):
            self._script.syntax_errors.append((self._first_line + start - 1, "unclosed"))
        if is_shell and self._depth < _MAX_HEREDOC_DEPTH:
            inner = ShellScript()
            _ShellParser(
                inner, lines[start:end], self._first_line + start, self._depth + 1, is_quoted
            ).parse_lines()
            self._script.statements += inner.statements
            self._script.sbatch_directives += inner.sbatch_directives
            self._script.syntax_errors += inner.syntax_errors
        self._index = end + 1
        return self._index - start


def _join_statements(first: ShellStatement, second: ShellStatement) -> ShellStatement:
    at = len(first.text)
    gap = [at] * (second.first_line - first.first_line - len(first.line_offsets))
    breaks = (*first.line_offsets, *gap, *(at + offset for offset in second.line_offsets))
    return ShellStatement(
        first.text + second.text, first.first_line, breaks, first.is_in_quoted_heredoc
    )
