"""The guard leaves alone what the script has set up for signals."""

import sys

from tests.harness import run

SCRIPT = """
import faulthandler, os, signal
from elasticd.trainer.client.signal_guard import SignalGuard
faulthandler.register(signal.SIGUSR1)
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
_, wakeup_fd = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(wakeup_fd)
guard = SignalGuard(is_job_stopping=lambda: False)
guard.release()
for _ in range(2):
    signal.raise_signal(signal.SIGUSR1)
    signal.raise_signal(signal.SIGTERM)
    guard.restore()
assert signal.set_wakeup_fd(-1) == wakeup_fd
"""


def test_native_handlers_python_handlers_and_the_wakeup_file_stay():
    done = run(sys.executable, "-c", SCRIPT)
    assert (done.returncode, done.stdout) == (0, "handled\nhandled\n"), done.stderr
    assert done.stderr.count("Current thread") == 2
