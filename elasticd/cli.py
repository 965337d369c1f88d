"""The `elasticd` command."""

import os
import sys
from collections.abc import Sequence

from elasticd import __version__
from elasticd.agent.core.record import EXIT_USAGE
from elasticd.errors import UsageError
from elasticd.run_config import config_from
from elasticd.run_flags import Flags
from elasticd.text import printable

_HELP = """\
usage: elasticd COMMAND ...

  run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]   supervise a job, in place of torchrun
  demo                                           train a small model through faults
  --version

Each command has a --help. elasticctl shows what a running job is doing."""


def main(argv: Sequence[str] | None = None) -> int:
    _fill_standard_descriptors()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        print(f"elasticd: {printable(str(error))}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return 130


def _fill_standard_descriptors() -> None:
    """After `2>&-`, the next socket would become stderr, here and in every child."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _dispatch(words: list[str]) -> int:
    # The imports are late so that help and usage errors come at once.
    match words:
        case ["run", *rest]:
            config = config_from(Flags().parse(rest, os.environ), os.environ)
            from elasticd import daemon

            return daemon.run(config)
        case ["demo", *rest]:
            from elasticd import demo

            return demo.main(rest)
        case ["--version"]:
            print(f"elasticd {__version__}")
        case ["-h" | "--help" | "help"]:
            print(_HELP)
        case []:
            print(_HELP, file=sys.stderr)
            return EXIT_USAGE
        case _:
            raise UsageError(f"unknown command {words[0]}: use run or demo (see elasticd --help)")
    return 0
