"""Reads the command line of `elasticd run`, and torchrun's PET_* variables, into UserSettings.

argparse only formats the help. As a parser it would also look into the script's arguments, and
drop or refuse some of them.
"""

import argparse
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from elasticd.config.external_launchers import accelerate_flags
from elasticd.config.schema import Setting, SettingGroup
from elasticd.config.settings import FLAG_NAMES, SETTINGS, UNUSED_RDZV_CONF_KEYS, UserSettings
from elasticd.errors import UsageError

_ENTRYPOINT_SWITCHES = ("script", "module", "function", "program")
# torchrun's `etcd` backend has these names for the keys of its `etcd-v2` backend.
RDZV_CONF_ALIASES = {
    "etcd_prefix": "key_prefix",
    "cacert": "ca_cert",
    "cert": "ssl_cert",
    "key": "ssl_cert_key",
}
RDZV_CONF_KEYS = [name for name, s in SETTINGS.items() if s.group is SettingGroup.RDZV_CONF]
_SETTINGS_BY_FLAG = {
    spelling: setting
    for setting in SETTINGS.values()
    for flag in setting.flags
    for spelling in (flag, flag[:2] + flag[2:].replace("-", "_"))
}


class _GivenFlag(NamedTuple):
    setting: Setting
    written_as: str  # a flag or a variable
    text: str | None  # None for a switch


def parse_flags(argv: Sequence[str], env: Mapping[str, str]) -> UserSettings:
    """Returns the settings. Flags override variables. Without a SCRIPT there is no entrypoint."""
    flags, command = _split_argv(argv)
    values: dict[str, Any] = {}
    names = dict(FLAG_NAMES)
    for setting, written_as, text in (*_read_pet_variables(env), *flags):
        if setting.name == "accelerate_args":
            word = written_as if text is None else f"{written_as}={text}"
            values[setting.name] = (*values.get(setting.name, ()), word)
            continue
        value = True if text is None else setting.parse_text(written_as, text)
        if setting.is_repeatable and setting.name in values:
            earlier = values[setting.name]
            value = earlier | value if isinstance(value, dict) else earlier + value
        values[setting.name] = value
        names[setting.name] = written_as
    conf_values, conf_names = parse_rdzv_conf(values.get("rdzv_conf", {}), names["rdzv_conf"])
    values |= conf_values
    names |= conf_names
    switches = [name for name in _ENTRYPOINT_SWITCHES if values.pop(name, False)]
    if command:
        values |= dict.fromkeys(switches or ["script"], command[0])
        values["args"] = tuple(command[1:])
    return UserSettings(**values, given=frozenset(values), names=names)


def extract_options(argv: Sequence[str], left_out: Collection[str]) -> list[str]:
    """Returns the options in `argv`, except the entrypoint's switches and the named settings."""
    words = []
    for setting, flag, text in _split_argv(argv)[0]:
        if setting.name not in (*_ENTRYPOINT_SWITCHES, *left_out):
            words += [flag] if text is None else [flag, text]
    return words


def format_help() -> str:
    parser = argparse.ArgumentParser(
        prog="elasticd run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]",
        description="Run a training job in the foreground, in place of torchrun. Options can "
        "also be spelled with underscores, and torchrun's options can come from PET_* variables.",
        add_help=False,
    )
    groups = {group: parser.add_argument_group(group.value) for group in SettingGroup}
    for setting in SETTINGS.values():
        default = f" Default: {setting.default_text}." if setting.default_text else ""
        repeatable = " Can be repeated." if setting.is_repeatable else ""
        text = setting.help + repeatable + default
        group = groups[setting.group]
        if setting.metavar:
            group.add_argument(*setting.flags or [setting.name], metavar=setting.metavar, help=text)
        elif setting.flags:
            group.add_argument(*setting.flags, action="store_true", help=text)
    return parser.format_help()


def _split_argv(argv: Sequence[str]) -> tuple[list[_GivenFlag], list[str]]:
    """Returns elasticd's flags, and the script with its arguments."""
    flags, rest = [], list(argv)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        name, text = _split_attached_value(word)
        if (value_count := accelerate_flags.count_values(name)) is not None:
            setting, flag = SETTINGS["accelerate_args"], accelerate_flags.with_underscores(name)
            metavar = "VALUE" if value_count else None
        else:
            setting = _find_setting(name)
            flag = name if name in _SETTINGS_BY_FLAG else FLAG_NAMES[setting.name]
            metavar = setting.metavar
        if metavar and text is None:
            # The value of a repeatable flag such as --resume-add may itself look like a flag.
            if not rest or (rest[0].startswith("--") and not setting.is_repeatable):
                raise UsageError(f"{flag} needs a value: {flag} {metavar}")
            text = rest.pop(0)
        elif not metavar and text is not None:
            raise UsageError(f"{flag} takes no value, but was given {text!r}")
        flags.append(_GivenFlag(setting, flag, text))
    return flags, rest


def _split_attached_value(word: str) -> tuple[str, str | None]:
    """Splits --tee=3, -t=3 or -t3 into the flag and its value."""
    if word.startswith("--"):
        name, equals, text = word.partition("=")
        return name, text if equals else None
    return word[:2], word[2:].removeprefix("=") if word[2:] else None


def _find_setting(name: str) -> Setting:
    """Looks up a flag or an unambiguous abbreviation of one."""
    if name in _SETTINGS_BY_FLAG:
        return _SETTINGS_BY_FLAG[name]
    matches = {s.name for flag, s in _SETTINGS_BY_FLAG.items() if flag.startswith(name)}
    # An abbreviation that works with torchrun keeps its meaning.
    matches = {m for m in matches if SETTINGS[m].group is SettingGroup.TORCHRUN} or matches
    matches = matches - {"accelerate_config"} or matches  # --co is short for --cold
    if len(matches) == 1:
        return SETTINGS[matches.pop()]
    similar = sorted(FLAG_NAMES[match] for match in matches)
    if not similar:
        hyphenated = [flag for flag in _SETTINGS_BY_FLAG if "_" not in flag]
        similar = get_close_matches(name.replace("_", "-"), hyphenated, n=1)
    fix = f"did you mean {' or '.join(similar)}?" if similar else "see elasticd run --help"
    raise UsageError(f"unknown option {name}: {fix}")


def _read_pet_variables(env: Mapping[str, str]) -> Iterator[_GivenFlag]:
    for setting in SETTINGS.values():
        variable = setting.pet_variable
        if variable is None or variable not in env:
            continue
        if setting.metavar:
            yield _GivenFlag(setting, variable, env[variable])
        elif variable == "PET_STANDALONE" and not env[variable]:  # Kubeflow's `standalone: true`
            yield _GivenFlag(setting, variable, None)
        elif not env[variable].strip().isdecimal():
            raise UsageError(f"{variable} must be 0 or 1, not {env[variable]!r}")
        elif int(env[variable]):
            yield _GivenFlag(setting, variable, None)


def parse_rdzv_conf(
    conf: Mapping[str, str], written_as: str, keys: Sequence[str] = RDZV_CONF_KEYS
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values of those settings, and the name by which the user knows each of them."""
    values: dict[str, Any] = {}
    names = {key: f"{written_as} {key}" for key in keys}
    for given_key, text in conf.items():
        key = RDZV_CONF_ALIASES.get(given_key, given_key)
        if not text:
            raise UsageError(f"{written_as} takes KEY=VALUE pairs, but {given_key!r} has no value")
        if key in UNUSED_RDZV_CONF_KEYS:
            continue
        if key not in keys:
            similar = get_close_matches(key, keys, n=1) or keys
            raise UsageError(f"{written_as} has no key {key}: did you mean {' or '.join(similar)}?")
        value = SETTINGS[key].parse_text(f"{written_as} {given_key}", text)
        if values.setdefault(key, value) != value:
            raise UsageError(f"{names[key]} and {given_key} are the same setting: remove one")
        names[key] = f"{written_as} {given_key}"
    return values, names
