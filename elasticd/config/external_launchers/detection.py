"""Finds another launcher in a command, such as the `torchrun` in `bash -c 'cd x; torchrun a.py'`.

Only a launcher that is certain to run is found. `watcher.py` notices the others once they do.
"""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from elasticd.agent.core.model import replace


class LauncherKind(Enum):
    TORCHRUN = "torchrun"
    TORCH_LAUNCH = "torch.distributed.launch"
    ACCELERATE = "accelerate launch"
    DEEPSPEED = "deepspeed"
    TRL = "trl"


class _Entry(NamedTuple):
    kind: LauncherKind
    module: str
    programs: tuple[str, ...] = ()
    subcommand: str = ""  # a pattern for the first argument


_TRL_TRAINER = r"(?!env$|vllm|skills$)\w+"
_ENTRIES = (
    _Entry(LauncherKind.TORCHRUN, "torch.distributed.run", ("torchrun",)),
    _Entry(LauncherKind.TORCH_LAUNCH, "torch.distributed.launch"),
    _Entry(LauncherKind.ACCELERATE, "accelerate.commands.launch", ("accelerate-launch",)),
    _Entry(
        LauncherKind.ACCELERATE, "accelerate.commands.accelerate_cli", ("accelerate",), "launch"
    ),
    _Entry(LauncherKind.DEEPSPEED, "deepspeed.launcher.runner", ("deepspeed", "ds")),
    _Entry(LauncherKind.TRL, "trl.cli", ("trl",), _TRL_TRAINER),
    _Entry(LauncherKind.TRL, "trl.cli.main", (), _TRL_TRAINER),
)
_ENTRIES_BY_MODULE = {entry.module: entry for entry in _ENTRIES}
_PROGRAM_HEAD_BYTES = 4096
_MAX_DEPTH = 8
_SHELLS = ("sh", "bash", "dash", "zsh")
_SHELL_TOKEN = re.compile(
    r"""
    [ \t]+ | \\\n | \#[^\n]*
    | (?P<operator> \d*[<>][<>&]* | [;&|][&|>]* | [\n()] )
    | (?P<word> (
        '[^']*' | "(\\.|[^"\\])*" | \\[^\n]
      | \$\(\( [^\n]*? \)\) | \$\( [^()]* \) | [^\s;&|<>()'"\\]
    )+ )
    """,
    re.DOTALL | re.VERBOSE,
)
_SHELL_KEYWORDS = ("if", "case", "for", "while", "until", "function", "{", "exit")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


class CommandWord(NamedTuple):
    value: str
    text: str  # as a shell needs it; the variables of a `bash -c` script are left unexpanded

    @classmethod
    def quoted(cls, value: str) -> "CommandWord":
        return cls(value, shlex.quote(value))


@dataclass(frozen=True)
class ShellContext:
    """The `bash -c` script around a launcher, if it has more than that command's plain words."""

    shell: tuple[str, ...]  # the words before the script
    before: str
    after: str
    script_args: tuple[str, ...]


@dataclass(frozen=True)
class NestedLaunch:
    kind: LauncherKind
    args: tuple[CommandWord, ...]
    python: str | None = None  # the interpreter that would run the launcher, if that is known
    prefix: tuple[CommandWord, ...] = ()  # such as `env A=1`
    context: ShellContext | None = None


def find_launch(argv: Sequence[str], search_path: str, directory: str = "") -> NestedLaunch | None:
    """Returns the launcher that this command would run, if any."""
    return _Finder(search_path, directory).find([*map(CommandWord.quoted, argv)], _MAX_DEPTH)


@dataclass(frozen=True)
class _Finder:
    search_path: str
    directory: str

    def find(self, words: Sequence[CommandWord], depth: int) -> NestedLaunch | None:
        if not (words and depth):
            return None
        name = os.path.basename(words[0].value)
        if name in ("env", "exec") or _ASSIGNMENT.match(words[0].text):
            count = _prefix_length(words)
            launch = self.find(words[count:], depth - 1)
            return launch and replace(launch, prefix=(*words[:count], *launch.prefix))
        if name in _SHELLS:
            return self._find_in_shell(words, depth)
        if re.fullmatch(r"python[\d.]*t?", name):
            return self._find_in_python(words)
        return self._find_program(words)

    def _find_in_python(self, words: Sequence[CommandWord]) -> NestedLaunch | None:
        rest = list(words[1:])
        while rest and re.fullmatch(r"-[bBdEiIOPqsSuv]+|-[WX].*", rest[0].value):
            del rest[: 2 if rest[0].value in ("-W", "-X") else 1]
        if not rest:
            return None
        if re.fullmatch(r"-[uB]*m", rest[0].value):
            entry = _ENTRIES_BY_MODULE.get(rest[1].value) if rest[1:] else None
            launch = _match(entry, rest[2:]) if entry else None
        else:
            launch = self._find_program(rest, is_script=True)
        return launch and replace(launch, python=self._locate(words[0].value) or launch.python)

    def _find_program(
        self, words: Sequence[CommandWord], is_script: bool = False
    ) -> NestedLaunch | None:
        target = words[0].value
        for entry in _ENTRIES:
            if f"/{target}".endswith(f"/site-packages/{entry.module.replace('.', '/')}.py"):
                return _match(entry, words[1:])
            if os.path.basename(target) not in entry.programs:
                continue
            path = os.path.join(self.directory, target)
            found = path if is_script else self._locate(target)
            if found is None:  # a shell may activate the environment that has it
                may_be_users = target == "ds" or os.path.dirname(target) == "."
                return None if may_be_users else _match(entry, words[1:])
            launch = _match(entry, words[1:]) if _imports(found, entry.module) else None
            python = shutil.which("python", path=os.path.dirname(os.path.abspath(found)))
            return launch and replace(launch, python=python)
        return None

    def _find_in_shell(self, words: Sequence[CommandWord], depth: int) -> NestedLaunch | None:
        values = [word.value for word in words]
        count = 1
        while count < len(values) and values[count].startswith("-"):
            count += 2 if re.fullmatch(r"-[a-z]*o", values[count]) else 1  # as in -o pipefail
        has_script = any(re.fullmatch(r"-[a-z]*c[a-z]*", value) for value in values[:count])
        if count >= len(values) or not has_script:
            return None
        script = values[count]
        for start, end, command in _unconditional_commands(script):
            launch = self.find(command, depth - 1)
            if launch is None or launch.context:
                continue
            before, after = script[:start], script[end:]
            if not (before + after).strip() and not re.search(r"[$`*?~]", script):
                return replace(launch, prefix=tuple(w for w in launch.prefix if w.text != "exec"))
            before += "".join(f"{word.text} " for word in launch.prefix)
            context = ShellContext(tuple(values[:count]), before, after, tuple(values[count + 1 :]))
            python = "python" if re.search(r"activate\b|PATH=", before) else launch.python
            return replace(launch, python=python, prefix=(), context=context)
        return None

    def _locate(self, program: str) -> str | None:
        name = os.path.join(self.directory, program) if "/" in program else program
        return shutil.which(name, path=self.search_path)


def _match(entry: _Entry, args: Sequence[CommandWord]) -> NestedLaunch | None:
    if entry.subcommand and not (args and re.fullmatch(entry.subcommand, args[0].value)):
        return None
    keeps_first = entry.kind is LauncherKind.TRL or not entry.subcommand
    return NestedLaunch(entry.kind, tuple(args if keeps_first else args[1:]))


def _imports(program: str, module: str) -> bool:
    """Returns whether the file is the launcher's script, and not the user's of the same name."""
    with contextlib.suppress(OSError), open(program, "rb") as file:
        return module.encode() in file.read(_PROGRAM_HEAD_BYTES)
    return False


def _prefix_length(words: Sequence[CommandWord]) -> int:
    """Returns the number of words in a prefix such as `env -u A B=1`."""
    count = 1
    while count < len(words):
        value = words[count].value
        if not (value.startswith("-") or _ASSIGNMENT.match(value)):
            break
        count += 2 if value in ("-u", "--unset", "-C", "--chdir") else 1
    return count


def _unconditional_commands(script: str) -> Iterator[tuple[int, int, list[CommandWord]]]:
    """Yields each command with its offsets, up to the first that may or may not run."""
    tokens: list[re.Match[str]] = []
    is_redirected = False
    for token in _SHELL_TOKEN.finditer(script + "\n"):
        if token["word"] and not is_redirected:
            tokens.append(token)
        if not (operator := token["operator"]):
            continue
        if tokens and tokens[0][0] in _SHELL_KEYWORDS:
            return
        if tokens:
            yield tokens[0].start(), tokens[-1].end(), [_unquote(word[0]) for word in tokens]
        is_test = bool(tokens) and tokens[0][0] in ("[", "[[", "test", "false")
        if is_test or operator in ("||", "(") or "<<" in operator:
            return
        tokens, is_redirected = [], bool(re.search("[<>]", operator))


def _unquote(text: str) -> CommandWord:
    with contextlib.suppress(ValueError):
        return CommandWord(" ".join(shlex.split(text)), text)
    return CommandWord(text, text)
