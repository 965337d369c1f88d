import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import Launcher

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def default_signals_for_children():
    """nohup and a script's `&` ignore these, which children would inherit. A handler they don't."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True, scope="session")
def private_config(tmp_path_factory):
    """Agents make their secret here, also those that a module's or the session's fixture starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Keeps the tests' daemons and the user's apart."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # each node takes all cores for its own


@pytest.fixture
def launcher(tmp_path):
    with Launcher(tmp_path) as launcher:
        yield launcher


@pytest.fixture(autouse=True)
def no_checkpointer_stays_open():
    """One that a test has left open would be the primary of the next test's."""
    yield
    if module := sys.modules.get("elasticd.trainer.checkpoint.checkpointer"):
        for checkpointer in list(module._open_checkpointers):
            checkpointer._release()
