"""Accelerate's config file and flags. The real Accelerate answers, in this process to save time."""

import os
import shlex

import pytest
from accelerate.commands.launch import launch_command_parser

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.launch_command import describe_differences
from elasticd.cli import dispatch
from elasticd.config import interpreter, toml_file
from elasticd.config.command_identity import with_launch_command
from elasticd.config.external_launchers import accelerate_query
from elasticd.config.external_launchers.accelerate_launch import AccelerateLaunch, merge_launch
from elasticd.config.flags import parse_flags
from elasticd.config.job import build_config
from elasticd.errors import UsageError
from elasticd.launchers.slurm.step import SlurmStep
from elasticd.launchers.slurm.step_defaults import with_step_defaults

ONE_MACHINE = "distributed_type: MULTI_GPU\nmixed_precision: bf16\nnum_processes: 8\n"
TWO_MACHINES = (
    f"{ONE_MACHINE}num_machines: 2\nmachine_rank: 1\n"
    "main_process_ip: 127.0.0.9\nmain_process_port: 1234\n"
)
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def default_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()
    path = tmp_path / "hf/accelerate/default_config.yaml"
    path.parent.mkdir(parents=True)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for module in ("config", "launch"):
        monkeypatch.setattr(f"accelerate.commands.{module}.default_config_file", str(path))
    monkeypatch.setattr(
        interpreter, "run_python", lambda _, __, args, *___: accelerate_query.answer_query(args[1:])
    )
    return path


def config(text, options="", step=None):
    if text is not None:
        with open("a.yaml", "w") as file:
            file.write(text)
        options = f"--config_file a.yaml {options}"
    settings = parse_flags([*shlex.split(options), "a.py"], os.environ)
    return build_config(with_step_defaults(settings, step) if step else settings, os.environ)


def layout(*args, **kwargs):
    """Returns the nodes, the workers on each, the backend, the node's rank and the endpoints."""
    spec = config(*args, **kwargs).job.rendezvous
    job = spec.settings
    return job.max_nodes, job.nproc_per_node, job.rdzv_backend, spec.node_rank, *spec.endpoints


def test_every_flag_of_accelerate_launch_is_accepted_in_both_spellings():
    for action in launch_command_parser()._actions:
        for flag in set(action.option_strings) - {"--env", "--vm"}:
            value = {"--rdzv_conf": "timeout=1"}.get(flag.replace("v-c", "v_c"), "1")
            words = [flag] if action.nargs == 0 else [flag, value]
            assert parse_flags([*words, "a.py", "x"], {}).args == ("x",)


def test_config_is_short_for_config_file_and_older_abbreviations_keep_their_meaning():
    settings = parse_flags(["--config", "a.yaml", "--co", "a.py", "--config_file", "b"], {})
    assert (settings.accelerate_config, settings.cold) == ("a.yaml", True)
    assert settings.args == ("--config_file", "b")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (ONE_MACHINE + "main_process_port: 1234", "", (1, 8, "alone", None)),
        (ONE_MACHINE, "--nproc-per-node 1", (1, 1, "alone", None)),
        (ONE_MACHINE, "--num-processes=3", (1, 3, "alone", None)),
        (
            "distributed_type: FSDP\nnum_processes: '3'\nnum_machines: '1'",
            "",
            (1, 3, "alone", None),
        ),
        ("distributed_type: FSDP", "--nproc-per-node 3", (1, 3, "alone", None)),
        ("distributed_type: 'NO'\nnum_processes: 8", "", (1, 1, "alone", None)),
        ("distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2", "", (1, 2, "alone", None)),
        (None, "--cpu --num_processes 2", (1, 2, "alone", None)),
        (TWO_MACHINES, "", (2, 4, "static", 1, ("127.0.0.9", 1234))),
        (TWO_MACHINES, "--standalone", (1, 4, "alone", None)),
        (TWO_MACHINES, "--nnodes 1", (1, 4, "alone", None)),
        (TWO_MACHINES, "--nnodes 3 --node-rank 2", (3, 4, "static", 2, ("127.0.0.9", 1234))),
        (TWO_MACHINES, "--master-addr b --machine_rank 0", (2, 4, "static", 0, ("b", 1234))),
        (TWO_MACHINES, "--master-port 9", (2, 4, "static", 1, ("127.0.0.9", 9))),
        (TWO_MACHINES, "--rdzv-backend c10d --rdzv-endpoint b:9", (2, 4, "c10d", None, ("b", 9))),
        (
            TWO_MACHINES + "rdzv_backend: c10d",
            "--rdzv-endpoint b:9",
            (2, 4, "c10d", None, ("b", 9)),
        ),
        (TWO_MACHINES + "rdzv_backend: c10d", "", (2, 4, "c10d", None, ("127.0.0.9", 1234))),
    ],
)
def test_the_counts_and_addresses_are_defaults(text, options, expected):
    assert layout(text, options) == expected


def test_a_step_of_srun_overrides_the_machines_in_a_shared_file():
    step = SlurmStep("step", "localhost", node_id=2, tasks_per_node=(1, 1, 1), local_id=0)
    *counts, (host, _) = layout(TWO_MACHINES, step=step)
    assert (*counts, host) == (3, 4, "c10d", 2, "localhost")


def test_machines_must_agree_on_the_file_except_for_their_own_rank():
    def node(text):
        built = config(text)
        spec = replace(built.job.rendezvous, secret=b"secret")
        return with_launch_command(spec, built.job.entrypoint, None, built.shared_variables)

    job, other = node(TWO_MACHINES), node(TWO_MACHINES.replace("bf16", "fp16"))
    assert node(TWO_MACHINES.replace("rank: 1", "rank: 0")).settings.matches(job.settings)
    assert not other.settings.matches(job.settings)
    (difference,) = describe_differences(other.launch_command, job.launch_command)
    assert "ACCELERATE_MIXED_PRECISION is fp16 here, bf16 in the job" in difference


def test_a_flag_overrides_the_file_and_the_store_stays_the_agents():
    text = "distributed_type: MULTI_CPU\nuse_cpu: true\nmixed_precision: bf16\nnum_processes: 2"
    env = config(text, "--mixed_precision fp16 --dynamo_backend eager").job.env
    assert (env["ACCELERATE_MIXED_PRECISION"], env["ACCELERATE_USE_CPU"]) == ("fp16", "True")
    assert env["ACCELERATE_DYNAMO_BACKEND"] == "EAGER"
    assert "MASTER_PORT" not in env


def test_values_may_lack_their_quotes():
    text = "\ufeffdistributed_type: NO\r\nnum_processes: 1\r\nmixed_precision: no\r\ngpu_ids: 0\r\n"
    assert config(text).job.env["ACCELERATE_MIXED_PRECISION"] == "no"


@pytest.mark.parametrize(
    ("visible", "options", "is_used"),
    [(None, [], True), ("0,1,2,3", [], True), ("0,1", [], False), ("0", ["--gpu_ids=2,3"], True)],
)
def test_gpu_ids_choose_among_the_visible_gpus(visible, options, is_used):
    launch = AccelerateLaunch(variables={"CUDA_VISIBLE_DEVICES": "2,3"})
    settings = replace(parse_flags(options, {}), accelerate_config="a.yaml")
    applied = merge_launch(settings, launch, {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert (bool(applied.variables), not applied.warnings) == (is_used, is_used)


def test_the_default_file_is_read_only_with_a_flag_of_accelerate_and_never_silently(default_file):
    default_file.write_text(ONE_MACHINE)
    plain = config(None)
    assert (plain.job.local_world_size, plain.warnings) == (1, ())
    with_flag = config(None, "--num_processes 2")
    assert with_flag.job.env["ACCELERATE_MIXED_PRECISION"] == "bf16"
    assert with_flag.warnings == (f"using Accelerate's default config file, {default_file}",)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, "--config_file b.yaml", "there is no file 'b.yaml'"),
        (None, "--config job.toml", "elasticd serve --config"),
        ("", "", "a.yaml: the file has no keys"),
        ("a: [", "", "a.yaml: ParserError.* line 1"),
        ('{"zero_optimization": {}}', "", "distributed_type takes one of NO, .*; not None"),
        ("distributed_type:\nnum_processes: 8", "", "distributed_type takes one of"),
        (ONE_MACHINE + "num_proceses: 2", "", "unknown keys .*num_proceses"),
        ("distributed_type: FSDP", "", "pass in `--num_processes`"),
        (ONE_MACHINE, "--mixed_precision half", "invalid choice: 'half'"),
        (ONE_MACHINE, "--num_machines 2", "needs an address"),
        (ONE_MACHINE, "--num_machines 9", "num_processes is 8 and num_machines is 9"),
        ("distributed_type: XLA", "", "TPUs"),
        ("compute_environment: AMAZON_SAGEMAKER", "", "SageMaker"),
        ("distributed_type: MULTI_CPU\nmpirun_config: {mpirun_hostfile: h}", "", "MPI"),
    ],
)
def test_an_error_names_the_problem(text, options, message):
    with pytest.raises(UsageError, match=message):
        config(text, options)


def test_a_service_takes_the_file_and_the_flags(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text(ONE_MACHINE)
    keys = "script = 'a.py'\naccelerate_config = 'a.yaml'\naccelerate_args = ['--num_processes', 3]"
    (tmp_path / "job.toml").write_text(f"[job]\n{keys}")
    monkeypatch.chdir("/")
    job = toml_file.load(tmp_path / "job.toml", os.environ).job
    assert (job.local_world_size, job.env["ACCELERATE_MIXED_PRECISION"]) == (3, "bf16")


def test_a_dry_run_shows_the_variables_together_with_a_profile(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("my_token", "secret")
    (tmp_path / "a.yaml").write_text(ONE_MACHINE)
    command = "run --dry-run --config-file a.yaml --profile huggingface a.py --output_dir out"
    assert dispatch.main(command.split()) == 0
    shown = capsys.readouterr().out
    for text in ("1 x 8 workers", "ACCELERATE_MIXED_PRECISION=bf16", "--resume_from_checkpoint"):
        assert text in shown
    assert "secret" not in shown
