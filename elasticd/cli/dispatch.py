"""The `elasticd` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from elasticd import __version__
from elasticd.agent.core.model.job import EXIT_USAGE
from elasticd.config import secret_file
from elasticd.config.flags import RunFlagParser
from elasticd.config.job import build_config
from elasticd.errors import UsageError
from elasticd.launchers import slurm, slurm_tasks
from elasticd.text import escape_controls, escape_unencodable_stdout

_HELP = """\
usage: elasticd COMMAND ...

  run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]   supervise a job, in place of torchrun
  serve --config FILE [--check]                  the same as a service, from a TOML file
  install-service                                install the units for systemd
  demo                                           train a small model through faults
  --version

Each command has a --help. elasticctl shows what a running job is doing."""


def main(argv: Sequence[str] | None = None) -> int:
    _open_missing_std_fds()
    escape_unencodable_stdout()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        print(f"elasticd: {escape_controls(str(error))}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return 130


def _open_missing_std_fds() -> None:
    """After `2>&-`, the next socket would become stderr, here and in every child."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _dispatch(words: list[str]) -> int:
    # The imports are late so that help and usage errors come at once.
    match words:
        case ["run", *rest]:
            return _run(RunFlagParser().parse(rest, os.environ))
        case ["serve", *rest]:
            return _serve(rest)
        case ["install-service", *rest]:
            from elasticd.cli import install_service

            install_service.main(rest)
        case ["demo", *rest]:
            from elasticd.cli import demo

            return demo.main(rest)
        case ["--version"]:
            print(f"elasticd {__version__}")
        case ["-h" | "--help" | "help"]:
            print(_HELP)
        case []:
            print(_HELP, file=sys.stderr)
            return EXIT_USAGE
        case _:
            raise UsageError(f"unknown command {words[0]}: see elasticd --help")
    return 0


def _run(args: argparse.Namespace) -> int:
    def as_agent() -> int:
        if step:
            slurm.apply_step_defaults(step, args)
        config = build_config(args, os.environ)
        if not args.dry_run:
            from elasticd.cli import run

            return run.run_job(config)
        from elasticd.cli import dry_run

        secret_file.check(config.job.rendezvous)
        print(escape_controls("\n".join(dry_run.describe_launch(config))))
        return 0

    step = None if args.standalone else slurm.detect_step(os.environ)
    if step is None:
        return as_agent()
    slurm.check_task_layout(step, args, os.environ)
    return slurm_tasks.run_in_first_task(step, as_agent)


def _serve(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="elasticd serve",
        description="Runs the configured job, and watches the node when there is none. SIGHUP "
        "reloads the config, and SIGTERM drains the node.",
    )
    parser.add_argument("--config", type=Path, required=True, metavar="FILE", help="in TOML")
    parser.add_argument("--check", action="store_true", help="only say whether the file is good")
    args = parser.parse_args(words)
    if not args.check:
        from elasticd.daemon import service

        return service.serve(args.config.absolute())
    from elasticd.config import toml_file

    name = toml_file.load_and_check_secret(args.config, os.environ).job.name
    print(
        escape_controls(
            f"{args.config} is good: {f'the job is {name}' if name else 'it has no job'}"
        )
    )
    return 0
