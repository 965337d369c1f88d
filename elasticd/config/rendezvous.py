"""Checks the flags that say how nodes meet, and reads them as torchrun does."""

import argparse
import re
import socket
import ssl
import uuid
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.spec import Endpoint, EtcdSpec, RendezvousSpec
from elasticd.config import secret_file
from elasticd.config.parsers import parse_address, parse_seconds
from elasticd.errors import UsageError

_BACKENDS = {"static": "static", "c10d": "c10d", "etcd": "etcd", "etcd-v3": "etcd"}
_DEFAULT_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379}
_SUPPORTED_KEYS = (
    *("join_timeout", "timeout", "last_call_timeout", "is_host", "discovery_file", "peer_port"),
    *("protocol", "ca_cert", "ssl_cert", "ssl_cert_key", "user", "password_file", "key_prefix"),
)
# torchrun's, for mechanisms that this protocol does not have.
_IGNORED_KEYS = (
    *("read_timeout", "close_timeout", "heartbeat_timeout", "keep_alive_interval"),
    *("keep_alive_max_attempt", "store_type", "use_libuv", "rank"),
)
_TRUE, _FALSE = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
MIN_NODE_TIMEOUT_S = 0.5


def build_rendezvous_spec(
    args: argparse.Namespace, env: Mapping[str, str], workers: int, stop_grace_s: float
) -> RendezvousSpec:
    nnodes = _parse_nnodes(args.nnodes)
    backend = _BACKENDS.get(args.rdzv_backend)
    if backend is None and not args.standalone:
        raise UsageError(f"--rdzv-backend takes static, c10d or etcd (v3), not {args.rdzv_backend}")
    if args.standalone and nnodes[1] > 1:
        raise UsageError(f"--standalone is for one node, and --nnodes is {args.nnodes}: drop one")
    if args.node_rank is not None and not 0 <= args.node_rank < nnodes[1] and backend == "static":
        raise UsageError(f"--node-rank {args.node_rank} is beyond --nnodes {args.nnodes}")
    if args.insecure and args.secret_file:
        raise UsageError("--insecure and --secret-file exclude each other: drop one")
    conf = parse_rdzv_conf(args.rdzv_conf)
    settings = JobSettings(
        nnodes=nnodes,
        node_sizes=_parse_node_sizes(args.node_sizes, nnodes),
        nproc_per_node=workers,
        max_restarts=args.max_restarts,
        node_timeout=parse_seconds(
            "--node-timeout", args.node_timeout, at_least=MIN_NODE_TIMEOUT_S
        ),
    )
    name = args.node_name or env.get("SLURMD_NODENAME") or socket.gethostname()
    if len(name) > 255 or not name.isprintable():
        raise UsageError("--node-name takes up to 255 printable characters")
    spec = RendezvousSpec(args.job_id or args.rdzv_id, name, settings, stop_grace_s=stop_grace_s)
    spec = replace(spec, join_timeout_s=_join_timeout_s(spec, conf))
    unplaced = backend == "static" and not args.rdzv_endpoint and args.master_port is None
    if args.standalone or (unplaced and nnodes[1] == 1):
        return replace(spec, job_id=str(uuid.uuid4()))
    # One node needs a rendezvous only if it may have spares.
    private = not args.rdzv_endpoint or args.rdzv_endpoint.endswith(":0")
    if nnodes[1] == 1 and (backend == "static" or (backend == "c10d" and private)):
        return spec
    assert backend is not None
    spec = replace(
        spec,
        settings=replace(settings, rdzv_backend=backend),
        node_rank=args.node_rank,
        local_addr=args.local_addr and parse_address("--local-addr", f"{args.local_addr}:0")[0],
        secret_file=Path(args.secret_file).absolute() if args.secret_file else None,
        insecure=args.insecure,
        allows_different_commands=args.allow_different_commands,
    )
    if backend != "static":
        return apply_rdzv_conf(spec, args.rdzv_endpoint, conf)
    if nnodes[0] != nnodes[1]:
        raise UsageError(f"--nnodes {args.nnodes} needs --rdzv-backend c10d or etcd")
    spec = apply_rdzv_conf(spec, static_endpoint(args), conf)
    first = not args.node_rank
    local_addr = spec.local_addr or (spec.endpoints[0][0] if first else None)
    return replace(spec, node_rank=args.node_rank or 0, is_host=first, local_addr=local_addr)


def static_endpoint(args: argparse.Namespace) -> str:
    port = _DEFAULT_PORTS["static"] if args.master_port is None else args.master_port
    if not 0 <= port <= 65535:
        raise UsageError(f"--master-port takes a port up to 65535, not {port}")
    return str(args.rdzv_endpoint or f"{args.master_addr}:{port}")


def parse_rdzv_conf(text: str) -> dict[str, str]:
    conf = {}
    for setting in filter(None, text.strip().split(",")):
        key, _, value = (part.strip() for part in setting.partition("="))
        if not value:
            raise UsageError(f"--rdzv-conf takes KEY=VALUE,...; not {setting!r}")
        if key not in (*_SUPPORTED_KEYS, *_IGNORED_KEYS):
            near = get_close_matches(key, _SUPPORTED_KEYS, n=1) or _SUPPORTED_KEYS
            raise UsageError(f"--rdzv-conf has no {key}: did you mean {' or '.join(near)}?")
        conf[key] = value
    return conf


def apply_rdzv_conf(
    spec: RendezvousSpec, endpoints: str, conf: Mapping[str, str]
) -> RendezvousSpec:
    is_etcd = spec.settings.rdzv_backend == "etcd"
    if is_etcd and "discovery_file" in conf:
        raise UsageError("--rdzv-conf discovery_file is for c10d: with etcd, drop it")
    last_call = conf.get("last_call_timeout", spec.last_call_s)
    return replace(
        spec,
        endpoints=_parse_endpoints(endpoints, _DEFAULT_PORTS[spec.settings.rdzv_backend]),
        is_host=parse_conf_bool(conf, "is_host"),
        discovery_file=Path(conf["discovery_file"]).absolute()
        if "discovery_file" in conf
        else None,
        peer_port=parse_address("--rdzv-conf peer_port", f"any:{conf.get('peer_port', 0)}")[1],
        join_timeout_s=_join_timeout_s(spec, conf),
        last_call_s=parse_seconds("--rdzv-conf last_call_timeout", last_call, at_least=0),
        etcd=_build_etcd_spec(conf, "https://" in endpoints.lower()) if is_etcd else EtcdSpec(),
    )


def parse_conf_bool(conf: Mapping[str, str], key: str) -> bool | None:
    """Returns None if the key is not given."""
    if key not in conf:
        return None
    if conf[key].lower() not in (*_TRUE, *_FALSE):
        raise UsageError(f"--rdzv-conf {key} takes true or false, not {conf[key]!r}")
    return conf[key].lower() in _TRUE


def _join_timeout_s(spec: RendezvousSpec, conf: Mapping[str, str]) -> float:
    given = conf.get("join_timeout", conf.get("timeout", spec.join_timeout_s))
    return parse_seconds("--rdzv-conf join_timeout", given, at_least=1)


def _parse_nnodes(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", text.strip())
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise UsageError(f"--nnodes takes N or MIN:MAX, from 1 up; not {text!r}")
    return int(found[1]), int(found[2] or found[1])


def _parse_node_sizes(text: str | None, nnodes: tuple[int, int]) -> tuple[int, ...]:
    items = [item.strip() for item in text.split(",")] if text else []
    if not all(item.isdecimal() and nnodes[0] <= int(item) <= nnodes[1] for item in items):
        raise UsageError(f"--node-sizes takes numbers within --nnodes, such as 2,4,8; not {text!r}")
    return tuple(sorted(set(map(int, items))))


def _parse_endpoints(text: str, default_port: int) -> tuple[Endpoint, ...]:
    endpoints = []
    for item in (text or "localhost").split(","):
        item = re.sub(r"^https?://|/$", "", item.strip(), flags=re.IGNORECASE)
        has_port = ":" in item and not item.endswith("]")
        endpoint = parse_address("--rdzv-endpoint", item if has_port else f"{item}:{default_port}")
        if not endpoint[1]:
            raise UsageError(f"--rdzv-endpoint {item}: several nodes need a port other than 0")
        endpoints.append(endpoint)
    return tuple(dict.fromkeys(endpoints))


def _build_etcd_spec(conf: Mapping[str, str], has_https_url: bool) -> EtcdSpec:
    from elasticd.agent.rendezvous.etcd_client import tls_context  # aiohttp is slow to import

    files = {key: conf.get(key) for key in ("ca_cert", "ssl_cert", "ssl_cert_key")}
    protocol = conf.get("protocol", "https" if has_https_url or any(files.values()) else "http")
    protocol = protocol.lower()
    if protocol not in ("http", "https"):
        raise UsageError(f"--rdzv-conf protocol takes http or https, not {protocol!r}")
    if ("user" in conf) != ("password_file" in conf):
        raise UsageError("--rdzv-conf takes user and password_file together")
    password = b""
    if "password_file" in conf:
        if protocol == "http" and "protocol" not in conf:
            raise UsageError(
                "the etcd password would cross the network unencrypted: use an https:// endpoint "
                'or --rdzv-conf ca_cert, or set --rdzv-conf protocol to "http" to accept that'
            )
        password = secret_file.read("--rdzv-conf password_file", conf["password_file"], 1)
    spec = EtcdSpec(
        tls=protocol == "https",
        user=conf.get("user"),
        password=password.decode(errors="replace"),
        key_prefix=conf.get("key_prefix", EtcdSpec.key_prefix),
        **files,
    )
    try:
        tls_context(spec)
    except OSError as error:
        given = ", ".join(f"{key}={path}" for key, path in files.items() if path)
        why = (
            "not a matching set of PEM files" if isinstance(error, ssl.SSLError) else error.strerror
        )
        raise UsageError(f"--rdzv-conf {given}: {why}") from None
    return spec
