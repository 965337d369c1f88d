"""The `elasticctl` command."""

import argparse
import json
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from elasticd import __version__, client
from elasticd.narrate import narrate
from elasticd.state_dir import StateDir
from elasticd.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv, argparse.Namespace(state_dir=None, json=False))
    try:
        args.verb(client.locate(args.state_dir), args.json)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except (client.ClientError, OSError) as error:
        print(f"elasticctl: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    # These are accepted before the verb and after it.
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument(
        "--state-dir", type=Path, metavar="DIR", help="the daemon's, if several are running"
    )
    common.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser = argparse.ArgumentParser(
        prog="elasticctl", description="Shows what a job under elasticd is doing.", parents=[common]
    )
    parser.add_argument("--version", action="version", version=f"elasticctl {__version__}")
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for name, verb in (("status", _status), ("events", _events), ("force", _force)):
        about = verb.__doc__
        verbs.add_parser(name, help=about, description=about, parents=[common]).set_defaults(
            verb=verb
        )
    return parser


def _status(home: StateDir, as_json: bool) -> None:
    """The job, its newest checkpoint and its workers."""
    status = client.status(home)
    if as_json:
        print(json.dumps(status))
    else:
        from elasticd.status_table import print_status  # rich is slow to import

        print_status(status)


def _events(home: StateDir, as_json: bool) -> None:
    """What has happened, oldest first. Also works after the daemon has exited."""
    for entry in client.events(home):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"]))
        print(json.dumps(entry) if as_json else f"{when}  {narrate(entry)}")


def _force(home: StateDir, as_json: bool) -> None:
    """Go on without a majority. Only if the missing nodes are down: else two groups train."""
    client.force(home)
    print(json.dumps({"forced": True}) if as_json else "this node now leads the job")
