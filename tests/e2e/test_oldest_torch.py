"""The agent and the library under the oldest torch that setup.cfg allows, and beside another."""

import configparser
import shutil
import sys
import sysconfig

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from tests.harness import BIN, JOBS, ROOT, need_program, run
from tests.restores.states import exact_form

pytestmark = pytest.mark.full

# Reads a checkpoint of regression.py with `load` and with DCP: CHECKPOINT, and the expected state.
READER = """
import sys, torch, torch.distributed.checkpoint as dcp
from elasticd.trainer import Interchangeable, load

expected = {key: value for key, value in torch.load(sys.argv[2]).items() if "weight" in str(key)}
ours, theirs = {}, {key: torch.zeros_like(value) for key, value in expected.items()}
load(sys.argv[1], {"model": Interchangeable(ours)})
dcp.load({"model": theirs}, checkpoint_id=sys.argv[1])
for found in (ours, theirs):
    assert expected and all(found[key].equal(value) for key, value in expected.items())
"""


def oldest_version():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    requirements = map(Requirement, config["options"]["install_requires"].strip().splitlines())
    (specifiers,) = [item.specifier for item in requirements if item.name == "torch"]
    (version,) = [Version(item.version) for item in specifiers if item.operator == ">="]
    return f"{version.major}.{version.minor}.{version.micro}"


def micromamba_command(folder, python_version, version):
    create = ["create", "--yes", "--root-prefix", folder, "--prefix", folder / "env"]
    packages = [f"python={python_version}", f"pytorch={version}=cpu_generic*"]
    channel = ["--override-channels", "--channel", "conda-forge"]
    return [need_program("micromamba"), *create, *channel, *packages]


def install_commands(folder, version):
    """PyPI has only a CUDA build, which takes five times the disk of conda-forge's CPU build."""
    prefix = folder / "env"
    if shutil.which("micromamba"):
        return [micromamba_command(folder, sysconfig.get_python_version(), version)]
    pip = [prefix / "bin" / "pip", "install", "--no-cache-dir", "--no-compile"]
    return [[sys.executable, "-m", "venv", prefix], [*pip, f"torch=={version}"]]


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    """An interpreter that has the oldest torch, and takes all else from this environment."""
    folder, version = tmp_path_factory.mktemp("oldest-torch"), oldest_version()
    try:
        for command in install_commands(folder, version):
            done = run(*command)
            assert done.returncode == 0, done.stdout + done.stderr
        site = sysconfig.get_path("purelib", vars={"base": folder / "env"})
        with open(f"{site}/shared.pth", "w") as file:
            file.write(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        python = folder / "env" / "bin" / "python"
        found = run(python, "-c", "import torch; print(torch.__version__)")
        assert found.stdout.strip().partition("+")[0] == version, found.stderr
        yield python
    finally:
        shutil.rmtree(folder)


def train(launcher, python, name, steps, **env):
    """Runs the agent and an FSDP2 job of two ranks, all under `python`."""
    job = [JOBS / "regression.py", name, steps, "hsdp"]
    env |= {"PYTHONDONTWRITEBYTECODE": ""}  # every process would otherwise compile torch
    return launcher.start(*job, workers=2, wrapper=[python], env=env).wait()


def test_a_job_survives_a_kill_and_resumes_from_disk(launcher, tmp_path, old_python):
    train(launcher, old_python, "undisturbed", 8)
    killed = train(launcher, old_python, "disturbed", 8, DIE_AT="4")
    assert [incident["cause"] for incident in killed.events("incident")] == ["crash"]
    assert killed.stdout.count("starts at step 0") == 2
    for rank in (0, 1):
        found, expected = (tmp_path / f"{name}.{rank}.pt" for name in ("disturbed", "undisturbed"))
        assert exact_form(torch.load(found)) == exact_form(torch.load(expected))

    # Each version then reads and continues what the other wrote.
    for step, python in ((8, BIN / "python"), (9, old_python)):
        checkpoint = tmp_path / "disturbed" / f"step-{step:08}"
        done = run(python, "-c", READER, checkpoint, tmp_path / "disturbed.0.pt")
        assert done.returncode == 0, done.stderr
        assert f"starts at step {step}" in train(launcher, python, "disturbed", step + 1).stdout


def test_the_unit_tests_of_what_differs_between_versions_pass(old_python):
    folder = ROOT / "tests" / "unit" / "trainer" / "checkpoint"
    files = [folder / "sharding" / "test_dtensor_layout.py", folder / "state" / "test_devices.py"]
    pytest_command = [old_python, "-m", "pytest", "-p", "no:cacheprovider"]
    done = run(*pytest_command, "-k", "shards or dtensors", *files, cwd=ROOT)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_a_job_whose_torch_is_newer_than_the_agents_may_use_its_new_requests(launcher, old_python):
    script = launcher.script("""
        import torch.distributed as dist
        store, _, _ = next(dist.rendezvous("env://"))
        store.set("key", "value")
        note(keys=store.list_keys())
    """)
    launcher.start("--python", BIN / "python", script, wrapper=[old_python]).wait()
    assert "key" in launcher.notes()[0]["keys"]
