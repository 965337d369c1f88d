"""Real FUSE mounts for the tests."""

import contextlib
import os
import subprocess

from tests.harness import ROOT, need, need_program, run, wait_until

_DEBIAN_PYTHON = "/usr/bin/python3"


@contextlib.contextmanager
def mounted(kind, directory):
    """Yields `directory / "mount"`, whose files are in `directory / "source"` unless in a bucket.

    `kind` is `rclone-bucket`, `rclone-disk`, `bindfs`, `bindfs-as-NAME` for a bindfs that calls
    itself NAME, or a limitation of stand_in/limited_fuse.py.
    """
    need(os.access("/dev/fuse", os.R_OK | os.W_OK), "access to /dev/fuse")
    unmount = [need_program("fusermount3"), "-uz"]
    source, mount = directory / "source", directory / "mount"
    source.mkdir()
    mount.mkdir()
    # If this process is killed, the signal makes the driver unmount.
    argv = [need_program("setpriv"), "--pdeathsig", "TERM", *_command(kind, source), mount]
    driver = subprocess.Popen(argv)
    try:
        wait_until(lambda: mount.is_mount() or driver.poll() is not None, "the mount")
        need(mount.is_mount(), "the privilege to mount a FUSE file system")
        yield mount
    finally:
        driver.kill()  # first, so that a slow driver cannot mount afterwards
        driver.wait()
        run(*unmount, mount)


def _command(kind, source):
    if kind.startswith("rclone"):
        remote = ":memory:bucket" if kind == "rclone-bucket" else source
        return [need_program("rclone"), "mount", "--config", os.devnull, remote]
    if kind.startswith("bindfs"):
        name = kind.removeprefix("bindfs-as-")
        return [need_program("bindfs"), "-f", "--no-allow-other", "-o", f"subtype={name}", source]
    need(run(need_program(_DEBIAN_PYTHON), "-c", "import fusepy").returncode == 0, "python3-fusepy")
    return [_DEBIAN_PYTHON, ROOT / "tests/stand_in/limited_fuse.py", kind, source]
