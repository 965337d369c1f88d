"""A restart runs the code that is on disk, and reports changed code in an event."""

import pytest

from tests.warm import Environment, restart


@pytest.mark.parametrize("flags", [[], ["--cold"]])
def test_changed_code_and_an_upgraded_package_are_one_event(launcher, tmp_path, flags):
    env = Environment(launcher, {})
    (tmp_path / "own.py").write_text("VALUE = 1")
    (env.site / "upgraded").mkdir()
    env.install("upgraded/__init__", "from upgraded.core import VALUE")
    env.install("upgraded/core", "VALUE = 1")
    script = """
        import gc, own, upgraded
        while gc.get_threshold()[0] > 10_000:  # until the imports have been reported
            time.sleep(0.01)
        note(pid=os.getpid(), values=[own.VALUE, upgraded.VALUE])
        signal.pause()
    """
    agent = env.start(script, *flags)
    launcher.notes(2)
    if not flags:
        agent.warm()
    (tmp_path / "own.py").write_text("VALUE = 22")
    env.install("upgraded/core", "VALUE = 33")
    assert [note["values"] for note in restart(launcher)] == [[22, 33]] * 2
    restart(launcher, attempt=2)
    [event] = agent.events("code_changed")
    files = [f"{tmp_path}/own.py", f"{env.site}/upgraded/core.py"]
    assert (event["generation"], event["files"], event["count"]) == (2, files, 2)
    agent.until(lambda: ", ".join(files) in agent.stderr)
    assert ", ".join(files) in agent.ctl("events")


@pytest.mark.full
def test_no_worker_keeps_its_process_once_an_installed_package_has_changed(launcher):
    env = Environment(launcher, {"library": "VALUE = 1"})
    env.add_test_packages()
    agent = env.start("""
        import library, torch.distributed as dist
        from elasticd.trainer import restartable

        @restartable
        def train():
            dist.init_process_group("gloo")
            dist.barrier()
            attempt = int(os.environ["ELASTICD_GENERATION"]) - 1
            note(pid=os.getpid(), value=library.VALUE, attempt=attempt)
            while True:
                dist.barrier()
                time.sleep(0.05)

        train()
    """)
    first = launcher.notes(2)
    agent.warm()
    assert restart(launcher)[1]["pid"] == first[1]["pid"]
    agent.nth("recovered", 1)
    env.install("library", "VALUE = 22")
    assert [note["value"] for note in restart(launcher, attempt=2)] == [22, 22]
    assert agent.nth("code_changed", 1)["files"] == [f"{env.site}/library.py"]
    assert f"rank 1: {env.site}/library.py has changed" in agent.ctl("why")
