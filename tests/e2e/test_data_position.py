"""Kills the examples of docs/how-to/data-position.md, and compares them with undisturbed runs."""

import os
import re
import shlex
import signal

import pytest

from tests.harness import ROOT

PAGE = (ROOT / "docs" / "how-to" / "data-position.md").read_text()
COMMANDS = {
    words[-2]: words
    for words in map(shlex.split, re.findall(r"(?m)^elasticd run (.* examples/.*)$", PAGE))
}
# An epoch has 10 steps. These are in the middle of one, just after that restart, and at its end.
KILLED_AFTER = (13, 14, 20)

# Runs an example as it is, with a snapshot at each step: first undisturbed, and then in another
# directory, where it is held at the steps after which it is to be killed.
OBSERVER = f"""
    import functools, hashlib, runpy
    import torch.distributed as dist
    from elasticd.trainer import Checkpointer
    _, example, directory = sys.argv
    Checkpointer.__init__ = functools.partialmethod(Checkpointer.__init__, snapshot_every=1)
    report = Checkpointer.step_done
    def step_done(checkpointer, step):
        parameters = sys._getframe(1).f_globals["model"].parameters()
        weights = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in parameters))
        report(checkpointer, step)
        note(run=run, step=step, weights=weights.hexdigest(), pid=os.getpid())
        if run == "killed" and step in {KILLED_AFTER}:
            until_file("never")
    Checkpointer.step_done = step_done
    dist.init_process_group("gloo")
    destroy = dist.destroy_process_group
    dist.init_process_group = dist.destroy_process_group = lambda *_: None
    for run in ["killed"] if ATTEMPT else ["undisturbed", "killed"]:
        sys.argv = [example, f"{{directory}}-{{run}}"]
        runpy.run_path(example, run_name="__main__")
    destroy()
"""


@pytest.mark.full
@pytest.mark.parametrize("example", ["distributed_sampler.py", "stateful_dataloader.py"])
def test_a_killed_example_has_the_weights_of_an_undisturbed_run_at_every_step(launcher, example):
    *flags, script, directory = COMMANDS[f"examples/{example}"]
    agent = launcher.start(*flags, launcher.script(OBSERVER), ROOT / script, directory)
    for attempt, step in enumerate(KILLED_AFTER):
        held = launcher.notes(2, run="killed", step=step)
        agent.status(lambda status, step=step: status["checkpoint"]["memory_step"] == step)
        os.kill(held[attempt % 2]["pid"], signal.SIGKILL)
    agent.wait()
    assert len(agent.events("generation")) == len(KILLED_AFTER) + 1
    undisturbed, killed = (
        [(note["step"], note["weights"]) for note in launcher.notes(rank=0, run=run)]
        for run in ("undisturbed", "killed")
    )
    assert len({weights for _, weights in undisturbed}) == 40
    assert killed == undisturbed
