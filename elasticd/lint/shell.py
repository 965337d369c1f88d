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

from elasticd.text import encoding_of

MAX_BYTES = 1 << 20
_HERE = re.compile(r"""<<-?[ \t]*\\?(['"]?)([A-Za-z_][\w.-]*)\1""")
# The body of a here-document is shell if it goes to one of these, to a script or into a variable.
_TAKES_SHELL = re.compile(r"\b(bash|sh|zsh|sbatch|srun|ssh|read)\b|\.(sbatch|slurm)\b|=\W*\(cat")
_FLAG = re.compile(r"\s*--\w[\w-]*(\s|=|$)")
_CASE_ARM = re.compile(r"\s*[\w=*?-]+(\s*\|\s*[\w=*?-]+)*\s*\)")
_MAX_DEPTH = 4


@dataclass(frozen=True)
class Statement:
    text: str
    first_line: int
    breaks: tuple[int, ...] = ()  # where in the text each further line begins
    is_late: bool = False  # in a quoted here-document, which a later shell expands

    def line_at(self, offset: int) -> int:
        return self.first_line + bisect.bisect_right(self.breaks, offset)


@dataclass
class Script:
    shebang: str = ""
    statements: list[Statement] = field(default_factory=list)
    directives: list[Statement] = field(default_factory=list)  # for sbatch
    flaws: list[tuple[int, str]] = field(default_factory=list)  # line and kind


def read(name: str) -> Script:
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OSError(f"cannot read {name} ({error.strerror})") from None
    text = data.decode(encoding_of(data), "replace")
    if len(data) > MAX_BYTES or "\0" in text:
        raise OSError(f"{name} is not a launch script: it is binary, or over 1 MiB")
    script = parse(text)
    script.flaws += [(1, "encoding")] * (
        encoding_of(data) == "utf-16" or data.startswith(codecs.BOM_UTF8)
    )
    return script


def parse(text: str) -> Script:
    script = Script(shebang=text.partition("\n")[0] if text.startswith("#!") else "")
    if "\r" in text:
        script.flaws.append((text.count("\n", 0, text.index("\r")) + 1, "crlf"))
    _Reader(script, re.split(r"\r\n?|\n", text), 1, 0, False).read()
    script.statements.sort(key=lambda statement: statement.first_line)
    return script


class _Reader:
    def __init__(
        self, script: Script, lines: list[str], first: int, depth: int, late: bool
    ) -> None:
        self._script, self._lines, self._first = script, lines, first
        self._depth, self._is_late = depth, late
        self._at = 0  # the next line
        self._open: list[str] = []  # quotes and brackets
        self._documents: list[tuple[str, bool]] = []  # to come: the end mark, and if it is quoted

    def read(self) -> None:
        while self._at < len(self._lines):
            number, line = self._first + self._at, self._lines[self._at]
            if line.startswith("#SBATCH"):
                self._script.directives.append(Statement(re.sub(r"\s#.*", "", line[7:]), number))
            statement = self._statement()
            last = self._script.statements[-1:]
            if _FLAG.match(statement.text) and not _CASE_ARM.match(statement.text) and last:
                # It was meant to go on from the last, so the rules had better see it there.
                if not any(last[0].first_line <= at <= number for at, _ in self._script.flaws):
                    self._script.flaws.append((number, "missing_backslash"))
                self._script.statements[-1] = _joined(last[0], statement)
            elif statement.text.strip():
                self._script.statements.append(statement)

    def _statement(self) -> Statement:
        first, text, breaks, goes_on = self._first + self._at, "", [], False
        while self._at < len(self._lines):
            number, raw = self._first + self._at, self._lines[self._at]
            self._at += 1
            line, was_continued = self._scan(raw), goes_on
            goes_on = (len(line.rstrip()) - len(line.rstrip().rstrip("\\"))) % 2 == 1
            if (goes_on and not raw.endswith("\\")) or (goes_on and raw != line):
                self._script.flaws.append((number, "text_after_backslash"))
            if was_continued and raw.lstrip().startswith("#") and not self._open:
                self._script.flaws.append((number, "comment_in_command"))
                goes_on = raw.endswith("\\") or self._next_is_a_flag()
            text += (line.rstrip()[:-1] if line.rstrip().endswith("\\") and goes_on else line) + " "
            for mark, is_quoted in () if goes_on else self._take_documents():
                skipped = self._document(mark, is_quoted, bool(_TAKES_SHELL.search(text)))
                breaks += [len(text)] * skipped
            if not (goes_on or self._open or line.rstrip().endswith(("|", "&&"))):
                break
            breaks.append(len(text))
        if self._open:
            self._script.flaws.append((first, "unclosed"))
        return Statement(text, first, tuple(breaks), self._is_late)

    def _scan(self, line: str) -> str:
        """Follows quotes and brackets, and returns the line without its comment."""
        at, opened = 0, self._open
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
            elif char == "<" and opened[-2:] != ["(", "("] and (here := _HERE.match(line, at)):
                self._documents.append((here[2], bool(here[1]) or "\\" in here[0]))
                at = here.end() - 1
            at += 1
        return line

    def _next_is_a_flag(self) -> bool:
        return any(line.lstrip().startswith("-") for line in self._lines[self._at : self._at + 1])

    def _take_documents(self) -> list[tuple[str, bool]]:
        documents, self._documents = self._documents, []
        return documents

    def _document(self, mark: str, is_quoted: bool, is_shell: bool) -> int:
        """Returns how many lines it took."""
        start, lines = self._at, self._lines
        end = next((n for n in range(start, len(lines)) if lines[n].strip() == mark), len(lines))
        if end == len(lines):
            self._script.flaws.append((self._first + start - 1, "unclosed"))
        if is_shell and self._depth < _MAX_DEPTH:
            inner = Script()
            _Reader(inner, lines[start:end], self._first + start, self._depth + 1, is_quoted).read()
            self._script.statements += inner.statements
            self._script.directives += inner.directives
            self._script.flaws += inner.flaws
        self._at = end + 1
        return self._at - start


def _joined(first: Statement, second: Statement) -> Statement:
    at = len(first.text)
    gap = [at] * (second.first_line - first.first_line - len(first.breaks))
    breaks = (*first.breaks, *gap, *(at + offset for offset in second.breaks))
    return Statement(first.text + second.text, first.first_line, breaks, first.is_late)
