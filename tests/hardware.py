"""Fake hardware that a test can break: an NVML library, a kernel log and an InfiniBand port."""

import os

from tests.harness import ROOT, need_program, replace_text, run

GPU_IS_LOST = 15


class Hardware:
    """The GPUs have the UUIDs GPU-<name>0 and up, and the PCI addresses 0000:3b:00 and up."""

    def __init__(self, parent, name, gpus=1, old_driver=False):
        self.directory = directory = parent / f"hardware.{name}"
        self._port = directory / "class" / "infiniband" / "mlx5_0" / "ports" / "1"
        self._port.mkdir(parents=True)
        source = ROOT / "tests" / "stand_in" / "nvml.c"
        flags = ["-shared", "-fPIC", *["-DOLD_DRIVER"] * old_driver]
        built = run(need_program("gcc"), *flags, "-o", directory / "libnvidia-ml.so.1", source)
        assert built.returncode == 0, built.stderr
        os.mkfifo(directory / "kmsg")
        (directory / "xids").touch()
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
        """Sets values of one GPU, or of the driver if `gpu` is None. nvml.c has the names."""
        for name, value in values.items():
            replace_text(self.directory / (name if gpu is None else f"{gpu}.{name}"), value)

    def repair(self):
        for path in self.directory.glob("[0-9].*"):
            path.unlink()
        self.port("4: ACTIVE")

    def xid(self, gpu, code):
        with (self.directory / "xids").open("a") as file:
            file.write(f"{gpu} {code}\n")

    def log(self, line, priority=4):
        with (self.directory / "kmsg").open("w") as file:
            file.write(f"{priority},1,1,-;{line}\n")

    def port(self, state):
        replace_text(self._port / "state", state)
