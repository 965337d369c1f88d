"""Times `elasticctl status` from process start to exit, against an empty Python program."""

import json
import statistics
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from elasticd.state.directory import StateDir
from tests.harness import BIN, Launcher, run
from tests.statuses import large_status

RUNS = 21


def median_s(*argv: object) -> float:
    times = []
    for _ in range(RUNS):
        began = time.monotonic()
        run(*argv).check_returncode()
        times.append(time.monotonic() - began)
    return statistics.median(times)


class LargeJob(BaseHTTPRequestHandler):
    """A fake daemon for a job of 500 nodes, which rebuilds the status for each request."""

    def do_GET(self) -> None:
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(large_status(500)).encode())


def serve(state_dir: StateDir) -> None:
    listener = state_dir.listen()

    def answer() -> None:
        while True:
            with listener.accept()[0] as sock:
                LargeJob(sock, ("", 0), None)

    threading.Thread(target=answer, daemon=True).start()


def main() -> None:
    with tempfile.TemporaryDirectory() as name, Launcher(Path(name)) as launcher:
        agent = launcher.start(launcher.script("signal.pause()"), workers=2)
        agent.running()
        agent.warm()
        serve(large := StateDir(Path(name)))
        bare_s = median_s(sys.executable, "-c", "")
        print(f"{'python -c pass':<28}{bare_s:.3f} s")
        for title, state_dir in (("1 node", agent.home), ("500 nodes", large)):
            for flags in ([], ["--json"]):
                took_s = median_s(
                    BIN / "elasticctl", "--state-dir", state_dir.path, "status", *flags
                )
                print(f"{' '.join([title, *flags]):<28}{took_s:.3f} s  {took_s / bare_s:.1f} x")


if __name__ == "__main__":
    main()
