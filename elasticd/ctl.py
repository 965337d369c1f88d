"""The `elasticctl` command."""

import argparse
import json
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from elasticd import __version__, client
from elasticd.narrate import narrate
from elasticd.steer import steer
from elasticd.text import printable

Args = argparse.Namespace

_FOLLOW_S = 0.5


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv, Args(state_dir=None, json=False))
    try:
        args.verb(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except (client.ClientError, OSError) as error:
        print(f"elasticctl: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    # These are accepted before the verb and after it.
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument(
        "--state-dir", type=Path, metavar="DIR", help="the daemon's, if several are running"
    )
    common.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser = argparse.ArgumentParser(
        prog="elasticctl", description="Shows and steers a job under elasticd.", parents=[common]
    )
    parser.add_argument("--version", action="version", version=f"elasticctl {__version__}")
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def add(verb: Callable[[Args], None]) -> Callable[..., object]:
        name, about = verb.__name__[1:], verb.__doc__
        one = verbs.add_parser(name, help=about, description=about, parents=[common])
        one.set_defaults(verb=verb)
        return one.add_argument

    add(_status)
    add(_events)
    add(_why)
    option = add(_logs)
    option("--rank", type=int, help="default: all")
    option("--generation", type=int, help="default: the newest")
    option("-n", "--lines", type=int, default=20, help="of each stream (default: 20)")
    option("-f", "--follow", action="store_true", help="go on until the daemon exits")
    add(_stacks)("--saved", action="store_true", help="those of the last hang")
    add(_diagnose)("file", metavar="FILE", help="plain or gzipped; - for the standard input")
    option = add(_quarantine)
    option("node", nargs="?", metavar="NODE", help="default: this one")
    option("--reason", default="an operator has said so", help="shown in the status")
    add(_release)("node", nargs="?", metavar="NODE", help="default: this one")
    add(_force)
    for verb in (_checkpoint, _drain, _pause, _resume, _restart, _stop):
        option = add(verb)
        help = "to wait until it is done; 0 only gives the order (default: 900)"
        option("--timeout", type=float, default=900, metavar="SECONDS", help=help)
        if verb is _drain:
            option("node", nargs="?", metavar="NODE", help="default: this one")
    option = add(_checkpoints)
    option("directory", nargs="?", metavar="DIR", help="default: the job's")
    option("--step", type=int, help="default: all, or the newest good one to export")
    option("--verify", action="store_true", help="read every file; exit with 1 if one is damaged")
    option("--export", metavar="FILE", help="write one object's tensors, whole, as safetensors")
    option("--object", default="model", metavar="NAME", help="the one to export (default: model)")
    return parser


def _status(args: Args) -> None:
    """The job, its newest checkpoint and its workers."""
    status = client.status(client.locate(args.state_dir))
    if args.json:
        print(json.dumps(status))
    else:
        from elasticd.status_table import print_status  # rich is slow to import

        print_status(status)


def _events(args: Args) -> None:
    """What has happened, oldest first. Also works after the daemon has exited."""
    for entry in client.events(client.locate(args.state_dir)):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"]))
        _show(args, entry, [f"{when}  {narrate(entry)}"])


def _why(args: Args) -> None:
    """The last incident: culprit, evidence, action and cost. Also after the daemon has exited."""
    from elasticd import explain

    incident = explain.last_incident(client.events(client.locate(args.state_dir)))
    _show(args, incident, explain.why(incident) if incident else ["There has been no incident."])


def _logs(args: Args) -> None:
    """The workers' output, from all nodes; after the daemon has exited, from this one."""
    home, ends = client.locate(args.state_dir), dict[str, int]()
    question = {"rank": args.rank, "generation": args.generation, "lines": args.lines}
    while True:
        goes_on = args.follow and home.is_live()
        _, streams = client.gather(home, "logs", question)
        if not (streams or args.follow):
            raise client.ClientError("there are no such logs: see --rank and --generation")
        for stream in streams:
            ends[stream["key"]] = stream["end"]
            for line in stream["text"].splitlines():
                entry = {"rank": stream["rank"], "stream": stream["stream"], "line": line}
                _show(args, entry, [f"[{stream['rank']}] {line}"])
        if not goes_on:
            return
        sys.stdout.flush()
        question["after"] = ends = dict(list(ends.items())[-8192:])
        time.sleep(_FOLLOW_S)


def _stacks(args: Args) -> None:
    """Where every rank is now. Equal stacks are grouped, and the odd one comes first."""
    from elasticd import explain

    topic = "saved_stacks" if args.saved else "stacks"
    silent, ranks = client.gather(client.locate(args.state_dir), topic, {})
    if not ranks:
        raise client.ClientError("no stacks were saved" if args.saved else "no worker is running")
    groups = explain.group_stacks(ranks)
    notes = [f"no answer from {', '.join(silent)}"] if silent else []
    _show(args, {"groups": groups, "silent_nodes": silent}, [*explain.stacks(groups), *notes])


def _diagnose(args: Args) -> None:
    """The root cause in any saved job or kernel log. It needs no daemon."""
    from elasticd import diagnose, explain

    found = diagnose.diagnose(args.file)
    xid = "" if found["xid"] is None else f" (Xid {found['xid']})"
    lines = [
        f"{found['cause'].replace('_', ' ')}{xid}; whose fault: {explain.WHOSE[found['blame']]}"
    ]
    _show(
        args, found, lines + ([f"line {found['line']}: {found['text']}"] if found["line"] else [])
    )


def _quarantine(args: Args) -> None:
    """Keep a node out of the job until it is released, also across its restarts."""
    order = {"node": args.node, "reason": args.reason}
    done = client.order(client.locate(args.state_dir), "quarantine", order)
    _show(args, done, [f"node {done['node']} is quarantined"])


def _release(args: Args) -> None:
    """End a quarantine. The node takes its self-test, and a fault that is still there shows."""
    done = client.order(client.locate(args.state_dir), "release", {"node": args.node})
    _show(args, done, [f"node {done['node']} is released"])


def _force(args: Args) -> None:
    """Go on without a majority. Only if the missing nodes are down: else two groups train."""
    done = client.order(client.locate(args.state_dir), "force", {})
    _show(args, done, ["this node now leads the job"])


def _checkpoint(args: Args) -> None:
    """Save the next step to disk."""
    _steer(args, "checkpoint", "step {step} is on disk")


def _drain(args: Args) -> None:
    """Have a node hand its shards over and exit with 75. The job goes on without losing a step."""
    _steer(args, "drain", "node {node} has left the job")


def _pause(args: Args) -> None:
    """Save, and stop the workers until `resume`. Their GPUs are free meanwhile."""
    _steer(args, "pause", "the job is paused")


def _resume(args: Args) -> None:
    """Go on after `pause`."""
    _steer(args, "resume", "the job is running")


def _restart(args: Args) -> None:
    """Start the workers anew, as after a change of the code. It costs no step and no budget."""
    _steer(args, "restart", "the job is running")


def _stop(args: Args) -> None:
    """Save, and have every node exit with 75. The same command line resumes the job."""
    _steer(args, "stop", "the job has stopped")


def _steer(args: Args, verb: str, outcome: str) -> None:
    done = steer(
        client.locate(args.state_dir), verb, {"node": vars(args).get("node")}, args.timeout
    )
    _show(args, done, [outcome.format(**done) if args.timeout else "the job has the order"])


def _checkpoints(args: Args) -> None:
    """List, verify or export the checkpoints on disk. Given a directory, it needs no daemon."""
    from elasticd import checkpoints

    directory = args.directory or checkpoints.directory_of(client.locate(args.state_dir))
    request = {key: vars(args)[key] for key in ("step", "verify", "export", "object")}
    entries = checkpoints.ask(request | {"directory": directory})
    lines = [*map(checkpoints.line, entries)] or [f"{directory} has no checkpoints"]
    _show(args, {"checkpoints": entries}, lines)
    if args.verify and (damaged := sum(bool(entry["problem"]) for entry in entries)):
        raise client.ClientError(f"{damaged} of {len(entries)} checkpoints cannot be restored")


def _show(args: Args, document: Any, lines: Iterable[str]) -> None:
    print(json.dumps(document) if args.json else printable("\n".join(lines)))
