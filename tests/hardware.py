"""Fake hardware that a test can break: NVML, libcuda, a kernel log and an InfiniBand port."""

import functools
import os
import tempfile
from pathlib import Path

from tests.harness import ROOT, need_program, open_files, replace_text, run

GPU_IS_LOST = 15
BLOCKS = -1  # in place of a function's error
_SOURCES = {"libnvidia-ml.so.1": "nvml.c", "libcuda.so.1": "cuda.c"}


def gpu_uuid(name):
    """Returns the UUID of a GPU such as "a0", the first of node a."""
    return f"GPU-{ord(name[0]):02x}{int(name[1:]):02x}0000-0000-0000-0000-000000000000"


@functools.cache
def _compile(source):
    headers = Path("/usr/local").glob("cuda*/include")
    flags = ["-shared", "-fPIC", "-Werror", *(f"-I{directory}" for directory in headers)]
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "library.so")
        built = run(need_program("gcc"), *flags, "-o", library, ROOT / "tests/stand_in" / source)
        assert built.returncode == 0, built.stderr
        return library.read_bytes()


class Hardware:
    """The GPUs have the PCI addresses 0000:3b:00 and up. Names differ in their last letter.

    The libraries lack the functions in `missing`.
    """

    def __init__(self, parent, name, gpus=1, missing=()):
        self.directory = directory = parent / f"hardware.{name}"
        self._port = directory / "class" / "infiniband" / "mlx5_0" / "ports" / "1"
        self._port.mkdir(parents=True)
        for library, source in _SOURCES.items():
            code = _compile(source)
            for function in missing:
                code = code.replace(f"{function}\0".encode(), f"X{function[1:]}\0".encode())
            (directory / library).write_bytes(code)
        os.mkfifo(directory / "kmsg")
        for file in ("xids", "device"):
            (directory / file).touch()
        self.set(None, count=gpus)
        self.port("4: ACTIVE")
        self.flags = ["--kernel-log", directory / "kmsg"]
        self.env = {
            "LD_LIBRARY_PATH": str(directory),
            "STAND_IN_GPUS": str(directory),
            "ELASTICD_SYSFS": str(directory),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        }

    def set(self, gpu, **values):
        """Sets values of one GPU, or of the driver if `gpu` is None. stand_in/ has the names."""
        for name, value in values.items():
            replace_text(self.directory / (name if gpu is None else f"{gpu}.{name}"), value)

    def repair(self):
        for pattern in ("[0-9].*", "nvml*", "cu*"):
            for path in self.directory.glob(pattern):
                path.unlink()
        self.port("4: ACTIVE")

    def take_calls(self):
        """Returns the names of the functions that were called since the last use of this method."""
        path = self.directory / "calls"
        calls = path.read_text().split() if path.exists() else []
        path.write_text("")
        return calls

    def is_open_in(self, pid):
        """Returns whether a process has NVML initialized, which keeps a GPU from being reset."""
        return str(self.directory / "device") in open_files(pid).values()

    def xid(self, gpu, code):
        with (self.directory / "xids").open("a") as file:
            file.write(f"{gpu} {code}\n")

    def log(self, line, priority=4):
        with (self.directory / "kmsg").open("w") as file:
            file.write(f"{priority},1,1,-;{line}\n")

    def port(self, state):
        replace_text(self._port / "state", state)
