"""A node's hardware, made to fail: a stand-in NVML library, a kernel log and an InfiniBand port."""

import os

from tests.harness import ROOT, need_program, replace_text, run

GPU_IS_LOST = 15


class Hardware:
    """Its GPUs are GPU-<name>0 and so on, at the PCI addresses 0000:3b:00 and up."""

    def __init__(self, parent, name, gpus=1, old_driver=False):
        self.folder = folder = parent / f"hardware.{name}"
        self._port = folder / "class" / "infiniband" / "mlx5_0" / "ports" / "1"
        self._port.mkdir(parents=True)
        source = ROOT / "tests" / "stand_in" / "nvml.c"
        flags = ["-shared", "-fPIC", *["-DOLD_DRIVER"] * old_driver]
        built = run(need_program("gcc"), *flags, "-o", folder / "libnvidia-ml.so.1", source)
        assert built.returncode == 0, built.stderr
        os.mkfifo(folder / "kmsg")
        (folder / "xids").touch()
        self.set(None, count=gpus)
        self.port("4: ACTIVE")
        self.flags = ["--kernel-log", folder / "kmsg"]
        self.env = {
            "LD_LIBRARY_PATH": str(folder),
            "STAND_IN_GPUS": str(folder),
            "ELASTICD_SYSFS": str(folder),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        }

    def set(self, gpu, **values):
        """For the driver as a whole, `gpu` is None."""
        for name, value in values.items():
            replace_text(self.folder / (name if gpu is None else f"{gpu}.{name}"), value)

    def mend(self):
        for path in self.folder.glob("[0-9].*"):
            path.unlink()
        self.port("4: ACTIVE")

    def xid(self, gpu, code):
        with (self.folder / "xids").open("a") as file:
            file.write(f"{gpu} {code}\n")

    def log(self, line, priority=4):
        with (self.folder / "kmsg").open("w") as file:
            file.write(f"{priority},1,1,-;{line}\n")

    def port(self, state):
        replace_text(self._port / "state", state)
