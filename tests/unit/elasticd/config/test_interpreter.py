"""What follows from the job's interpreter: the server of its TCPStore, and a service's PATH."""

import sys

import pytest

from elasticd.agent.spec import WorkerStoreServer
from elasticd.config import interpreter, toml_file
from tests.harness import BIN
from tests.systemd import write_config


@pytest.mark.parametrize(
    ("line", "server"),
    [
        ("__version__ = '2.1.0a0+32f93b1'", WorkerStoreServer.RANK_0),
        ("__version__ = '2.3.1+cu121'", WorkerStoreServer.AGENT_TORCH),
        ('__version__: str = "2.100.0"', WorkerStoreServer.JOB_TORCH),
        ("__version__ = unknown()", WorkerStoreServer.AGENT_TORCH),
    ],
)
def test_the_version_of_the_jobs_torch_is_read_without_an_import(tmp_path, line, server):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit(1)")
    (tmp_path / "torch/version.py").write_text(f"__all__ = ['__version__']\n{line}\n")
    found = interpreter.find("--python", sys.executable, {"PYTHONPATH": str(tmp_path)})
    assert found == (sys.executable, server)


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({}, f"{BIN}:/bin"),
        ({"program": "true", "python": sys.executable}, f"{BIN}:/bin"),
        ({"program": "true"}, f"/bin:{BIN}"),
        ({"env": {"PATH": "/mine"}}, "/mine"),
    ],
)
def test_a_services_path_has_the_directory_of_the_interpreter(tmp_path, job, expected):
    config = toml_file.load(write_config(tmp_path / "a.toml", job=job), {"PATH": "/bin"})
    assert config.job.env["PATH"] == expected
