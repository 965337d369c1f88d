"""Refuses a job whose command is another launcher, and shows the command to use instead.

elasticd would supervise that launcher in place of the ranks. The ranks would also inherit
TORCHELASTIC_USE_AGENT_STORE with another port, and could wait for a store that nobody serves.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence

from elasticd.config import flags
from elasticd.config.external_launchers.detection import CommandWord, NestedLaunch, find_launch
from elasticd.config.external_launchers.translation import Translation, translate
from elasticd.config.settings import SETTINGS, UserSettings
from elasticd.errors import UsageError


def refuse_nested_launcher(
    settings: UserSettings, env: Mapping[str, str], argv: Sequence[str] = ()
) -> None:
    """Raises UsageError if the entrypoint is a launcher. `argv` is what follows `elasticd run`."""
    env = {**env, **{name: str(value) for name, value in settings.env.items()}}
    launch = find_launch(_job_command(settings), env.get("PATH", ""), settings.directory or "")
    has_count = str(settings.nproc_per_node) != "1"
    translation = launch and translate(launch, env, has_count)
    if not (launch and translation):
        return
    if launch.python and not settings.python and _is_another_environment(launch.python):
        translation.options[:0] = map(CommandWord.quoted, ["--python", launch.python])
    if settings.is_service and not launch.context:
        lead = "Replace the job's program and its arguments with these keys:"
        fix = list(_format_keys(launch, translation))
    else:
        own_options = flags.extract_options(argv, left_out=() if has_count else ["nproc_per_node"])
        lead = "Use the keys that stand for this command:" if settings.is_service else "Run this:"
        fix = [format_command(launch, translation, own_options)]
    problem = f"`{launch.kind.value}` cannot run inside elasticd, which starts the ranks itself"
    lines = [f"{problem}. {lead}", *(f"  {line}" for line in fix), *translation.notes]
    raise UsageError("\n".join(lines))


def format_command(
    launch: NestedLaunch, translation: Translation, own_options: Sequence[str] = ()
) -> str:
    """Returns the shell command in which `elasticd run` takes the launcher's place."""
    prefix = [word.text for word in launch.prefix]
    words = [*translation.options, *translation.command]
    run = ["elasticd", "run", *map(shlex.quote, own_options), *(word.text for word in words)]
    context = launch.context
    if context is None:
        return " ".join([*prefix, *translation.variables, *run])
    env = ["env", *translation.variables] if translation.variables else []
    script = context.before + " ".join([*env, *run]) + context.after
    return " ".join([*prefix, shlex.join([*context.shell, script, *context.script_args])])


def _job_command(settings: UserSettings) -> list[str]:
    if module := settings.module or (settings.function or "").partition(":")[0]:
        return [sys.executable, "-m", module, *settings.script_args]
    if settings.script and os.path.exists(os.path.join(settings.directory or "", settings.script)):
        return [sys.executable, settings.script, *settings.script_args]
    # A script that does not exist may be a program for which --no-python was forgotten.
    return [settings.script or settings.program or "", *settings.script_args]


def _is_another_environment(python: str) -> bool:
    return os.path.dirname(python) != os.path.dirname(sys.executable)


def _format_keys(launch: NestedLaunch, translation: Translation) -> Iterator[str]:
    """Yields the lines of TOML that stand for the translated command."""
    words = [word.value for word in (*translation.options, *translation.command)]
    settings = flags.parse_flags(words, {})
    values = {name: getattr(settings, name) for name in SETTINGS if name in settings.given}
    if "master_addr" in values:
        address = f"{values.pop('master_addr')}:{values.pop('master_port', 29500)}"
        values = {"rdzv_backend": "static", "rdzv_endpoint": [address]} | values
    for name, value in values.items():
        if key := SETTINGS[name].key:
            yield f"{key} = {json.dumps(value, ensure_ascii=False)}"
    for word in (*(word.value for word in launch.prefix), *translation.variables):
        name, equals, value = word.partition("=")
        if equals and name.isidentifier():
            yield f"job.env.{name} = {json.dumps(value, ensure_ascii=False)}"
