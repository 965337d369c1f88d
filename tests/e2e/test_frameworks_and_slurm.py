"""The launch scripts in examples/, and other trainers' checkpoints."""

import os
import shutil
import signal
import sys
import zipfile

import pytest

from tests.cluster import kill_worker
from tests.harness import (
    BIN,
    JOBS,
    PRELUDE,
    ROOT,
    Agent,
    free_port,
    read_lines,
    replace_text,
    wait_until,
)
from tests.slurm import Slurm

pytestmark = pytest.mark.full

MEGATRON = [
    *(JOBS / "megatron_like.py", "--global-batch-size", 16, "--save-interval", 20),
    *("--train-iters", 100, "--save", "checkpoints/sft", "--load", "checkpoints/sft", "--finetune"),
]


@pytest.fixture
def slurm(tmp_path):
    with Slurm(tmp_path) as slurm:
        yield slurm


@pytest.fixture
def base_model(tmp_path):
    """A base model whose step is higher than any that the run reaches."""
    directory = tmp_path / "checkpoints" / "sft"
    (shard := directory / "iter_0005000/mp_rank_00/model_optim_rng.pt").parent.mkdir(parents=True)
    with zipfile.ZipFile(shard, "w") as archive:
        archive.writestr("iteration", "5000")
    (directory / "latest_checkpointed_iteration.txt").write_text("5000")
    return directory


def starts(directory, count):
    def found():
        return [note for note in read_lines(directory / "notes.jsonl") if "resumed" in note]

    wait_until(lambda: len(found()) >= count, f"{count} starts")
    return found()[:count]


def test_bare_python_under_slurm_through_a_kill_and_a_time_limit(slurm, tmp_path):
    shutil.copy(JOBS / "bare_slurm.py", tmp_path / "train_dpo.py")
    job = slurm.submit_example("bare_slurm", CONDA_PREFIX=sys.prefix)
    rank_pairs = {(note["rank"], note["local"]) for note in starts(tmp_path, 4)}
    assert rank_pairs == {(0, 0), (1, 1), (2, 0), (3, 1)}
    agent = slurm.agent("n2")
    agent.status(lambda status: (status["checkpoint"]["memory_step"] or 0) > 2)
    kill_worker(agent)
    assert agent.nth("recovered", 1)["tier"] == "memory"
    assert [incident["ranks"] for incident in agent.events("incident")] == [[2]]

    slurm.run("scancel", "--signal=USR1", job)  # the signal reaches the workers too
    slurm.await_requeue(job)
    resumed = starts(tmp_path, 12)[8:]
    notes = read_lines(tmp_path / "notes.jsonl")
    last = [note["step"] for note in notes if "step" in note and note["attempt"] == 0][-1]
    assert {(n["attempt"], n["resumed"], n["total"]) for n in resumed} == {(1, last, 10 * last)}
    assert len(agent.events("incident")) == 1
    (tmp_path / "finish").touch()
    assert (slurm.await_end(job), agent.stderr.count("DONE")) == ("COMPLETED", 1)


def test_megatron_under_slurm_through_kills_and_a_requeue(slurm, base_model, tmp_path):
    shutil.copy(JOBS / "megatron_like.py", tmp_path / "pretrain_gpt.py")
    replace_text(tmp_path / "hold", 10)
    job = slurm.submit_example("megatron", GPUS_PER_NODE="2", TRAIN_ITERS="100")
    os.kill(starts(tmp_path, 4)[0]["pid"], signal.SIGKILL)  # before its first save
    starts(tmp_path, 8)
    replace_text(tmp_path / "hold", 50)
    agent = slurm.agent("n2")
    saved = agent.status(lambda s: s["checkpoint"]["durable_step"] == 40)["checkpoint"]
    assert (saved["path"], saved["unsaved_seconds"] >= 0) == (f"{base_model}/iter_0000040", True)
    kill_worker(agent)
    starts(tmp_path, 12)
    replace_text(tmp_path / "hold", 70)
    agent.until((base_model / "iter_0000060").exists)
    agent.status(lambda status: status["checkpoint"]["durable_step"] == 60)
    slurm.run("scontrol", "requeue", job)
    slurm.await_requeue(job)
    seen = [(note["resumed"], note["has_optim"]) for note in starts(tmp_path, 16)]
    assert seen == [(0, False)] * 8 + [(40, True)] * 4 + [(60, True)] * 4
    agent.status(lambda status: status["job"]["state"] == "running")
    agent.ctl("quarantine", "n1", "--force")
    agent.status(lambda status: status["job"]["world_size"] == 2)
    replace_text(tmp_path / "hold", 100)
    wait_until(lambda: slurm.show(job, "JobState") == "COMPLETED", "the end")
    log = (tmp_path / "train.log").read_text()
    assert "[n2:1]:resumed at 40" in log
    assert ("--exclude=n1" in log, agent.ctl("exclude")) == (True, "--exclude=n1\n")


def test_megatron_is_never_reset_and_never_given_an_incomplete_checkpoint(launcher, base_model):
    def start(*flags):
        return launcher.start("--profile", "megatron", *flags, *MEGATRON)

    tracker = base_model / "latest_checkpointed_iteration.txt"
    replace_text(launcher.folder / "hold", 70)
    shown = start("--dry-run").wait().stdout.splitlines()
    assert ["--finetune" in line for line in shown[1:3]] == [True, False]
    agent = start()
    agent.status(lambda status: status["checkpoint"]["durable_step"] == 60)
    os.truncate(base_model / "iter_0000060/mp_rank_00/model_optim_rng.pt", 20)
    tracker.write_text("")
    replace_text(launcher.folder / "hold", 0)
    kill_worker(agent)
    assert starts(launcher.folder, 2)[1]["resumed"] == 40
    assert "iter_0000060: mp_rank_00/model_optim_rng.pt is truncated" in agent.stderr
    assert f"generation 2: resuming from {base_model}/iter_0000040 (step 40)" in agent.stderr
    assert f"given     {base_model}/iter_0000040" in agent.ctl("why")
    assert "another job is saving in" in start().wait(1).stderr
    agent.process.terminate()
    agent.wait(75)

    # The trainer cannot read this checkpoint either. It prints an error and exits with 0.
    with zipfile.ZipFile(base_model / "iter_0000040/mp_rank_00/model_optim_rng.pt", "w") as archive:
        archive.writestr("iteration", "garbled")
    assert "with status 0 at step 40, short of step 100" in start().wait(1).stderr

    for directory in base_model.glob("iter_00000*"):
        shutil.rmtree(directory)
    tracker.write_text("5000")
    agent = start().wait(1)
    assert "iter_0000040, which has vanished" in agent.stderr
    assert "iter_0000040, which has vanished" in agent.ctl("why")
    replace_text(launcher.folder / "hold", 100)
    assert "recovery is off" in start("--fresh", "--max_restarts", 0).wait().stderr
    assert [note["resumed"] for note in launcher.notes()] == [0, 40, 0]


def test_a_platforms_static_launch_on_two_nodes(launcher, tmp_path):
    (tmp_path / "train.py").write_text(
        PRELUDE + "note(args=sys.argv[1:], pid=os.getpid()); until_file('finish')"
    )
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"GPUS_PER_NODE": "1", "PATH": f"{BIN}:{os.environ['PATH']}"}
    for rank in "01":
        argv, own = [ROOT / "examples/platform/after.sh"], {"RANK": rank, "SLURMD_NODENAME": rank}
        launcher.agents.append(Agent(argv, tmp_path, rank, None, env | own))
    first = launcher.notes(2)
    given = ["--tini=-1", "--video_data_path=", "--lr=2e-05", "--output", "output/checkpoints"]
    assert [note["args"] for note in first] == [given] * 2
    (directory := tmp_path / "output/checkpoints").mkdir(parents=True)
    zipfile.ZipFile(directory / "step-10.pt", "w").close()
    (directory / "step-20.pt").write_bytes(b"PK\x03\x04 and no more")
    os.kill(first[1]["pid"], signal.SIGKILL)
    resumed = [*given, "--resume", str(directory / "step-10.pt")]
    assert [note["args"] for note in launcher.notes(2, attempt=1)] == [resumed] * 2
    launcher.touch("finish")
    for agent in launcher.agents:
        agent.wait()


def test_a_job_whose_only_checkpoint_is_truncated_fails_and_why_says_so(launcher):
    script = """
        import zipfile
        zipfile.ZipFile("out/ckpt.pt", "w").close()
        until_file("crash")
        open("out/ckpt.pt", "wb").write(b"PK\\x03\\x04 and no more")
        raise SystemExit(3)
    """
    (launcher.folder / "out").mkdir()
    flags = ["--checkpoint-dir", "out", "--checkpoint-glob", "ckpt.pt"]
    agent = launcher.start(*flags, launcher.script(script))
    agent.nth("checkpoint", 1)
    launcher.touch("crash")
    why = agent.wait(1).ctl("why")
    assert why.startswith("The job failed at")
    assert "ckpt.pt, which is corrupt" in why
    assert "no worker was started again" in why
