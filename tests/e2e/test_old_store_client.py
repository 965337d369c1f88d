"""A job whose torch is too old for the agent's TCPStore. `make soak` runs a real torch 2.1."""

import sys

from tests.harness import free_port

# Opens the store's port as torch 2.1 does. Its first attempt fails, so the port is opened twice.
SERVES_THE_STORE = """
    import socket
    assert os.environ["TORCHELASTIC_USE_AGENT_STORE"] != "True"
    server = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
    note()
    os._exit(0 if ATTEMPT else 3)
"""


def test_rank_0_may_serve_the_store_at_a_start_and_a_restart(launcher, tmp_path):
    package = tmp_path / "packages" / "torch"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "version.py").write_text("__version__ = '2.1.2'\n")
    flags = ["--python", sys.executable, "--master-port", free_port(), "--max-restarts", 1]
    env = {"PYTHONPATH": str(package.parent)}
    launcher.start(*flags, launcher.script(SERVES_THE_STORE), env=env).wait()
    assert [note["attempt"] for note in launcher.notes()] == [0, 1]
