"""Writes the reference pages that come from the code. `make docs` runs this."""

import argparse
import inspect
import itertools
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from elasticd import trainer
from elasticd.config import toml_file
from elasticd.config.schema import SettingGroup
from elasticd.config.settings import SETTINGS
from elasticd.ctl.parser import build_parser
from elasticd.trainer.dpo.config import FLAG_GROUPS, TINY_PRESET
from elasticd.trainer.dpo.flags import CONFIG_HELP, FLAG_ALIASES

REFERENCE_DIR = Path(__file__).parent / "reference"
_NOTICE = "<!-- Generated from the code by `make docs`. Edit the help text or docstring there. -->"


def run_page() -> Iterator[str]:
    yield "# `elasticd run`"
    yield "```\nelasticd run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]\n```"
    yield (
        "A flag may be written with hyphens or underscores. [The launcher](launcher.md) covers "
        "`PET_*` variables, the differences from torchrun, logs, signals and exit statuses."
    )
    for group in SettingGroup:
        if group is not SettingGroup.CONFIG_FILE:
            yield f"## {group.value}"
            rows = [
                (f"`{setting.usage}`", _text(setting.help), _text(setting.default_text))
                for setting in SETTINGS.values()
                if setting.group is group
            ]
            yield _table(("Option", "Meaning", "Default"), rows)


def config_page() -> Iterator[str]:
    yield "# The config file"
    yield (
        "`elasticd serve --config FILE` reads a TOML file with the tables below. The top-level key "
        f"`format = {toml_file.FORMAT}` gives the version of the file's format. See "
        "[Run as a systemd service](../how-to/systemd.md), and the "
        "[sample config](../../systemd/elasticd.toml)."
    )
    settings = sorted((one for one in SETTINGS.values() if one.key), key=lambda one: one.key)
    for table, members in itertools.groupby(settings, lambda one: one.key.partition(".")[0]):
        yield f"## `[{table}]`"
        rows = [
            (
                f"`{setting.key.partition('.')[2]}`",
                "a path" if setting.is_path else _text(setting.toml_type),
                _text(setting.help),
                _text(setting.default_text),
                f"`{setting.flag}`" if setting.flag else "",
            )
            for setting in members
        ]
        yield _table(("Key", "Takes", "Meaning", "Default", "Flag"), rows)


def elasticctl_page() -> Iterator[str]:
    parser = build_parser()
    yield "# `elasticctl`"
    yield f"{parser.description} {parser.epilog}"
    yield _argument_table(parser._actions)
    common = {action.dest for action in parser._actions}
    (commands,) = (action.choices for action in parser._actions if action.metavar == "COMMAND")
    for name, command in commands.items():
        yield f"## `{name}`"
        yield _text(command.description)
        if actions := [action for action in command._actions if action.dest not in common]:
            yield _argument_table(actions)
        examples = [line.strip() for line in command.epilog.splitlines()[1:]]
        yield "\n".join(["```sh", *examples, "```"])


def _argument_table(actions: Iterable[argparse.Action]) -> str:
    rows = []
    for action in actions:
        if action.help and action.dest != "help":
            words = list(action.option_strings)
            if action.nargs != 0:
                words.append(action.metavar or "|".join(action.choices or [action.dest.upper()]))
            rows.append((f"`{' '.join(words)}`", _text(action.help % vars(action))))
    return _table(("Argument", "Meaning"), rows)


def python_api_page() -> Iterator[str]:
    yield "# Python API"
    yield (
        "Import these names from `elasticd.trainer`. All of them also work under plain `torchrun` "
        "and plain `python`. The callbacks for Lightning and Hugging Face are in "
        "[Frameworks](../how-to/frameworks.md)."
    )
    for name in trainer.__all__:
        value = getattr(trainer, name)
        yield f"## `{name}`"
        if inspect.isfunction(value) or inspect.isfunction(getattr(value, "__init__", None)):
            yield f"```python\n{name}{_parameters(value)}\n```"
        yield inspect.getdoc(value)
        for member_name, member in vars(value).items() if inspect.isclass(value) else ():
            if member_name.startswith("_") or not getattr(member, "__doc__", None):
                continue
            if isinstance(member, property) or inspect.isfunction(member):
                parameters = "" if isinstance(member, property) else _parameters(member)
                yield f"### `{name}.{member_name}{parameters}`"
                yield inspect.getdoc(member)


def _parameters(function: Callable[..., object]) -> str:
    """Returns the parameter list without annotations, whose text depends on Python's version."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def dpo_flags_page() -> Iterator[str]:
    yield "# Flags of the DPO trainer"
    yield "```\nelasticd run [OPTIONS] -m elasticd.trainer.dpo [--NAME VALUE]...\n```"
    yield f"See [Train with DPO](../how-to/dpo.md). `--config FILE`: {CONFIG_HELP}"
    for title, group in FLAG_GROUPS.items():
        yield f"## {title}"
        rows = [_dpo_row(name, field) for name, field in group.model_fields.items()]
        yield _table(("Flag", "Meaning", "Default"), rows)


def _dpo_row(name: str, field: FieldInfo) -> tuple[str, str, str]:
    names = [name, *(alias for alias, target in FLAG_ALIASES.items() if target == name)]
    meaning = _text(field.description)
    if typing.get_origin(field.annotation) is typing.Literal:
        choices = ", ".join(f"`{choice}`" for choice in typing.get_args(field.annotation))
        meaning += f" One of {choices}."
    if field.is_required():
        default = "required"
    else:
        default = "" if field.default in (None, "") else f"`{field.default}`"
    if name in TINY_PRESET:
        default += f" (tiny: `{TINY_PRESET[name]}`)"
    return ", ".join(f"`--{name}`" for name in names), meaning, default


def _text(help_text: str) -> str:
    """Turns help text into Markdown, with flags and words that have markup characters as code."""
    code = r"(?<![\w-])--\w[\w-]*|[^\s,;(]*[*<][^\s,;)]*"
    pieces = help_text.split("`")
    pieces[::2] = [re.sub(code, r"`\g<0>`", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = []
    for row in (headings, ["---"] * len(headings), *rows):
        cells = (cell.replace("|", r"\|") for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


PAGES = {
    "run.md": run_page,
    "config.md": config_page,
    "elasticctl.md": elasticctl_page,
    "python-api.md": python_api_page,
    "dpo-flags.md": dpo_flags_page,
}


def render(name: str) -> str:
    return "\n\n".join([_NOTICE, *PAGES[name]()]) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (REFERENCE_DIR / page).write_text(render(page), encoding="utf-8")
