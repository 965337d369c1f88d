"""What the guard changes for a script, its forks and its data loader, each in a real process."""

import signal
import sys
import textwrap

from tests.harness import run

PRELUDE = """
import multiprocessing, os, signal, subprocess, time
from elasticd.trainer.client.signal_guard import SignalGuard
"""


def run_script(body):
    script = PRELUDE + textwrap.dedent(body)
    return run(sys.executable, "-c", script, env={"ELASTICD_GENERATION": "1"})


def test_native_handlers_python_handlers_and_the_wakeup_file_stay():
    done = run_script("""
        import faulthandler
        faulthandler.register(signal.SIGUSR1, all_threads=False)  # an exiting thread can crash it
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        _, wakeup_fd = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup_fd)
        guard = SignalGuard(is_job_stopping=lambda: False)
        assert guard.delayed_signals() == []
        guard.release()
        for _ in range(2):
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)
            guard.restore()
        assert signal.set_wakeup_fd(-1) == wakeup_fd
    """)
    assert (done.returncode, done.stdout) == (0, "handled\nhandled\n"), done.stderr
    assert done.stderr.count("most recent call first") == 2


def test_a_later_handler_sees_the_default_action_and_the_guard_returns_after_it():
    done = run_script("""
        guard = SignalGuard(is_job_stopping=lambda: True)
        previous = signal.signal(signal.SIGTERM, lambda *_: None)
        assert previous is signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
        assert guard.delayed_signals() == [signal.SIGUSR1]
        signal.signal(signal.SIGTERM, previous)
        guard.install_handlers()
        signal.raise_signal(signal.SIGTERM)
        print("delayed", flush=True)
        guard.release()
        time.sleep(600)
    """)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGTERM, "delayed\n", "")


def test_a_fork_that_is_terminated_at_once_dies_and_the_worker_does_not():
    done = run_script("""
        SignalGuard(is_job_stopping=lambda: False).release()
        for _ in range(20):
            if not (child := os.fork()):
                time.sleep(10)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitpid(child, 0)[1] == signal.SIGTERM
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_data_loader_outlives_a_sigterm_unless_its_worker_sends_it():
    done = run_script("""
        import torch.utils.data

        class Items(torch.utils.data.IterableDataset):
            def __iter__(self):
                program = subprocess.Popen(["sleep", "600"])
                program.terminate()
                program.wait()
                while True:
                    yield os.getpid()

        def start_and_signal(**options):
            items = iter(torch.utils.data.DataLoader(Items(), None, num_workers=1, **options))
            subprocess.run(f"kill {next(items)}", shell=True, check=True)
            return items

        items = start_and_signal()
        for _ in range(10):  # more than the loader had prepared
            next(items)
        (loader,) = multiprocessing.active_children()
        loader.terminate()
        loader.join()
        assert loader.exitcode == 0

        read_fd, write_fd = os.pipe()
        own_handler = lambda *_: os.write(write_fd, b"x")
        items = start_and_signal(worker_init_fn=lambda _: signal.signal(15, own_handler))
        os.set_blocking(read_fd, False)
        with open(read_fd, "rb", buffering=0) as pipe:
            while not pipe.read(1):
                next(items)
        del items
    """)
    assert (done.returncode, done.stderr) == (0, "")
