"""Writes to a file everything that a worker can observe about how it was started."""

import atexit
import json
import multiprocessing
import os
import signal
import sys
import threading

import numpy

SEEN = {
    "argv": sys.argv,
    "orig_argv": sys.orig_argv[1:],
    "cwd": os.getcwd(),
    "path": list(sys.path),
    "env": dict(os.environ),
    "globals": sorted(globals()),
    "main": [
        __name__,
        __file__,
        __package__,
        __spec__ and __spec__.name,
        type(__loader__).__name__,
    ],
    "is_main": vars(sys.modules["__main__"]) is globals() is vars(sys.modules["__mp_main__"]),
    "unbuffered": sys.stdout.write_through,
    "stdin": os.readlink("/proc/self/fd/0"),
    "leads_session": os.getsid(0) == os.getpid(),
    "handlers": {int(number): str(signal.getsignal(number)) for number in signal.valid_signals()},
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "threads": threading.active_count(),
}


def square(number):
    return int(numpy.square(number))


def write():
    directory = os.environ["OBSERVATIONS"]
    name = f"{os.environ['TORCHELASTIC_RESTART_COUNT']}-{os.environ['RANK']}.json"
    with open(os.path.join(directory, name + ".tmp"), "w") as file:
        json.dump(SEEN, file)
    os.rename(file.name, os.path.join(directory, name))


if __name__ == "__main__":
    SEEN["error_directory_exists"] = os.path.isdir(
        os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"])
    )
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            SEEN[method] = pool.map(square, [2, 3])
    sys.stdout.write(f"apple from {os.environ['RANK']}\npear\n")
    sys.stderr.write(f"plum from {os.environ['RANK']}\n")
    atexit.register(write)
    if "HOLD" in os.environ and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        write()
        signal.pause()
