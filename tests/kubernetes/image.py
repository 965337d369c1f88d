"""A container image that runs this checkout, made without a registry or a builder.

The image has the Dockerfile's entry point and user, and almost no files. containerd mounts this
machine's libraries and interpreter into each container, so that a pod needs no hostPath volume.
"""

import hashlib
import json
import sys
import sysconfig
import tarfile
from pathlib import Path

from tests.harness import ROOT, need_program, run

IMAGE = "localhost/elasticd:test"
PAUSE_IMAGE = "localhost/pause:test"
_SITE_PACKAGES = f"/opt/venv/lib/python{sysconfig.get_python_version()}/site-packages"
MOUNTS = {
    "/usr": "/usr",
    sys.base_prefix: sys.base_prefix,
    _SITE_PACKAGES: sysconfig.get_path("purelib"),
    **{f"/opt/source/{name}": str(ROOT / name) for name in ("elasticd", "agent", "trainer")},
}
_CONFIGS = {
    IMAGE: {
        "Entrypoint": ["elasticd"],
        "User": "65532:65532",
        "WorkingDir": "/home/elasticd",
        # The pods of a test share the cores, so each takes one thread.
        "Env": ["PATH=/opt/venv/bin:/usr/bin", "PYTHONPATH=/opt/source", "OMP_NUM_THREADS=1"],
    },
    PAUSE_IMAGE: {"Entrypoint": ["/pause"]},
}


def write_archive(directory):
    """Writes both images in the format of `docker save`, and returns the file."""
    contents = directory / "archive"
    contents.mkdir()
    _write_files(directory / "layer")
    _pack(directory / "layer", contents / "layer.tar")
    digest = hashlib.sha256((contents / "layer.tar").read_bytes()).hexdigest()
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}"]}
    architecture = run("dpkg", "--print-architecture").stdout.strip()
    manifest = []
    for number, (name, config) in enumerate(_CONFIGS.items()):
        image = {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}
        (contents / f"{number}.json").write_text(json.dumps(image))
        manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": ["layer.tar"]})
    (contents / "manifest.json").write_text(json.dumps(manifest))
    _pack(contents, directory / "images.tar")
    return directory / "images.tar"


def _write_files(root):
    programs = root / "opt" / "venv" / "bin"
    programs.mkdir(parents=True)
    for name in ("bin", "lib", "lib64", "sbin"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "etc").mkdir()
    (root / "etc" / "passwd").write_text("elasticd:x:65532:65532::/home/elasticd:/bin/sh\n")
    for name in ("home/elasticd", "tmp"):
        (root / name).mkdir(parents=True)
        (root / name).chmod(0o1777)
    interpreter = Path(sys.executable).resolve()
    (programs / "python").symlink_to(interpreter)
    (programs.parent / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\n")
    for name, package in {"elasticd": "cli", "elasticctl": "ctl"}.items():
        script = f"from elasticd.{package} import main\nraise SystemExit(main())\n"
        (programs / name).write_text(f"#!/opt/venv/bin/python\n{script}")
        (programs / name).chmod(0o755)
    (root / "pause.c").write_text("#include <unistd.h>\nint main(void) { for (;;) pause(); }\n")
    built = run(need_program("gcc"), "-static", "-o", root / "pause", root / "pause.c")
    assert built.returncode == 0, built.stderr


def _pack(directory, target):
    with tarfile.open(target, "w") as archive:
        for path in directory.iterdir():
            archive.add(path, path.name)
