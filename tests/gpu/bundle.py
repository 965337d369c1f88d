"""Builds the wheels that the GPU checks need, and installs them on a host that has no network.

The bundle leaves out torch, which is gigabytes large. The checks use the host's own.
This module uses only the standard library, because it runs before anything is installed.
"""

import argparse
import configparser
import os
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
BUNDLE = ROOT / "gpu-bundle"
_ENVIRONMENT = ROOT / ".venv-gpu"
MAX_BYTES = 64 << 20
_TEST_REQUIREMENTS = ["hypothesis", "pytest", "pytest-timeout"]
_INSTALL_REQUIREMENTS = ["pip", "setuptools"]
# Lightning, and what it and DeepSpeed need. Their own requirements would bring torch.
_FRAMEWORKS = ["lightning", "lightning-utilities", "torchmetrics", "tqdm"]
_FRAMEWORKS += ["einops", "hjson", "msgpack", "ninja", "py-cpuinfo"]
_MEGATRON = ["--no-deps", "--python-version=3.12", "megatron-core==0.21.0"]  # as in the Makefile
# The wheels must run on glibc 2.28, as torch's do. pip matches only the tags that it is given.
_PLATFORM_TAGS = ["manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014"]
_PLATFORM_TAGS += ["manylinux_2_5", "manylinux1"]


def requirements():
    """Returns elasticd's requirements except torch, and those of the checks."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    lines = config["options"]["install_requires"].strip().splitlines()
    return [line for line in lines if not line.startswith("torch>=")] + _TEST_REQUIREMENTS


def build(python_version, machine):
    """Downloads the wheels for that Python and processor. Returns their size in bytes."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += [f"--python-version={python_version}"]
    download += [f"--platform={tag}_{machine}" for tag in _PLATFORM_TAGS]
    # pip evaluates markers for the Python that it runs on, and not for the GPU host's.
    wanted = [line.partition(";")[0] for line in requirements()] + _INSTALL_REQUIREMENTS
    with tempfile.TemporaryDirectory() as downloaded:
        download += ["--dest", downloaded]
        # DeepSpeed is published as source. Its wheel is pure Python, and compiles kernels on use.
        make_wheel = [sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", downloaded]
        for command in (
            [*download, *wanted],
            [*download, "--no-deps", *_FRAMEWORKS],
            [*download, *_MEGATRON],
            [*make_wheel, "--no-deps", "deepspeed"],
        ):
            if subprocess.run(command).returncode:
                sys.exit(f"pip could not download wheels for Python {python_version} on {machine}.")
        shutil.rmtree(BUNDLE, ignore_errors=True)
        shutil.copytree(downloaded, BUNDLE)
    return sum(wheel.stat().st_size for wheel in BUNDLE.iterdir())


def install():
    """Makes an environment that has this checkout, the bundle and this Python's own packages.

    pip takes a wheel from the bundle only where this Python lacks a suitable version, so the host's
    torch keeps the numpy that it came with. Returns the environment's interpreter.
    """
    pip_wheel = next(BUNDLE.glob("pip-*.whl"), None)
    if pip_wheel is None:
        sys.exit(
            f"{BUNDLE} has no wheels. Run `make gpu-bundle` on a host that has a network, and copy "
            "that directory here."
        )
    venv.create(_ENVIRONMENT, clear=True, symlinks=True)
    _share_packages()
    python = _ENVIRONMENT / "bin" / "python"
    pip = [python, pip_wheel / "pip", "--isolated", "install", "--quiet", "--no-warn-conflicts"]
    pip += ["--no-index", "--find-links", BUNDLE]
    without_config = {**os.environ, "PIP_CONFIG_FILE": os.devnull}
    without_torch = ["--no-deps", *_FRAMEWORKS, "deepspeed", "--editable", ROOT]
    for packages in (requirements(), without_torch):
        done = subprocess.run([*pip, *packages], env=without_config, capture_output=True, text=True)
        if done.returncode:
            target = f"GPU_PYTHON={sysconfig.get_python_version()} GPU_MACHINE={platform.machine()}"
            sys.exit(
                f"{done.stderr}\nThe wheels in {BUNDLE} could not be installed. Build them for "
                f"this host with `make gpu-bundle {target}`."
            )
    with zipfile.ZipFile(next(BUNDLE.glob("megatron_core-*.whl"))) as wheel:
        wheel.extractall(ROOT / ".megatron")
    return python


def _share_packages():
    """Lets the environment import this Python's packages, after its own.

    `--system-site-packages` would not do that if this Python is itself in a virtual environment.
    """
    shared = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        shared.insert(0, site.getusersitepackages())
    own = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": _ENVIRONMENT}))
    lines = [f"import site; site.addsitedir({directory!r})\n" for directory in shared]
    (own / "host_packages.pth").write_text("".join(lines))


def main():
    parser = argparse.ArgumentParser(description="Download the wheels that the GPU checks need.")
    parser.add_argument("python_version", help="the GPU host's, such as 3.12")
    parser.add_argument("machine", help="what `uname -m` prints on the GPU host")
    args = parser.parse_args()
    size = build(args.python_version, args.machine)
    print(f"{BUNDLE}: {size / 2**20:.1f} MiB, for Python {args.python_version} on {args.machine}")
    if size > MAX_BYTES:
        sys.exit(f"The bundle is over its limit of {MAX_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
