"""The TOML file of `elasticd serve`. Each key stands for a flag, and is checked as that is."""

import argparse
import contextlib
import hashlib
import json
import os
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from elasticd.agent.core.model import replace
from elasticd.agent.spec import JobSpec
from elasticd.config import secret_file
from elasticd.config.flags import RunFlagParser
from elasticd.config.job import build_config
from elasticd.config.model import DaemonConfig
from elasticd.errors import UsageError
from elasticd.state import registry
from elasticd.text import detect_encoding

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
_MAX_BYTES = 1 << 20
_JOIN_TIMEOUT_S = 7 * 24 * 3600  # a service waits for its peers, where a shell would give up


@dataclass(frozen=True)
class _TomlType:
    description: str
    types: tuple[type, ...]
    item_types: tuple[type, ...] = ()  # of a list or a table

    def accepts(self, value: Any) -> bool:
        inner = value.values() if isinstance(value, dict) else value if self.item_types else [value]
        if type(value) not in self.types:
            return False
        return all(
            type(one) in (self.item_types or self.types) and "\0" not in str(one) for one in inner
        )


_TEXT = _TomlType("text in quotes", (str,))
_PATH = _TomlType("a path in quotes", (str,))
_INT = _TomlType("a whole number", (int,))
_SECONDS = _TomlType("seconds, as a number", (int, float))
_BOOL = _TomlType("true or false", (bool,))
_INT_OR_TEXT = _TomlType("a whole number, or text in quotes", (int, str))
_SCALAR_LIST = _TomlType('a list such as ["a", "b"]', (list,), (str, int, float))
_RULE_LIST = _TomlType('a list such as ["--resume ${checkpoint}"]', (list,), (str,))
_INT_LIST = _TomlType("a list of whole numbers", (list,), (int,))
_TABLE = _TomlType('a table such as { a = "b" }', (dict,), (str, int, float))
_OPTIONS = _TomlType("a table such as { max_iters = 100 }", (dict,), (str, int, float, bool))

# With the flag that it stands for, if that is not named like it.
_RDZV_CONF = "--rdzv-conf"
KEYS: dict[str, tuple[_TomlType, str | None]] = {
    "node.name": (_TEXT, "--node-name"),
    "node.rank": (_INT, "--node-rank"),
    "node.address": (_TEXT, "--local-addr"),
    "node.state_dir": (_PATH, None),
    "node.metrics_addr": (_TEXT, None),
    "node.snapshot_memory": (_INT_OR_TEXT, None),
    "node.replica_rate": (_INT_OR_TEXT, None),
    "node.max_log_size": (_INT_OR_TEXT, None),
    "node.kernel_log": (_PATH, None),
    "node.self_test": (_TEXT, None),
    "job.name": (_TEXT, "--rdzv-id"),
    "job.script": (_TEXT, ""),
    "job.module": (_TEXT, ""),
    "job.program": (_TEXT, ""),
    "job.function": (_TEXT, None),
    "job.args": (_SCALAR_LIST, ""),
    "job.options": (_OPTIONS, ""),
    "job.directory": (_PATH, ""),
    "job.env": (_TABLE, ""),
    "job.console_ranks": (_INT_LIST, "--local-ranks-filter"),
    "job.python": (_TEXT, None),
    "job.nproc_per_node": (_INT_OR_TEXT, None),
    "job.max_restarts": (_INT, None),
    "job.shutdown_timeout": (_SECONDS, None),
    "job.profile": (_TEXT, None),
    "job.checkpoint_dir": (_TEXT, None),
    "job.checkpoint_glob": (_TEXT, None),
    "job.checkpoint_marker": (_TEXT, None),
    "job.resume_add": (_RULE_LIST, None),
    "job.resume_drop": (_RULE_LIST, None),
    "job.last_step": (_INT, None),
    "job.fresh": (_BOOL, None),
    "job.allow_different_commands": (_BOOL, None),
    "job.role": (_TEXT, None),
    "job.cold": (_BOOL, None),
    "job.virtual_local_rank": (_BOOL, None),
    "rendezvous.backend": (_TEXT, "--rdzv-backend"),
    "rendezvous.endpoints": (_SCALAR_LIST, "--rdzv-endpoint"),
    "rendezvous.nnodes": (_INT_OR_TEXT, None),
    "rendezvous.node_sizes": (_INT_LIST, None),
    "rendezvous.node_timeout": (_SECONDS, None),
    "rendezvous.secret_file": (_PATH, None),
    "rendezvous.insecure": (_BOOL, None),
    "rendezvous.join_timeout": (_SECONDS, _RDZV_CONF),
    "rendezvous.last_call_timeout": (_SECONDS, _RDZV_CONF),
    "rendezvous.is_host": (_BOOL, _RDZV_CONF),
    "rendezvous.peer_port": (_INT, _RDZV_CONF),
    **{f"rendezvous.{key}": (_TEXT, _RDZV_CONF) for key in ("protocol", "user", "key_prefix")},
    **{
        f"rendezvous.{key}": (_PATH, _RDZV_CONF)
        for key in ("discovery_file", "ca_cert", "ssl_cert", "ssl_cert_key", "password_file")
    },
    "health.hang_timeout": (_SECONDS, None),
    "health.start_timeout": (_SECONDS, None),
    "health.probation": (_SECONDS, None),
    "health.stragglers": (_TEXT, None),
    "health.on_fault": (_TABLE, None),
    "health.on_incident": (_TEXT, None),
}
_ENTRYPOINT_KEYS = ("job.script", "job.module", "job.function", "job.program")
_CASE_INSENSITIVE_KEYS = ("job.profile", "rendezvous.backend", "health.stragglers")
# Another value for one of these makes it another job.
_JOB_IDENTITY_KEYS = (*_ENTRYPOINT_KEYS, "job.name", "job.args", "job.options")


def load(path: Path, env: Mapping[str, str]) -> DaemonConfig:
    """A config without a job has a command without a target."""
    with errors_as_toml_keys(path):
        values = _flatten(_read_toml(path))
        for key in _CASE_INSENSITIVE_KEYS:
            if isinstance(values.get(key), str):
                values[key] = values[key].lower()
        if problems := list(_find_problems(values)):
            raise UsageError("".join(f"\n  {p}" for p in problems) if problems[1:] else problems[0])
        folder = path.absolute().parent
        for key in values:
            if KEYS[key][0] is _PATH:
                values[key] = os.path.normpath(folder / os.path.expanduser(values[key]))
        installed_secret = folder / secret_file.SERVICE_SECRET_NAME
        if os.path.lexists(installed_secret) and not values.get("rendezvous.insecure"):
            values.setdefault("rendezvous.secret_file", str(installed_secret))
        directory = Path(values.get("job.directory", folder))
        if not (os.path.isdir(directory) and os.access(directory, os.X_OK)):
            raise UsageError(
                f"job.directory: there is no folder {directory} that this user may enter"
            )
        if "/" in values.get("job.python", ""):
            values["job.python"] = str(folder / os.path.expanduser(values["job.python"]))
        if "node.state_dir" not in values:
            given = env.get("STATE_DIRECTORY", "").split(":")[0]
            values["node.state_dir"] = given or registry.default_state_dir(
                path.stem, str(path.absolute())
            )
        variables = {name: str(value) for name, value in values.get("job.env", {}).items()}
        config = build_config(_to_namespace(values), {**env, **variables}, directory)
        _check_timeouts(config.job)
    of_job = sorted((key, value) for key, value in values.items() if key in _JOB_IDENTITY_KEYS)
    digest = hashlib.sha256(json.dumps([of_job, str(directory)]).encode()).hexdigest()[:16]
    return replace(config, job_digest=digest)


def load_and_check_secret(path: Path, env: Mapping[str, str]) -> DaemonConfig:
    """Like `load`, and also refuses a secret file that the job would refuse."""
    config = load(path, env)
    with errors_as_toml_keys(path):
        secret_file.check(config.job.rendezvous)
    return config


@contextlib.contextmanager
def errors_as_toml_keys(path: Path) -> Iterator[None]:
    """Errors within speak of keys, where they would of flags."""
    try:
        yield
    except UsageError as error:
        keys = {_flag_for_key(key): key for key in KEYS}
        text = re.sub(rf"{_RDZV_CONF} (\w+)", _rdzv_conf_to_key, str(error))
        text = re.sub(r"--[a-z-]+", lambda flag: keys.get(flag[0], flag[0]), text)
        raise UsageError(f"{path}:{'' if text.startswith(chr(10)) else ' '}{text}") from None


def _rdzv_conf_to_key(found: re.Match[str]) -> str:
    return key if (key := f"rendezvous.{found[1]}") in KEYS else f"rendezvous {found[1]}"


def _flag_for_key(key: str) -> str:
    flag = KEYS[key][1]
    return "--" + key.partition(".")[2].replace("_", "-") if flag is None else flag


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise UsageError("it is over 1 MiB, and so is hardly a config")
        text = re.sub("\r\n?", "\n", data.decode(detect_encoding(data)))
        return tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"cannot read it ({error.strerror})") from None
    except UnicodeError:
        raise UsageError("it is not text in UTF-8: save it as that") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"it is not TOML: {error}{_pasting_hint(text)}") from None


def _pasting_hint(text: str) -> str:
    """Names what a web page or a word processor may have left in a file that does not parse."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("```"):
            return f". Line {number} is a Markdown fence: delete it"
        if found := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", line.partition("#")[0]):
            return f". Line {number} has a {unicodedata.name(found[0]).lower()}: type it again"
    return ""


def _flatten(document: dict[str, Any]) -> dict[str, Any]:
    if not document:  # as a failed export leaves it, and a reload would then stop the job
        raise UsageError(f"it is empty: a config without a job has at least `format = {FORMAT}`")
    if (given := document.pop("format", FORMAT)) != FORMAT:
        quotes = ", without quotes" if isinstance(given, str) else ""
        raise UsageError(
            f"format = {given!r} is unknown: this release reads `format = {FORMAT}`{quotes}"
        )
    values: dict[str, Any] = {}
    for name, content in document.items():
        if isinstance(content, dict):
            values |= {f"{name}.{key}": value for key, value in content.items()}
        else:
            values[name] = content
    return values


def _find_problems(values: dict[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if key not in KEYS:
            yield f"there is no key {key}: did you mean {_closest_key(key)}?"
        elif not KEYS[key][0].accepts(value):
            yield f"{key} takes {KEYS[key][0].description}, not {str(value)[:60]!r}"
        elif value == "":
            yield f"{key} is empty: give it a value, or leave it out"
        elif _flag_for_key(key) == _RDZV_CONF and "," in str(value):
            yield f"{key} cannot have a comma in it"
        elif key == "job.env" and any(not name or set(name) & set("=\0") for name in value):
            yield "job.env has a name that no variable can have"
    if values.get("health.stragglers", "off") not in ("off", "report", "replace"):
        yield "health.stragglers takes off, report or replace"
    is_alone = str(values.get("rendezvous.nnodes", 1)) in ("1", "1:1")
    if not (is_alone or "rendezvous.endpoints" in values):
        yield "a job of several nodes needs rendezvous.endpoints"
    entries = sum(key in values for key in _ENTRYPOINT_KEYS)
    if entries > 1 or (values.keys() & {"job.args", "job.options"} and not entries):
        yield f"a job takes one of {', '.join(_ENTRYPOINT_KEYS)}"


def _closest_key(key: str) -> str:
    """It may be in the wrong table, or have its flag's name."""
    name = key.rpartition(".")[2].replace("-", "_").lower()
    names = {_flag_for_key(known)[2:].replace("-", "_"): known for known in KEYS}
    names |= {known.partition(".")[2]: known for known in KEYS}
    if near := get_close_matches(key, KEYS, n=1, cutoff=0.85):
        return near[0]
    return names[get_close_matches(name, names, n=1, cutoff=0)[0]]


def _to_namespace(values: dict[str, Any]) -> argparse.Namespace:
    flags = RunFlagParser()
    args, conf = flags.parser.parse_args([]), {"join_timeout": _JOIN_TIMEOUT_S}
    args.rdzv_backend = "c10d" if "rendezvous.endpoints" in values else args.rdzv_backend
    for key, value in values.items():
        flag, kind = _flag_for_key(key), KEYS[key][0]
        if flag == _RDZV_CONF:
            conf[key.partition(".")[2]] = value
        elif flag:
            if isinstance(value, dict):
                value = [f"{name}={item}" for name, item in value.items()]
            elif isinstance(value, list) and kind is not _RULE_LIST:
                value = ",".join(map(str, value))
            setattr(args, flags.actions[flag].dest, str(value) if kind is _INT_OR_TEXT else value)
    args.rdzv_conf = ",".join(f"{key}={value}" for key, value in conf.items())
    args.module, args.no_python = "job.module" in values, "job.program" in values
    args.training_script = next((values[key] for key in _ENTRYPOINT_KEYS if key in values), None)
    args.training_script_args = [str(word) for word in values.get("job.args", ())]
    args.training_script_args += [f"--{k}={v}" for k, v in values.get("job.options", {}).items()]
    # The journal gets the daemon's words, and a worker's only on request, with its rank.
    args.redirects, args.tee = ("0", "3") if args.local_ranks_filter else ("3", "0")
    return args


def _check_timeouts(spec: JobSpec) -> None:
    cluster, health = spec.rendezvous, spec.rendezvous.health
    assert health is not None
    hang = ("health.hang_timeout", health.hang_timeout_s)
    join = ("rendezvous.join_timeout", cluster.join_timeout_s)
    node = ("rendezvous.node_timeout", cluster.settings.node_timeout)
    rules = [
        (hang, ("health.start_timeout", health.start_timeout_s), "a start is slower than a step")
    ]
    if not cluster.is_standalone:
        rules += [
            (node, hang, "a lost node would be taken for a hang"),
            (node, join, "the job would give up before it knew who is missing"),
            (("rendezvous.last_call_timeout", cluster.last_call_s), join, "no job would form"),
        ]
    for (short, short_s), (long, long_s), why in rules:
        if short_s > long_s:
            raise UsageError(f"{short} ({short_s:g} s) is above {long} ({long_s:g} s): {why}")
