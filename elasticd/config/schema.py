"""Describes a setting, and converts its value from command-line text or from TOML.

The settings themselves are declared in the package `settings`.
"""

import functools
import operator
import typing
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Any, NamedTuple

import msgspec

from elasticd.agent.core.model import replace
from elasticd.config import parsers
from elasticd.errors import UsageError

_MAX_SHOWN_CHARS = 60


class SettingGroup(Enum):
    """A section of `elasticd run --help` and of the reference. The value is its heading."""

    TORCHRUN = "torchrun's options"
    ELASTICD = "elasticd's options"
    RESUME = "options for a trainer that has its own checkpoints"
    RDZV_CONF = "keys of --rdzv-conf"
    CONFIG_FILE = "keys that only the config file has"


class _ValueFormat(NamedTuple):
    in_toml: str  # completes the error message "KEY takes ..."
    in_flag: str = ""  # completes "FLAG takes ..."
    from_text: Callable[[str], Any] = str  # raises ValueError


_FORMATS: dict[Any, _ValueFormat] = {
    str: _ValueFormat("text in quotes"),
    int | str: _ValueFormat("a whole number, or text in quotes"),
    int: _ValueFormat("a whole number", "a whole number", int),
    float: _ValueFormat("a number of seconds", "a number of seconds", float),
    bool: _ValueFormat("true or false", "true or false", parsers.parse_bool),
    tuple[int, ...]: _ValueFormat(
        "a list of whole numbers", "whole numbers, such as 2,4,8", parsers.split_numbers
    ),
    tuple[str, ...]: _ValueFormat('a list such as ["a", "b"]', "", parsers.split_list),
    tuple[str | int | float, ...]: _ValueFormat('a list such as ["--lr", 0.1]'),
    dict[str, str]: _ValueFormat('a table such as { a = "b" }', "", parsers.split_pairs),
    dict[str, str | int | float]: _ValueFormat('a table such as { A = "b", C = 1 }'),
    dict[str, str | int | float | bool]: _ValueFormat("a table such as { max_iters = 100 }"),
}


@dataclass(frozen=True)
class Setting:
    """How users give one field of `UserSettings`, and what it means."""

    group: SettingGroup
    usage: str  # the flag as the help shows it: "-t --tee STREAMS", or "join_timeout=SECONDS"
    key: str | None  # in the TOML file, as in "job.name"
    help: str
    unset: str = ""  # what applies if the default is None or empty
    is_path: bool = False  # in the TOML file, relative to the file's directory
    ignores_case: bool = False
    is_repeatable: bool = False  # each use of the flag adds to the value
    reads_pet_variable: bool = True  # only torchrun's flags have one
    from_text: Callable[[str], Any] | None = None  # replaces the parser of the value's type
    # `collect_settings` fills these in from the field.
    name: str = ""
    value_type: Any = None
    default: Any = None

    @property
    def flags(self) -> list[str]:
        """The short flag if there is one, and then the long flag."""
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def flag(self) -> str | None:
        """The name on the command line, such as "--tee" or "--rdzv-conf join_timeout"."""
        if self.group is SettingGroup.RDZV_CONF:
            return f"--rdzv-conf {self.name}"
        return self.flags[-1] if self.flags else None

    @property
    def metavar(self) -> str | None:
        """The placeholder for the flag's value, or None if the flag takes no value."""
        return next((word for word in self.usage.split() if word not in self.flags), None)

    @property
    def pet_variable(self) -> str | None:
        if self.group is not SettingGroup.TORCHRUN or not self.reads_pet_variable:
            return None
        return "PET_" + self.flags[-1].removeprefix("--").replace("-", "_").upper()

    @property
    def default_text(self) -> str:
        """The default as the help shows it. Empty for a switch, or if there is nothing to say."""
        if self.unset or not self.default:
            return self.unset
        if isinstance(self.default, tuple):
            return ",".join(self.default)
        return f"{self.default:g}" if isinstance(self.default, float) else str(self.default)

    @property
    def toml_type(self) -> str:
        """What the key takes, such as "true or false"."""
        return _FORMATS[self.value_type].in_toml

    def parse_text(self, written_as: str, text: str) -> Any:
        """Converts the value of a flag or variable. An error calls the setting `written_as`."""
        value_format = _FORMATS[self.value_type]
        from_text = self.from_text or value_format.from_text
        try:
            return from_text(text.lower() if self.ignores_case else text)
        except ValueError:
            raise UsageError(f"{written_as} takes {value_format.in_flag}, not {text!r}") from None

    def convert_toml(self, value: Any) -> Any:
        """Checks the type of a TOML value, and returns it as the field's type."""
        if value == "":
            raise UsageError(f"{self.key} is empty: give it a value, or leave it out")
        try:
            converted = msgspec.convert(value, self.value_type)
        except msgspec.ValidationError:
            shown = repr(value)[:_MAX_SHOWN_CHARS]
            raise UsageError(f"{self.key} takes {self.toml_type}, not {shown}") from None
        if _contains_nul(converted):
            raise UsageError(f"{self.key} contains a NUL character: remove it")
        return converted.lower() if self.ignores_case else converted


def collect_settings(model: type[msgspec.Struct]) -> dict[str, Setting]:
    """Returns the `Setting` in each annotated field of the model, by field name."""
    settings = {}
    for field in msgspec.structs.fields(model):
        if typing.get_origin(field.type) is typing.Annotated:
            annotation, setting = typing.get_args(field.type)
            settings[field.name] = replace(
                setting,
                name=field.name,
                value_type=_without_none(annotation),
                default=None if field.default is msgspec.NODEFAULT else field.default,
            )
    return settings


def _without_none(annotation: Any) -> Any:
    if not isinstance(annotation, UnionType):
        return annotation
    members = (member for member in typing.get_args(annotation) if member is not NoneType)
    return functools.reduce(operator.or_, members)


def _contains_nul(value: Any) -> bool:
    if isinstance(value, dict):
        value = (*value, *value.values())
    items = value if isinstance(value, tuple) else (value,)
    return any(isinstance(item, str) and "\0" in item for item in items)
