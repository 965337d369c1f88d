"""Reduces a job's script and arguments to what all of its nodes must have in common."""

import contextlib
import hmac
import json
import os
import re
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.launch_command import LaunchCommand, ScriptOption
from elasticd.agent.core.model.settings import ANY_COMMAND
from elasticd.agent.rendezvous import script_digest
from elasticd.agent.spec import Entrypoint, EntrypointType, RendezvousSpec

_MAX_OPTIONS, _MAX_VALUE_CHARS = 1024, 256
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


def with_launch_command(
    cluster: RendezvousSpec, command: Entrypoint, directory: Path | None
) -> RendezvousSpec:
    """Returns the spec with the command and its digests. The spec must already have its secret.

    Only the digests reach the rendezvous store. They are keyed with the secret, so that a reader
    of the store cannot test guesses of a password in the arguments.
    """
    if cluster.is_standalone:
        return cluster
    if cluster.allows_different_commands:
        return replace(cluster, settings=replace(cluster.settings, command_digests=ANY_COMMAND))
    target, own_names = _portable_target(command), _node_name_pattern(cluster)
    literal = sorted(_parse_options(command.args), key=lambda option: option[0])
    general = [(name, [own_names.sub("<node>", v) for v in values]) for name, values in literal]
    general = [option for option in general if not _is_rank_option(cluster, *option)]
    # An argument such as `--log node1.log` matches another node's in its general form, and
    # `--server node1` in its literal form.
    digests = {_keyed_digest(cluster, [target, form]) for form in (literal, general)}
    options = []
    for name, values in literal[:_MAX_OPTIONS]:
        shown = _display_value(cluster, name, values)
        is_a_rank = _is_rank_option(cluster, name, values)
        options.append(
            ScriptOption(name, shown, "<node>" if is_a_rank else own_names.sub("<node>", shown))
        )
    script, contents = None, ""
    if command.kind is EntrypointType.SCRIPT:
        script = Path(directory or "", command.target).absolute()
        with contextlib.suppress(OSError):
            contents = script_digest.compute_digest(script)
    return replace(
        cluster,
        settings=replace(cluster.settings, command_digests=tuple(sorted(digests))),
        launch_command=LaunchCommand(target, tuple(options), contents),
        script_path=script,
    )


def _portable_target(command: Entrypoint) -> str:
    """Leaves out a file's folder, since each node may have its own copy."""
    if command.kind is EntrypointType.MODULE:
        return f"-m {command.target}"
    if command.kind is EntrypointType.FUNCTION:
        return command.target
    return os.path.basename(os.path.normpath(command.target))


def _parse_options(args: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields each option with its values, except for options that only name the node."""
    groups: list[tuple[str, list[str]]] = []
    takes_values = False
    for arg in args:
        if _FLAG.match(arg) or _ASSIGNMENT.match(arg):
            name, has_value, value = arg.partition("=")
            groups.append((name, [value] if has_value else []))
            takes_values = bool(_FLAG.match(arg))
        elif takes_values:
            groups[-1][1].append(arg)
        else:
            groups.append(("", [arg]))
    for name, values in groups:
        if _NODE_SPECIFIC_OPTION.fullmatch(re.sub(r"[-_+~]", "", name.lower())):
            yield from (("", [positional]) for positional in values[1:])
        else:
            yield name, values


def _is_rank_option(cluster: RendezvousSpec, name: str, values: list[str]) -> bool:
    """`--rank` is a node's rank in some scripts, and the size of a LoRA adapter in others."""
    if name.lstrip("-+") != "rank" or len(values) != 1:
        return False
    world_size = cluster.settings.max_nodes * cluster.settings.nproc_per_node
    return bool(re.fullmatch(r"[0-9]{1,9}", values[0])) and int(values[0]) < world_size


def _node_name_pattern(cluster: RendezvousSpec) -> re.Pattern[str]:
    """Returns a pattern that finds this node's names and address as whole words."""
    host = socket.gethostname()
    names = {cluster.node_name, host, host.partition(".")[0], cluster.local_addr or host}
    # A node that is named by a bare number would hide a difference in any numeric argument.
    longest_first = sorted((n for n in names if not n.isdigit()), key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
    return re.compile(rf"(?<![A-Za-z0-9])({alternatives})(?![A-Za-z0-9])")


def _display_value(cluster: RendezvousSpec, name: str, values: list[str]) -> str:
    """Returns the values as a refusal may print them."""
    text = " ".join(values)
    if text and (_CREDENTIAL_NAME.search(name) or _CREDENTIAL_VALUE.search(text)):
        return f"<hidden value {_keyed_digest(cluster, text)[:6]}>"
    if len(text) > _MAX_VALUE_CHARS:
        return f"<long value {_keyed_digest(cluster, text)[:6]}> {text[:_MAX_VALUE_CHARS]}"
    return text


def _keyed_digest(cluster: RendezvousSpec, value: object) -> str:
    data = json.dumps(["command", cluster.job_id, value]).encode()
    return hmac.digest(cluster.secret, data, "sha256").hex()[:16]
