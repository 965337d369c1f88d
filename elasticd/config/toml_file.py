"""Reads the TOML file of `elasticd serve` into UserSettings, and applies a service's defaults."""

import contextlib
import hashlib
import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from elasticd.agent.core.model import replace
from elasticd.agent.spec import RendezvousSpec
from elasticd.config import interpreter, secret_file
from elasticd.config.external_launchers.refusal import refuse_nested_launcher
from elasticd.config.job import build_config
from elasticd.config.model import DaemonConfig
from elasticd.config.settings import KEY_NAMES, SETTINGS, UserSettings
from elasticd.errors import UsageError
from elasticd.state import registry

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
SETTINGS_BY_KEY = {setting.key: setting for setting in SETTINGS.values() if setting.key}
_MAX_CHARS = 1 << 20
# A service waits a week for its peers, because nobody is there to start it again.
_JOIN_TIMEOUT_S = 7 * 24 * 3600.0
_ENTRYPOINT_KEYS = ("job.script", "job.module", "job.function", "job.program")
# Changing one of these keys, or the directory, makes the service run a new job.
_JOB_IDENTITY_KEYS = (*_ENTRYPOINT_KEYS, "job.name", "job.args", "job.options")

_WithDefaults = Callable[[UserSettings], UserSettings]


def load(
    path: Path, env: Mapping[str, str], with_defaults: _WithDefaults = lambda settings: settings
) -> DaemonConfig:
    """Returns the validated config. If the file has no job, the entrypoint's target is empty.

    `with_defaults` is the launcher's method of that name.
    """
    with errors_name_file(path):
        document = _flatten(_read_toml(path))
        settings = _convert(document, path.absolute().parent)
        settings = _with_service_defaults(settings, path.absolute(), env)
        refuse_nested_launcher(settings, env)
        config = build_config(with_defaults(settings), env)
        _check_timeouts(config.job.rendezvous)
    return replace(config, job_digest=_job_digest(document, str(config.working_dir)))


def load_and_check_secret(
    path: Path, env: Mapping[str, str], with_defaults: _WithDefaults = lambda settings: settings
) -> DaemonConfig:
    """Returns the validated config, after checking that the job could use its secret file."""
    config = load(path, env, with_defaults)
    with errors_name_file(path):
        secret_file.check(config.job.rendezvous, config.names)
    return config


@contextlib.contextmanager
def errors_name_file(path: Path) -> Iterator[None]:
    """Puts the config file's path in front of the message of a UsageError."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARS + 1)
    except OSError as error:
        raise UsageError(f"cannot read the file ({error.strerror})") from None
    except UnicodeError:
        fix = "save it with that encoding, or convert it with `iconv -f UTF-16 -t UTF-8`"
        raise UsageError(f"the file is not in UTF-8: {fix}") from None
    if len(text) > _MAX_CHARS:
        raise UsageError("the file is larger than 1 MiB: check that this is the right path")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the file is not valid TOML: {error}{_pasting_hint(text)}") from None


def _pasting_hint(text: str) -> str:
    """Points out what a web page or a word processor may have left in a file that is not TOML."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("```"):
            return f". Line {number} is a Markdown fence: delete it"
        if found := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", line.partition("#")[0]):
            return f". Line {number} has a {unicodedata.name(found[0]).lower()}: type it again"
    return ""


def _flatten(tables: dict[str, Any]) -> dict[str, Any]:
    """Checks the file's format, and returns the other values by keys such as "job.name"."""
    # A failed export can leave an empty file. Accepting it at a reload would stop the job.
    if not tables:
        raise UsageError(f"the file is empty: even without a job, it needs `format = {FORMAT}`")
    file_format = tables.pop("format", FORMAT)
    if file_format != FORMAT:
        hint = ", without quotes" if isinstance(file_format, str) else ""
        raise UsageError(
            f"format = {file_format!r} is unknown: this release reads `format = {FORMAT}`{hint}"
        )
    document: dict[str, Any] = {}
    for name, content in tables.items():
        if isinstance(content, dict):
            document |= {f"{name}.{key}": value for key, value in content.items()}
        else:
            document[name] = content
    return document


def _convert(document: Mapping[str, Any], config_dir: Path) -> UserSettings:
    """Reports every unknown key and wrong type in one error, so that one edit can fix them all."""
    values, problems = {}, []
    for key, value in document.items():
        setting = SETTINGS_BY_KEY.get(key)
        if setting is None:
            problems.append(f"there is no key {key}: did you mean {_closest_key(key)}?")
            continue
        try:
            value = setting.convert_toml(value)
        except UsageError as error:
            problems.append(str(error))
            continue
        if setting.is_path:
            value = os.path.normpath(config_dir / os.path.expanduser(value))
        values[setting.name] = value
    settings = UserSettings(**values, given=frozenset(values), names=KEY_NAMES)
    problems += _find_conflicts(settings, document)
    if len(problems) > 1:
        raise UsageError("\n  ".join([f"there are {len(problems)} problems:", *problems]))
    if problems:
        raise UsageError(problems[0])
    return settings


def _find_conflicts(settings: UserSettings, document: Mapping[str, Any]) -> Iterator[str]:
    for variable in settings.env:
        if not variable or "=" in variable:
            yield f"job.env has {variable!r}, which is not a valid name for a variable"
    finds_peers = "rendezvous.endpoints" in document or settings.rdzv_backend == "kubernetes"
    if str(settings.nnodes) not in ("1", "1:1") and not finds_peers:
        yield "a job of several nodes needs rendezvous.endpoints"
    entrypoints = sum(key in document for key in _ENTRYPOINT_KEYS)
    has_arguments = "job.args" in document or "job.options" in document
    if entrypoints > 1 or (has_arguments and not entrypoints):
        yield f"a job takes exactly one of {', '.join(_ENTRYPOINT_KEYS)}"


def _closest_key(key: str) -> str:
    """Guesses what an unknown key means. It may be in the wrong table, or named like its flag."""
    if similar := get_close_matches(key, SETTINGS_BY_KEY, n=1, cutoff=0.85):
        return similar[0]
    keys_by_name = {setting.name: known for known, setting in SETTINGS_BY_KEY.items()}
    keys_by_name |= {known.partition(".")[2]: known for known in SETTINGS_BY_KEY}
    name = key.rpartition(".")[2].replace("-", "_").lower()
    return keys_by_name[get_close_matches(name, keys_by_name, n=1, cutoff=0)[0]]


def _with_service_defaults(
    settings: UserSettings, path: Path, env: Mapping[str, str]
) -> UserSettings:
    """Fills in the settings whose defaults differ from those of the command line."""
    directory = settings.directory or str(path.parent)
    if not (os.path.isdir(directory) and os.access(directory, os.X_OK)):
        raise UsageError(f"job.directory: there is no directory {directory} that this user may use")
    settings = replace(settings, directory=directory, is_service=True)
    if settings.python and "/" in settings.python:  # a bare name is looked up in PATH
        settings = replace(settings, python=str(path.parent / os.path.expanduser(settings.python)))
    python = settings.python or {**env, **settings.env}.get("PYTHON_EXEC")
    search_path = interpreter.path_with_interpreter(
        str(python) if python else None, env.get("PATH", os.defpath), bool(settings.program)
    )
    settings = replace(settings, env={"PATH": search_path, **settings.env})
    if settings.state_dir is None:
        state_dir = env.get("STATE_DIRECTORY", "").split(":")[0]  # set by systemd
        state_dir = state_dir or str(registry.default_state_dir(path.stem, str(path)))
        settings = replace(settings, state_dir=state_dir)
    installed_secret = path.with_name(secret_file.SERVICE_SECRET_NAME)
    if os.path.lexists(installed_secret) and not (settings.insecure or settings.secret_file):
        settings = replace(settings, secret_file=str(installed_secret))
    if "rdzv_endpoint" in settings.given and "rdzv_backend" not in settings.given:
        settings = replace(settings, rdzv_backend="c10d")
    if settings.join_timeout is None:
        settings = replace(settings, join_timeout=_JOIN_TIMEOUT_S)
    # Workers' output reaches the system journal only for `console_ranks`, and then with a prefix.
    if settings.local_ranks_filter:
        return replace(settings, tee="3")
    return replace(settings, redirects="3")


def _check_timeouts(rendezvous: RendezvousSpec) -> None:
    assert rendezvous.health is not None
    seconds = {
        "health.hang_timeout": rendezvous.health.hang_timeout_s,
        "health.start_timeout": rendezvous.health.start_timeout_s,
        "rendezvous.join_timeout": rendezvous.join_timeout_s,
        "rendezvous.node_timeout": rendezvous.settings.node_timeout,
        "rendezvous.last_call_timeout": rendezvous.last_call_s,
    }

    def require_order(shorter: str, longer: str, otherwise: str) -> None:
        first_s, second_s = seconds[shorter], seconds[longer]
        if first_s is not None and second_s is not None and first_s > second_s:
            raise UsageError(
                f"{shorter} ({first_s:g} s) is above {longer} ({second_s:g} s), "
                f"so {otherwise}: lower the first or raise the second"
            )

    require_order(
        "health.hang_timeout", "health.start_timeout", "start-up would get less time than a step"
    )
    if rendezvous.is_standalone:
        return
    require_order(
        "rendezvous.node_timeout", "health.hang_timeout", "a lost node would look like a hang"
    )
    require_order(
        "rendezvous.node_timeout",
        "rendezvous.join_timeout",
        "the job would give up before it knew which node is missing",
    )
    require_order(
        "rendezvous.last_call_timeout", "rendezvous.join_timeout", "the job would never start"
    )


def _job_digest(document: Mapping[str, Any], directory: str) -> str:
    """Returns the digest that identifies a service's job.

    This is a stored format: with another digest, a service would run a finished job again.
    """
    identity = sorted((key, document[key]) for key in _JOB_IDENTITY_KEYS if key in document)
    return hashlib.sha256(json.dumps([identity, directory]).encode()).hexdigest()[:16]
