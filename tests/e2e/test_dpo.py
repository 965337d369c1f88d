import contextlib
import operator
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from tests import tiny_models
from tests.cluster import Etcd, Job, kill_worker
from tests.dpo_runs import STEPS, assert_follows, flags, metrics, repeats, weights
from tests.harness import BIN, JOBS, ROOT, fill, free_port, read_lines, run, small_disk


def reach(agent, out_dir, step, generation=1):
    def reached():
        return any(m["step"] >= step and m["generation"] >= generation for m in metrics(out_dir))

    agent.until(reached, f"step {step}")


def test_a_run_killed_at_random_moments_ends_bit_for_bit(launcher, tmp_path, undisturbed):
    out_dir, dice = tmp_path / "run", random.Random(0)
    saves = ["--step_save_iters", 3, "--snapshot_every", 1]
    agent = launcher.start("--max-restarts", 20, *flags(out_dir, *saves), workers=2)
    moments = ["step", "step", "step", "restart", "step", "step", "restart", "step"]
    victims = []
    for generation, moment in enumerate(moments, 1):
        pids = agent.running(generation)
        if moment != "restart":
            done = max((line["step"] for line in metrics(out_dir)), default=0)
            reach(agent, out_dir, done + dice.randint(1, 6), generation)
        time.sleep(dice.random() / 20)  # to land anywhere within a step
        victims.append([dice.randrange(2)])
        os.kill(pids[victims[-1][0]], signal.SIGKILL)
    agent.wait()
    assert weights(out_dir) == weights(undisturbed)
    assert_follows(out_dir, undisturbed, tolerance=0)
    assert [incident["ranks"] for incident in agent.events("incident")] == victims
    assert agent.events("generation")[1]["kept"] == [1 - victims[0][0]]
    assert max(repeats(out_dir)) <= 1
    assert {event["tier"] for event in agent.events("restored")} == {"memory"}
    assert read_lines(out_dir / "eval.jsonl")[-1]["rewards/accuracies"] >= 0.75


def test_a_run_goes_from_2_ranks_to_3_and_to_1(launcher, tmp_path, undisturbed):
    out_dir = tmp_path / "run"
    # Five pairs at once make the ranks' shares uneven passes.
    command = flags(out_dir, "--step_save_iters", 5, "--batch_size", 5)
    for workers, step in ((2, 13), (3, 33)):
        agent = launcher.start("--cold", *command, "--min_step_seconds", 0.1, workers=workers)
        reach(agent, out_dir, step)
        agent.process.terminate()
        agent.wait(75)
    alone = run(sys.executable, *command)
    assert alone.returncode == 0, alone.stderr
    assert_follows(out_dir, undisturbed, tolerance=1e-4)
    sizes = [line["world_size"] for line in metrics(out_dir)]
    assert (len(sizes), [size for size, _ in groupby(sizes)]) == (STEPS, [2, 3, 1])


def test_each_sharding_under_sruns_variables_with_ranks_that_have_no_pair(tmp_path):
    strategies = ["full_shard", "shard_grad_op", "hybrid_shard", "no_shard"]
    script = """if True:
        import os, sys
        from elasticd.trainer.dpo.flags import parse_flags
        from elasticd.trainer.dpo.training.loop import train
        for name, port in zip(sys.argv[1].split(), sys.argv[2].split()):
            own = ["--out_dir", name, "--sharding_strategy", name, "--master_port", port]
            train(parse_flags([*sys.argv[3:], *own]))
            os.environ.pop("RANK", None)
    """
    small = ["--do_ipo", "--dpo_beta", 1, "--sft_loss_scale", 0.1, "--global_batch_size", 3]
    small = flags("run", *small, "--max_iters", 5, "--eval_iters", 1, "--master_addr=localhost")[2:]
    ports = " ".join(str(free_port()) for _ in strategies)

    def task(rank):
        slurm = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank % 2, "SLURM_NTASKS": 4}
        env = {name: str(value) for name, value in slurm.items()} | {"OMP_NUM_THREADS": "1"}
        return run(
            sys.executable, "-c", script, " ".join(strategies), ports, *small, cwd=tmp_path, env=env
        )

    with ThreadPoolExecutor(4) as pool:
        for done in pool.map(task, range(4)):
            assert done.returncode == 0, done.stderr
    assert (
        run(
            sys.executable, "-m", "elasticd.trainer.dpo", *small, "--out_dir", tmp_path / "alone"
        ).returncode
        == 0
    )
    alone = [line["loss"] for line in metrics(tmp_path / "alone")]
    assert len(set(alone)) == 5
    for name in strategies:
        assert {line["world_size"] for line in metrics(tmp_path / name)} == {4}
        assert [line["loss"] for line in metrics(tmp_path / name)] == pytest.approx(alone, abs=1e-5)
        norms = [[m["grad_norm"] for m in metrics(tmp_path / one)] for one in (name, "alone")]
        assert norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_ranks_share_the_tokenising_and_refuse_weights_that_differ_between_nodes(tmp_path):
    script = """if True:
        from elasticd.trainer.dpo.data import text_pairs
        from elasticd.trainer.dpo.main import main
        write_shard = text_pairs._write_shard
        text_pairs._write_shard = lambda *args: print("shard") or write_shard(*args)
        text_pairs._SHARD_ROWS = 100
        main()
    """
    command = flags(tmp_path / "run", "--preload_checkpoint", "base.pt", "--val_filename=None")[2:]
    port = free_port()

    def node(rank):
        (home := tmp_path / f"node{rank}").mkdir()
        (home / "base.pt").write_text(f"revision {rank}")
        env = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        env = {name: str(value) for name, value in env.items()}
        return run(sys.executable, "-c", script, *command, cwd=home, env=env)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(node, range(2)))
    assert "train.jsonl: 528 pairs" in results[0].stdout
    for done in results:
        assert (done.returncode, done.stdout.count("shard\n")) == (2, 3), done.stderr
        assert "rank 1 has other weights in --preload_checkpoint base.pt" in done.stderr


def test_the_audio_example_learns_at_a_laptops_size_and_shows_a_bar(tmp_path):
    ours, theirs = os.openpty()
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "TERM": "xterm", "COLUMNS": "160"}
    env["LAUNCH"] = "--nproc-per-node 2 --metrics-addr off"
    example, shown = ROOT / "examples" / "dpo_audio_laptop.sh", b""
    with subprocess.Popen(example, cwd=tmp_path, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(1 << 16):
                shown += piece
    assert process.returncode == 0, shown.decode()
    assert all(words in shown.decode() for words in ("━", "tokens/s", "--t_memmap has no effect"))
    evaluations = read_lines(tmp_path / "runs/audio-laptop/eval.jsonl")
    assert [line["step"] for line in evaluations] == [50, 100]
    assert evaluations[-1]["rewards/accuracies"] >= 0.7


def test_a_hugging_face_model_trains_through_a_kill_as_one_tracked_run(launcher, tmp_path):
    import transformers
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, out_dir = (
        tiny_models.make(tmp_path / "model", tie_word_embeddings=True),
        tmp_path / "run",
    )
    own = ["--model", folder, "--learning_rate", 3e-3, "--max_iters", 40, "--snapshot_every", 10]
    tracked = [*own, "--tensorboard_log", "--wandb_log", "--min_step_seconds", 0.05]
    agent = launcher.start(*flags(out_dir, *tracked), workers=2, env={"WANDB_MODE": "offline"})
    reach(agent, out_dir, 13)
    kill_worker(agent)
    assert agent.wait().stdout.count("reference 480/480") == 1
    lines = metrics(out_dir)
    assert len(lines) > 40 and len({(line["step"], line["loss"]) for line in lines}) == 40
    assert read_lines(out_dir / "eval.jsonl")[-1]["rewards/margins"] > 0.02
    charts = EventAccumulator(str(out_dir / "tensorboard")).Reload()
    assert [point.step for point in charts.Scalars("loss")] == list(range(1, 41))
    logs = sorted(out_dir.glob("wandb/offline-run-*/run-*.wandb"))
    assert [log.name for log in logs] == [f"run-{(out_dir / 'wandb-id').read_text()}.wandb"] * 2
    assert b"rewards/margins" in logs[1].read_bytes()
    first, last = map(
        transformers.AutoModelForCausalLM.from_pretrained, (folder, out_dir / "final")
    )
    assert last.lm_head.weight is last.model.embed_tokens.weight
    assert 0 < (last.lm_head.weight - first.lm_head.weight).abs().max() < 0.2


@pytest.mark.parametrize(
    ("more", "status", "message"),
    [
        ("--train_filename lost.jsonl", 2, "lost.jsonl (No such file or directory)"),
        ("--global_batch_size 8", 1, "global_batch_size was 12 and is now 8"),
    ],
)
def test_a_mistake_is_one_message_and_loses_nothing(launcher, undisturbed, more, status, message):
    agent = launcher.start(*flags(undisturbed, *more.split()), workers=2).wait(status)
    assert agent.stderr.count(message) == 1
    assert "Traceback" not in agent.stderr
    assert len(agent.events("generation")) == 1
    assert [path.name for path in undisturbed.glob("checkpoints/*step*")] == ["step-00000100"]


def test_a_full_disk_is_one_message_and_loses_no_saved_step(launcher, tmp_path, undisturbed):
    with small_disk(tmp_path / "disk", "16m") as disk:
        out_dir = disk / "run"
        agent = launcher.start(
            *flags(out_dir, "--step_save_iters", 5, "--min_step_seconds", 0.3), workers=2
        )
        agent.nth("checkpoint", 1)
        # A failed save frees some space, so the disk is filled until the job waits for a fix.
        agent.until(lambda: fill(disk) or "The job waits" in agent.stderr)
        (disk / "filler").unlink()
        agent.wait(1)
        assert "Traceback" not in agent.stderr
        assert "metrics.jsonl (No space left on device)" in agent.stderr.splitlines()[-1]
        assert len(agent.events("generation")) == 1
        last = agent.events("checkpoint")[-1]["step"]
        assert last > 5
        again = launcher.start(*flags(out_dir), workers=2).wait()
        assert f"resuming from step {last}\n" in again.stdout
        assert weights(out_dir) == weights(undisturbed)


def test_a_run_goes_from_3_nodes_to_2_and_back(launcher, tmp_path, undisturbed):
    """The demo, which test_install.py runs, does the same on c10d."""
    with Etcd(tmp_path, members=3) as etcd:
        meet = ["--nnodes", "2:3", "--rdzv-backend", "etcd", "--rdzv-endpoint", etcd.endpoints]
        meet += ["--rdzv-conf", "last_call_timeout=60"]
        out_dir = tmp_path / "run"
        saves = ["--snapshot_every", 1, "--step_save_iters", 10**6]
        trainer = [JOBS / "patient_dpo.py", *flags(out_dir, *saves)[2:]]
        job = Job(launcher, meet, trainer)
        job.start_in_order("abc")
        reach(job["b"], out_dir, 10)
        kill_worker(job["c"])
        reach(job["b"], out_dir, 20)
        etcd.kill(etcd.leader())
        job.kill("a")  # the leader
        reach(job["b"], out_dir, 30, generation=3)
        job.start("a")
        for agent in job.nodes.values():
            blamed = [(i["cause"], i["node"]) for i in agent.wait().events("incident")]
            assert blamed == [("crash", "c"), ("node_lost", "a")]
    assert [event["tier"] for event in job["b"].events("restored")] == ["memory", "peer", "peer"]
    assert all(map(operator.le, repeats(out_dir), (1, 2, 0)))
    assert_follows(out_dir, undisturbed, tolerance=1e-4)
    assert [size for size, _ in groupby(m["world_size"] for m in metrics(out_dir))] == [3, 2, 3]
