"""A launcher inside `elasticd run` or `elasticd serve` is refused, with the command to use."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from elasticd.cli import dispatch
from elasticd.config import flags, toml_file
from elasticd.config.external_launchers.refusal import refuse_nested_launcher
from elasticd.errors import UsageError
from tests.harness import BIN

PACKAGES = next(BIN.parent.glob("lib/python*/site-packages"))


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def refusal(command):
    """Returns the lines of the message after its first, or None if the command is accepted."""
    argv = shlex.split(command)
    try:
        refuse_nested_launcher(flags.parse_flags(argv, {}), os.environ, argv)
    except UsageError as error:
        return [line.strip() for line in str(error).splitlines()[1:]]
    return None


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("given", "advised"),
    [
        (
            "--no-python accelerate launch --cpu --num_processes 2 --main_process_port 9 a.py",
            "--cpu --num_processes 2 --main_process_port 9 a.py",
        ),
        (
            "--profile huggingface --nproc-per-node 1 --no-python accelerate launch "
            "--config_file 'my run.yaml' -m pkg.train --name 'a b'",
            "--profile huggingface --config_file 'my run.yaml' -m pkg.train --name 'a b'",
        ),
        ("accelerate launch a.py", "--num_machines 1 a.py"),
        ("--nproc-per-node 4 --no-python accelerate-launch a.py", "--nproc-per-node 4 a.py"),
        ("-m accelerate.commands.launch --multi_gpu a.py", "--multi_gpu a.py"),
        ("-m accelerate.commands.accelerate_cli launch --use_fsdp a.py", "--use_fsdp a.py"),
        ("--no-python torchrun --standalone -t3 a.py --tee", "--standalone -t3 a.py --tee"),
        (f"{BIN}/torchrun --nproc_per_node=2 a.py", "--nproc_per_node=2 a.py"),
        (f"{PACKAGES}/torch/distributed/run.py --nnodes 2 a.py", "--nnodes 2 a.py"),
        ("--no-python python -u -m torch.distributed.run --nnodes 2 a.py", "--nnodes 2 a.py"),
        ("--function torch.distributed.run:main a.py", "a.py"),
        ("-m torch.distributed.launch a.py -x", "a.py '--local-rank=${local_rank}' -x"),
        ("-m torch.distributed.launch --use-env a.py -x", "a.py -x"),
        (
            "--no-python deepspeed --num_gpus=2 --master_port 9 a.py --deepspeed",
            "--nproc-per-node 2 --master-port 9 a.py '--local_rank=${local_rank}' --deepspeed",
        ),
        ("--no-python ds --no_local_rank --module a", "--nproc-per-node gpu -m a"),
        (
            "--no-python trl sft --fsdp_config f.json --num_processes 2 "
            "--gradient_accumulation_steps 4",
            "--num_processes 2 -m trl.scripts.sft --fsdp_config f.json "
            "--gradient_accumulation_steps 4",
        ),
        (
            "--no-python trl dpo --config c.yaml --accelerate_config zero3",
            f"--config_file {PACKAGES}/trl/accelerate_configs/zero3.yaml -m trl.scripts.dpo "
            "--config c.yaml",
        ),
        ("--no-python trl sft --nproc_per_node 2", "--nproc_per_node 2 -m trl.scripts.sft"),
        ("""--no-python bash -lc 'exec torchrun a.py "x y"'""", 'a.py "x y"'),
    ],
)
def test_the_launcher_is_replaced_and_its_flags_are_kept(given, advised):
    assert refusal(given) == [f"elasticd run {advised}"]
    assert refusal(advised) is None


def test_variables_stay_in_front_of_the_command():
    given = "--no-python env -u A B='x y' deepspeed -i localhost:2,3 --no_local_rank a.py"
    advised = "env -u A 'B=x y' CUDA_VISIBLE_DEVICES=2,3 elasticd run --nproc-per-node gpu a.py"
    assert refusal(given) == [advised]


def test_flags_without_a_counterpart_are_named():
    _, dropped, other_nodes = refusal("--no-python deepspeed --hostfile hosts a.py")
    assert "--hostfile" in dropped
    assert "start it on each" in other_nodes


def test_a_shell_passes_the_advised_command_the_words_that_the_launcher_got(tmp_path):
    script = """N=2; cd / && torchrun --nnodes $((N * 2)) \\\n a.py "it's $1" 'a;b' 2>&1 | cat"""
    (advised,) = refusal(f"--role 'x y' --no-python bash -o pipefail -c {shlex.quote(script)} 0 me")
    write_program(tmp_path / "bin/elasticd", '#!/bin/sh\nprintf "%s\\n" "$@"')
    env = {"PATH": f"{tmp_path}/bin:{os.defpath}"}
    words = subprocess.check_output(advised, shell=True, env=env, text=True).splitlines()
    assert words == ["run", "--role", "x y", "--nnodes", "4", "a.py", "it's me", "a;b"]


def test_the_launchers_environment_becomes_the_jobs_interpreter(tmp_path):
    write_program(tmp_path / "env/bin/torchrun", "from torch.distributed.run import main")
    write_program(tmp_path / "env/bin/python", "")
    advised = f"elasticd run --python {tmp_path}/env/bin/python a.py"
    assert refusal("--no-python env/bin/torchrun a.py") == [advised]
    assert refusal("--no-python bash -c '. env/bin/activate; torchrun a.py'") == [
        "bash -c '. env/bin/activate; elasticd run --python python a.py'"
    ]


def test_the_advised_command_names_accelerates_default_file(tmp_path):
    default = tmp_path / "hf/accelerate/default_config.yaml"
    write_program(default, "")
    assert refusal("accelerate launch a.py") == [f"elasticd run --config_file {default} a.py"]


@pytest.mark.parametrize(
    "command",
    [
        "a.py accelerate launch torchrun b.py",
        "torchrun.py a.py",
        "deepspeed a.py",
        "--no-python ./deepspeed a.py",
        "--no-python bash -c 'cd sub && ./trl sft; python accelerate launch a.py'",
        "-m trl.scripts.sft --output_dir torchrun",
        "--no-python trl vllm-serve --model m",
        "--no-python trl sft --help",
        "--no-python accelerate env",
        "--no-python accelerate launch --cpu --num_processes 1 a.py",
        "--no-python torchrun --help",
        "--no-python python -m",
        "--no-python env",
        "--no-python bash -c",
        "--no-python bash wrapper.sh torchrun a.py",
        "--no-python bash -c 'echo torchrun a.py; a.py \"; torchrun a.py\" # ; torchrun a.py'",
        "--no-python bash -c 'if [ $N = 2 ]; then\ntorchrun a.py\nfi'",
        "--no-python bash -c '[ -n \"$MANY\" ] && torchrun a.py'",
        "--no-python bash -c 'python a.py || torchrun a.py'",
        "--no-python bash -c 'python a.py > torchrun b'",
        "--no-python bash -c 'cat <<END\ntorchrun a.py\nEND'",
    ],
)
def test_a_command_that_may_start_no_launcher_is_accepted(command, tmp_path):
    for name in ("a.py", "torchrun.py", "deepspeed"):
        write_program(tmp_path / name, "import deepspeed")
    assert refusal(command) is None


def test_the_refusal_is_a_usage_error(capsys):
    assert dispatch.main(["run", "--no-python", "torchrun", "a.py", "\x1b[2J"]) == 2
    message = capsys.readouterr().err
    assert "`torchrun` cannot run inside elasticd" in message
    assert "\x1b" not in message


def test_a_service_is_given_the_keys_to_use(tmp_path):
    (tmp_path / "a.py").touch()
    path = tmp_path / "job.toml"
    args = """["A=1", "torchrun", "--nproc-per-node", 2, "a.py", 'say "hi"']"""
    path.write_text(f"[job]\nprogram = 'env'\nargs = {args}")
    with pytest.raises(UsageError, match=r"job\.toml: `torchrun` cannot run") as refused:
        toml_file.load(path, os.environ)
    path.write_text(str(refused.value).partition("\n")[2])
    job = toml_file.load(path, os.environ).job
    assert (job.entrypoint.target, job.entrypoint.args) == ("a.py", ('say "hi"',))
    assert (job.local_world_size, job.env["A"]) == (2, "1")
