"""The real frameworks are preloaded whole, and their warm workers know their ranks."""

import pytest

from tests import frameworks, tiny_models
from tests.warm import restart

LIGHTNING = """
    import {package}, torchmetrics.utilities.prints
    from lightning_utilities.core.rank_zero import rank_zero_only
    ranks = [rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank]
    note(pid=os.getpid(), ranks=ranks, variables=sorted(os.environ))
    signal.pause()
"""


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_lightning_is_preloaded_and_each_worker_has_its_rank(launcher, package):
    script = launcher.script(LIGHTNING.format(package=package))
    agent = launcher.start("--max-restarts", 1, script, workers=2)
    cold = launcher.notes(2)
    assert agent.warm()["left_out"] == {}
    warm = restart(launcher)
    assert [note["ranks"] for note in warm] == [[0, 0], [1, 1]]
    assert set(cold[0]["variables"]) <= set(warm[0]["variables"])
    assert agent.nth("generation", 2)["start"] == "warm"


def test_nothing_of_trls_script_is_left_out(launcher, tmp_path):
    command = ["-m", "trl.scripts.sft", "--model_name_or_path", tiny_models.make(tmp_path / "m")]
    command += ["--dataset_name", frameworks.make_dataset(tmp_path / "data", "sft")]
    command += ["--output_dir", "out", "--max_steps", 10**5, "--logging_steps", 1]
    command += ["--use_cpu", "--bf16", "false", "--max_length", 32]
    env = frameworks.offline_environment(tmp_path)
    agent = launcher.start("--profile", "huggingface", *command, workers=2, env=env)
    agent.until(lambda: agent.stdout.count("'loss'") > 30)
    assert agent.warm()["left_out"] == {}
