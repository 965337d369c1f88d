"""Selects and runs the subcommand of `elasticd`."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from elasticd import __version__
from elasticd.agent.core.model.job import EXIT_STOPPED, EXIT_USAGE
from elasticd.cli import startup
from elasticd.config import flags, secret_file
from elasticd.config.external_launchers.refusal import refuse_nested_launcher
from elasticd.config.job import build_config
from elasticd.config.settings import UserSettings
from elasticd.errors import UsageError
from elasticd.text import escape_controls, escape_unencodable_stdout

if TYPE_CHECKING:
    from elasticd.launchers.base import Launcher

_HELP = """\
usage: elasticd COMMAND ...

  run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]   supervise a job, in place of torchrun
  serve --config FILE [--check]                  supervise a job as a service, from a TOML file
  install-service                                install the systemd units
  demo                                           train a small model through faults
  --version

Each command has a --help. Use elasticctl to inspect and control a running job."""


def main(argv: Sequence[str] | None = None) -> int:
    _open_missing_std_fds()
    escape_unencodable_stdout()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        print(f"elasticd: {escape_controls(str(error))}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _open_missing_std_fds() -> None:
    """Opens /dev/null for each closed standard stream.

    After `2>&-`, the next socket would otherwise become stderr, here and in every child.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _dispatch(words: list[str]) -> int:
    # Subcommands are imported on demand, so that help and usage errors appear without delay.
    match words:
        case ["run", *rest]:
            return _run(rest)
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


def _run(words: list[str]) -> int:
    settings = flags.parse_flags(words, os.environ)
    if settings.help:
        print(flags.format_help(), end="")
        return 0
    if not (settings.script or settings.module or settings.function or settings.program):
        raise UsageError("name the script to run: elasticd run [OPTIONS] SCRIPT [ARGS...]")
    refuse_nested_launcher(settings, os.environ, words)
    from elasticd.launchers.detect import detect_launcher

    launcher = detect_launcher(os.environ)

    def run() -> int:
        # The launcher may have other processes to tell the status.
        with contextlib.suppress(startup.StoppedEarly):
            return _run_agent(settings, launcher)
        return EXIT_STOPPED

    return launcher.run_agent(settings, run)


def _run_agent(settings: UserSettings, launcher: "Launcher") -> int:
    config = build_config(launcher.with_defaults(settings), os.environ)
    if settings.dry_run:
        from elasticd.cli import dry_run

        secret_file.check(config.job.rendezvous, config.names)
        print(escape_controls("\n".join(dry_run.describe_launch(config))))
        return 0
    from elasticd.cli import run

    return run.run_job(config, launcher)


def _serve(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="elasticd serve",
        description="Run the configured job. Without a job, monitor the node's health. SIGHUP "
        "reloads the config, and SIGTERM drains the node.",
    )
    parser.add_argument(
        "--config", type=Path, required=True, metavar="FILE", help="The config file, in TOML."
    )
    parser.add_argument("--check", action="store_true", help="Validate the file, and run nothing.")
    args = parser.parse_args(words)
    if not args.check:
        from elasticd.daemon import service

        startup.exit_if_stopped()
        return service.serve(args.config.absolute())
    from elasticd.config import toml_file
    from elasticd.launchers.detect import detect_launcher

    with_defaults = detect_launcher(os.environ).with_defaults
    name = toml_file.load_and_check_secret(args.config, os.environ, with_defaults).job.name
    job = f"the job is {name}" if name else "it has no job"
    print(escape_controls(f"{args.config} is valid: {job}"))
    return 0
