"""Reduces a job's script and arguments to what all of its nodes must have in common."""

import contextlib
import hmac
import json
import os
import re
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.launch_command import LaunchCommand, ScriptOption
from elasticd.agent.core.model.settings import ANY_COMMAND
from elasticd.agent.rendezvous import script_digest
from elasticd.agent.spec import Entrypoint, EntrypointType, RendezvousSpec

_MAX_OPTIONS = 1024
_MAX_VALUE_CHARS = 256
_FLAG = re.compile(r"--?[A-Za-z]")
_ASSIGNMENT = re.compile(r"[+~]*[A-Za-z_][\w./@-]*=")  # as in Hydra's trainer.max_steps=100
# Matched against a lower-case name without its dashes and underscores. A generic name such as
# `host` counts only at the top level or in a launcher's section: `db.host` names no node.
_NODE_SPECIFIC_OPTION = re.compile(
    r"""
    (.*\.)?(
        (node|machine|host|group|global|local|process)rank
      | (node|machine|host|process)(id|idx|index|name)
      | (node|machine|host|local|master|mainprocess)(addr|address|ip|host)
      | disturl | initmethod
    )
    | ((dist|distributed|ddp|launcher)\.)?(nr|node|host|addr|address|ip)
    | (dist|distributed|ddp|launcher)\.rank
    """,
    re.VERBOSE,
)
_CREDENTIAL_WORDS = r"(token|key|secret|passw(or)?d|pwd|credentials?|auth)(?![a-z])"
_CREDENTIAL_NAME = re.compile(_CREDENTIAL_WORDS, re.IGNORECASE)
_CREDENTIAL_VALUE = re.compile(rf"://\S*[@?]|{_CREDENTIAL_WORDS}\W*[=: ]", re.IGNORECASE)


class _Option(NamedTuple):
    name: str  # empty for a positional argument
    values: list[str]


def with_launch_command(
    spec: RendezvousSpec,
    entrypoint: Entrypoint,
    working_dir: Path | None,
    variables: Sequence[tuple[str, str]] = (),
) -> RendezvousSpec:
    """Returns the spec with the command and its digests. The spec must already have its secret.

    Only the digests reach the rendezvous backend. They are keyed with the secret, so that someone
    who reads the backend cannot test guesses of a password in the arguments. `variables` are
    compared like options.
    """
    if spec.is_standalone:
        return spec
    if spec.allows_different_commands:
        return replace(spec, settings=replace(spec.settings, command_digests=ANY_COMMAND))
    target = _portable_target(entrypoint)
    own_names = _node_name_pattern(spec)
    given = [*_parse_options(entrypoint.args), *(_Option(name, [text]) for name, text in variables)]
    literal = sorted(given, key=lambda option: option.name)
    general = [
        _Option(name, [own_names.sub("<node>", value) for value in values])
        for name, values in literal
    ]
    general = [option for option in general if not _is_rank_option(spec, option)]
    # An argument such as `--log node1.log` matches another node's in its general form, and
    # `--server node1` in its literal form.
    digests = {_keyed_digest(spec, [target, form]) for form in (literal, general)}
    options = []
    for option in literal[:_MAX_OPTIONS]:
        shown = _display_value(spec, option)
        masked = "<node>" if _is_rank_option(spec, option) else own_names.sub("<node>", shown)
        options.append(ScriptOption(option.name, shown, masked))
    script_path, contents_digest = None, ""
    if entrypoint.kind is EntrypointType.SCRIPT:
        script_path = Path(working_dir or "", entrypoint.target).absolute()
        with contextlib.suppress(OSError):
            contents_digest = script_digest.compute_digest(script_path)
    return replace(
        spec,
        settings=replace(spec.settings, command_digests=tuple(sorted(digests))),
        launch_command=LaunchCommand(target, tuple(options), contents_digest),
        script_path=script_path,
    )


def _portable_target(entrypoint: Entrypoint) -> str:
    """Returns the target without its directory, since each node may have its own copy."""
    if entrypoint.kind is EntrypointType.MODULE:
        return f"-m {entrypoint.target}"
    if entrypoint.kind is EntrypointType.FUNCTION:
        return entrypoint.target
    return os.path.basename(os.path.normpath(entrypoint.target))


def _parse_options(args: Sequence[str]) -> Iterator[_Option]:
    """Yields each option with its values, except for options that only name the node."""
    options: list[_Option] = []
    takes_values = False
    for arg in args:
        if _FLAG.match(arg) or _ASSIGNMENT.match(arg):
            name, has_value, value = arg.partition("=")
            options.append(_Option(name, [value] if has_value else []))
            takes_values = bool(_FLAG.match(arg))
        elif takes_values:
            options[-1].values.append(arg)
        else:
            options.append(_Option("", [arg]))
    for name, values in options:
        if _NODE_SPECIFIC_OPTION.fullmatch(re.sub(r"[-_+~]", "", name.lower())):
            yield from (_Option("", [positional]) for positional in values[1:])
        else:
            yield _Option(name, values)


def _is_rank_option(spec: RendezvousSpec, option: _Option) -> bool:
    """Returns whether this is a `--rank` whose value is a possible rank in this job.

    `--rank` is a node's rank in some scripts, and the size of a LoRA adapter in others.
    """
    name, values = option
    if name.lstrip("-+") != "rank" or len(values) != 1:
        return False
    world_size = spec.settings.max_nodes * spec.settings.nproc_per_node
    return bool(re.fullmatch(r"[0-9]{1,9}", values[0])) and int(values[0]) < world_size


def _node_name_pattern(spec: RendezvousSpec) -> re.Pattern[str]:
    """Returns a pattern that finds this node's names and address as whole words."""
    host = socket.gethostname()
    names = {spec.node_name, host, host.partition(".")[0], spec.local_addr or host}
    names.add(spec.failure_domain or host)
    # A node that is named by a bare number would hide a difference in any numeric argument.
    longest_first = sorted((n for n in names if not n.isdigit()), key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
    return re.compile(rf"(?<![A-Za-z0-9])({alternatives})(?![A-Za-z0-9])")


def _display_value(spec: RendezvousSpec, option: _Option) -> str:
    """Returns the values for an error message, with credentials hidden and long text cut off."""
    text = " ".join(option.values)
    if text and (_CREDENTIAL_NAME.search(option.name) or _CREDENTIAL_VALUE.search(text)):
        return f"<hidden value {_keyed_digest(spec, text)[:6]}>"
    if len(text) > _MAX_VALUE_CHARS:
        return f"<long value {_keyed_digest(spec, text)[:6]}> {text[:_MAX_VALUE_CHARS]}"
    return text


def _keyed_digest(spec: RendezvousSpec, value: object) -> str:
    data = json.dumps(["command", spec.job_id, value]).encode()
    return hmac.digest(spec.secret, data, "sha256").hex()[:16]
