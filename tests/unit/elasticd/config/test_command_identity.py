"""Which commands count as one job, and how a difference is shown."""

import json
import shlex

import msgspec
import pytest

from elasticd.agent.core.model.launch_command import describe_differences
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.spec import Entrypoint, EntrypointType, RendezvousSpec
from elasticd.config.command_identity import with_launch_command


def node(name, line, secret=b"secret"):
    target, *args = shlex.split(line)
    spec = RendezvousSpec("job", name, JobSettings((2, 2), rdzv_backend="c10d"), secret=secret)
    entrypoint = Entrypoint(EntrypointType.SCRIPT, target, tuple(args), "python")
    return with_launch_command(spec, entrypoint, None)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("/a/t.py --lr 1", "b/t.py --lr=1"),
        ("t.py --lr 1 --bf16", "t.py --bf16 --lr 1"),
        ("t.py --node_rank 0 --lr 1", "t.py --node_rank 1 --lr 1"),
        ("t.py data", "t.py --machine-rank 1 data"),
        ("t.py --rank 0 --dist-url tcp://localhost:1", "t.py --rank 1 --dist-url tcp://gpu1:1"),
        ("t.py --hostname x --local_addr 10.0.0.1", "t.py --hostname y --local_addr 10.0.0.2"),
        ("t.py +trainer.node_rank=0 lr=1", "t.py +trainer.node_rank=1 lr=1"),
        ("t.py --log logs/gpu1.txt", "t.py --log logs/gpu2.txt"),
        ("t.py --server gpu1", "t.py --server gpu1"),
    ],
)
def test_commands_that_differ_only_in_form_or_by_node_are_one_job(first, second):
    assert node("gpu1", first).settings.matches(node("gpu2", second).settings)


@pytest.mark.parametrize(
    ("job", "here", "shown"),
    [
        ("a.py", "b.py", "the script is b.py here, a.py in the job"),
        ("t.py --lr 1 --n 3", "t.py --lr 2 --n 3", "the script's --lr is 2 here, 1 in the job"),
        ("t.py", "t.py --bf16", "the script's --bf16 is set here, unset in the job"),
        ("t.py a b", "t.py b a", "the script's argument is b a here, a b in the job"),
        ("t.py --lora_rank 4", "t.py --lora_rank 8", "--lora_rank is 8 here, 4 in the job"),
        ("t.py --rank 4", "t.py --rank 8", "--rank is 8 here, 4 in the job"),
        ("t.py lora.rank=4", "t.py lora.rank=8", "lora.rank is 8 here, 4 in the job"),
        ("t.py --log gpu1 --n 1", "t.py --log gpu2 --n 2", "--n is 2 here, 1 in the job"),
        ("t.py --data gpu10", "t.py --data gpu20", "--data is gpu20 here, gpu10 in the job"),
    ],
)
def test_another_command_is_another_job_and_only_the_difference_is_shown(job, here, shown):
    leader, joiner = node("gpu1", job), node("gpu2", here)
    assert not joiner.settings.matches(leader.settings)
    (difference,) = describe_differences(joiner.launch_command, leader.launch_command)
    assert shown in difference


@pytest.mark.parametrize(
    "args",
    [
        "--hf_token {}",
        "--wandbApiKey={}",
        "--env DB_PASSWORD={}",
        "--data https://me:{}@host/set",
        """--tracker '{{"token": "{}"}}'""",
    ],
)
def test_a_credential_is_compared_but_never_sent_or_shown(args):
    one, other = (node("a", f"t.py {args.format(word)}") for word in ("hunter2", "hunter3"))
    assert not one.settings.matches(other.settings)
    assert "<hidden value" in describe_differences(one.launch_command, other.launch_command)[0]
    assert "hunter" not in json.dumps(msgspec.to_builtins([one.settings, one.launch_command]))


def test_the_stored_digest_cannot_be_computed_without_the_secret():
    assert not node("a", "t.py").settings.matches(node("a", "t.py", secret=b"").settings)
