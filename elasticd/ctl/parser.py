"""The command line of `elasticctl`."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from elasticd import __version__
from elasticd.ctl import client, commands
from elasticd.errors import UsageError
from elasticd.text import escape_controls, escape_unencodable_stdout

Args = argparse.Namespace

_COMPLETE_FILE = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}
_COMPLETE_DIR = {"bash": "_shtab_compgen_dirs", "zsh": "_files -/", "tcsh": "d"}


class _CtlArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("argument VERB: invalid choice"):
            given = message.split("'")[1] if "'" in message else ""
            near = get_close_matches(given, _command_names(), n=1)
            message = f"there is no verb {given}" + (f": did you mean {near[0]}?" if near else "")
        raise UsageError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    escape_unencodable_stdout()
    try:
        args = _build_parser().parse_args(argv, Args(state_dir=None, json=False))
        args.verb(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except (client.ClientError, OSError, UsageError) as error:
        print(f"elasticctl: {escape_controls(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def completion(args: Args) -> None:
    """Print a script that completes verbs and options in a shell."""
    import json

    import shtab

    script = shtab.complete(_build_parser(), args.shell)
    print(json.dumps({"shell": args.shell, "script": script}) if args.json else script)


def _command_names() -> list[str]:
    own = [
        name
        for name, f in vars(commands).items()
        if getattr(f, "__module__", "") == commands.__name__
    ]
    return [*(name for name in own if not name.startswith("_")), completion.__name__]


def _number_at_least(least: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < 1e9:
            raise argparse.ArgumentTypeError(f"it takes a number from {least:g} up, not {text}")
        return kind(text)

    return number


def _build_parser() -> argparse.ArgumentParser:
    # These are accepted before the verb and after it.
    common = _CtlArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    help = "the daemon's, if several are running"
    action = common.add_argument("--state-dir", type=Path, metavar="DIR", help=help)
    vars(action)["complete"] = _COMPLETE_DIR
    common.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser = _CtlArgumentParser(
        prog="elasticctl",
        description="Shows and steers a job under elasticd.",
        epilog="Each verb has a --help with examples.",
        parents=[common],
    )
    parser.add_argument("--version", action="version", version=f"elasticctl {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="VERB")

    def add(verb: Callable[[Args], None], *examples: str) -> Callable[..., None]:
        name, about = verb.__name__, verb.__doc__
        lines = (f"\n  elasticctl {name} {example}".rstrip() for example in examples or [""])
        one = subparsers.add_parser(
            name,
            help=about,
            description=about,
            epilog=f"examples:{''.join(lines)}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            parents=[common],
        )
        one.set_defaults(verb=verb)

        def option(*flags: str, **settings: Any) -> None:
            action = one.add_argument(*flags, **settings)
            if paths := {
                "FILE": _COMPLETE_FILE,
                "SCRIPT": _COMPLETE_FILE,
                "DIR": _COMPLETE_DIR,
            }.get(str(action.metavar)):
                vars(action)["complete"] = paths

        return option

    _add_monitoring_commands(add)
    _add_control_commands(add)
    _add_check_commands(add)
    option = add(
        completion, "bash > /etc/bash_completion.d/elasticctl", "zsh > ~/.zfunc/_elasticctl"
    )
    option("shell", choices=["bash", "zsh", "tcsh"])
    return parser


def _add_monitoring_commands(add: Callable[..., Callable[..., None]]) -> None:
    option = add(commands.status, "", "--json | jq .job.goodput")
    option("--all", action="store_true", help="list the healthy nodes of a large job too")
    option = add(commands.top, "", "--json --interval 10")
    seconds = {"type": _number_at_least(0.1, float), "metavar": "SECONDS"}
    option("--interval", default=1.0, help="between updates (default: 1)", **seconds)
    option("--count", type=_number_at_least(1, int), metavar="N", help="stop after so many")
    add(commands.events, "", """--json | jq 'select(.type == "incident")'""")
    add(commands.why, "", "--json | jq -r .node")
    option = add(commands.logs, "--rank 0 -f", "--generation 3 -n 200")
    option("--rank", type=int, help="default: all")
    option("--generation", type=int, help="default: the newest")
    option("-n", "--lines", type=int, default=20, help="of each stream (default: 20)")
    option("-f", "--follow", action="store_true", help="go on until the daemon exits")
    add(commands.stacks, "", "--saved")(
        "--saved", action="store_true", help="those of the last hang"
    )
    option = add(commands.report, "", "-o night.html")
    help = "or - for the standard output (default: elasticd-report.html)"
    option("-o", "--output", default="elasticd-report.html", metavar="FILE", help=help)


def _add_control_commands(add: Callable[..., Callable[..., None]]) -> None:
    node = {"nargs": "?", "metavar": "NODE", "help": "default: this one"}
    option = add(commands.quarantine, "gpu17 --reason 'its fan has failed'")
    option("node", **node)
    option("--reason", default="an operator has said so", help="shown in the status")
    option("--force", action="store_true", help="even if unsaved steps are lost")
    add(commands.release, "gpu17")("node", **node)
    add(commands.force)
    for verb in (
        commands.checkpoint,
        commands.drain,
        commands.pause,
        commands.resume,
        commands.restart,
        commands.stop,
    ):
        option = add(verb, "gpu17" if verb is commands.drain else "", "--timeout 0")
        help = "to wait until it is done; 0 only gives the order (default: 900)"
        option(
            "--timeout", type=_number_at_least(0, float), default=900, metavar="SECONDS", help=help
        )
        if verb is commands.checkpoint:
            option("--to", metavar="DIR", help="a new directory that all nodes share")
        elif verb is not commands.resume:
            option("--force", action="store_true", help="even if unsaved steps are lost")
        if verb is commands.drain:
            option("node", **node)


def _add_check_commands(add: Callable[..., Callable[..., None]]) -> None:
    option = add(commands.checkpoints, "--verify", "runs/a --export model.safetensors")
    option("directory", nargs="?", metavar="DIR", help="default: the job's")
    option("--step", type=int, help="default: all, or the newest good one to export")
    option("--verify", action="store_true", help="read every file; exit with 1 if one is damaged")
    option("--export", metavar="FILE", help="write one object's tensors, whole, as safetensors")
    option("--object", default="model", metavar="NAME", help="the one to export (default: model)")
    option = add(
        commands.doctor,
        "--config /etc/elasticd/elasticd.toml --checkpoint-dir /shared/runs/a",
        "-- --nnodes 4 --nproc-per-node 8 --rdzv-backend etcd --rdzv-endpoint etcd1",
    )
    option("--config", type=Path, metavar="FILE", help="check for this service's job")
    option("--checkpoint-dir", type=Path, metavar="DIR", help="where the job would save")
    option("flags", nargs="*", metavar="FLAG", help="after --, the options of `elasticd run`")
    add(commands.lint, "train.sbatch")("script", metavar="SCRIPT", help="- for the standard input")
    add(commands.exclude, "   # as in: sbatch $(elasticctl exclude) train.sbatch")
    option = add(commands.diagnose, "slurm-4242.out", "- < /var/log/kern.log")
    option("file", metavar="FILE", help="plain or gzipped; - for the standard input")
