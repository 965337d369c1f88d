"""A virtual environment with small made-up packages, for tests of warm restarts."""

import os
import signal
import sysconfig
import textwrap
import venv
from pathlib import Path

from tests.harness import PRELUDE, ROOT


class Environment:
    def __init__(self, launcher, packages):
        self._launcher = launcher
        base = launcher.folder / "env"
        venv.create(base, symlinks=True)
        self._python = base / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", vars={"base": base}))
        for name, source in packages.items():
            self.install(name, source)

    def install(self, name, source):
        path = self.site / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    def add_test_packages(self):
        """Makes torch, elasticd and the other packages of the tests' own environment importable."""
        (self.site / "test-packages.pth").write_text(f"{sysconfig.get_path('purelib')}\n")
        (self.site / "elasticd").symlink_to(ROOT / "elasticd")

    def start(self, body, *flags, workers=2, max_restarts=9, env=None, opening=""):
        flags = ["--python", self._python, "--max-restarts", max_restarts, *flags]
        script = self._launcher.script(body, prelude=opening + PRELUDE)
        return self._launcher.start(*flags, script, workers=workers, env=env)

    def wait_until_warm(self, agent, left_out=None):
        """Waits until restarts are warm, and returns the node's restart status.

        A script that pauses between imports is preloaded in stages. Pass the last package that will
        be left out, to wait for the last stage.
        """
        if left_out:
            agent.status(lambda status: left_out in agent.node(status)["restart"]["left_out"])
        return agent.warm()


def restart(launcher, attempt=1, workers=2):
    """Kills a worker, and returns the notes of the workers that start next."""
    os.kill(launcher.notes(workers, attempt=attempt - 1)[0]["pid"], signal.SIGKILL)
    return launcher.notes(workers, attempt=attempt)
