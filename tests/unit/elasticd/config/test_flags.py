import os
import sys

import pytest
from torch.distributed.run import get_args_parser

from elasticd.agent.spec import EntrypointType, StdStream
from elasticd.config.flags import RunFlagParser
from elasticd.config.job import build_config
from elasticd.errors import UsageError

TORCHRUN = [action for action in get_args_parser()._actions if action.option_strings][1:]


def value_for(action):
    return None if action.nargs == 0 else action.choices[-1] if action.choices else "7"


def config(*argv, **env):
    env = {"PATH": os.environ["PATH"], **env}
    return build_config(RunFlagParser().parse(argv, env), env)


@pytest.mark.parametrize("action", TORCHRUN, ids=lambda action: action.dest)
def test_each_torchrun_flag_parses_as_in_torchrun(action, monkeypatch):
    value = value_for(action)
    for flag in action.option_strings:
        for words in [[flag]] if value is None else [[flag, value], [f"{flag}={value}"]]:
            theirs = get_args_parser().parse_args([*words, "job.py"])
            ours = RunFlagParser().parse([*words, "job.py"], {})
            assert getattr(ours, action.dest) == getattr(theirs, action.dest)
    monkeypatch.setenv(f"PET_{action.dest.upper()}", value or "1")
    theirs = get_args_parser().parse_args(["job.py"])
    assert getattr(RunFlagParser().parse(["job.py"], os.environ), action.dest) == getattr(
        theirs, action.dest
    )


def test_only_two_defaults_differ_and_are_unset():
    theirs, ours = (
        vars(get_args_parser().parse_args(["job.py"])),
        vars(RunFlagParser().parse(["job.py"], {})),
    )
    assert {name for name in theirs if ours[name] != theirs[name]} == {"max_restarts", "node_rank"}


@pytest.mark.parametrize(
    "args",
    [
        ["--", "x"],
        ["--r", "1", "--m", "-h", "--help"],
        ["--tini=-1", "--video_data_path=", "", " ", "-m", "--cold", "--nnodes", "4"],
        ["model-{step:02d}-{train_loss:.4f}", "$$", "@file"],
    ],
)
def test_the_scripts_arguments_are_not_read(args):
    parsed = RunFlagParser().parse(["--tee", "3", "job.py", *args], {})
    assert (parsed.training_script, parsed.training_script_args) == ("job.py", args)
    assert not (parsed.cold or parsed.module)


def test_flags_beat_variables_and_abbreviations_keep_torchruns_meaning():
    parsed = RunFlagParser().parse(
        ["--nnode=1", "--node", "0", "-r3", "job.py"], {"PET_NNODES": "4"}
    )
    assert (parsed.nnodes, parsed.node_rank, parsed.redirects) == ("1", 0, "3")


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        ("--nproc-per-nod3 2", "did you mean --nproc-per-node?"),
        ("--master 1", "--master-addr or --master-port"),
        ("--nproc-per-node 0", "--nproc-per-node"),
        ("--nproc-per-node many", "--nproc-per-node"),
        ("--nnodes 3:2", "--nnodes"),
        ("--max-restarts -1", "--max-restarts"),
        ("--max-restarts few", "--max-restarts"),
        ("--tee 4", "--tee"),
        ("--local-ranks-filter a", "--local-ranks-filter"),
        ("--master-port 70000", "--master-port"),
        ("--node-rank 1", "--node-rank"),
        ("--rdzv-conf timeout", "--rdzv-conf"),
        ("--rdzv-conf join_timout=3", "did you mean join_timeout?"),
        ("--nnodes 1:2", "needs --rdzv-backend c10d or etcd"),
        ("--nnodes 2 --standalone", "--standalone"),
        ("--nnodes 2 --node-sizes 3", "--node-sizes"),
        ("--node-timeout 0", "--node-timeout"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint a:0", "a port other than 0"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint a:1,,b", "--rdzv-endpoint"),
        ("--nnodes 2 --rdzv-backend etcd --rdzv-conf user=a", "password_file"),
        ("--nnodes 2 --rdzv-backend etcd --rdzv-conf ca_cert=/nowhere", "ca_cert=/nowhere"),
        ("--rdzv-backend zookeeper", "--rdzv-backend"),
        ("--numa-binding node", "--numa-binding"),
        ("--logs-specs mine", "--logs-specs"),
        ("--event-log-handler scuba", "--event-log-handler"),
        ("--signals-to-handle SIGKILL", "--signals-to-handle"),
        ("--shutdown-timeout nan", "--shutdown-timeout"),
        ("--metrics-addr 9000", "--metrics-addr"),
        ("--max-log-size big", "--max-log-size"),
        ("--python /nowhere/python", "--python"),
        ("--python false", "--python"),
        ("-m --no-python", "--no-python"),
    ],
)
def test_a_bad_flag_is_refused_by_name(argv, named):
    with pytest.raises(UsageError) as refusal:
        config(*argv.split(), __file__)
    assert named in str(refusal.value)


def test_a_module_is_looked_for_without_importing_its_package(tmp_path, monkeypatch):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg" / "__init__.py").write_text("raise SystemExit('imported')")
    (tmp_path / "pkg" / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    job = config("-m", "pkg.train").job
    assert (job.name, job.command.kind, job.command.python) == (
        "train",
        EntrypointType.MODULE,
        sys.executable,
    )
    with pytest.raises(UsageError, match=r"no module pkg\.trian"):
        config("-m", "pkg.trian")


def test_streams_by_rank_and_a_static_address():
    job = config("-t", "0:1,11:3", "--master-addr", "[::1]", "--master-port", "1234", __file__).job
    assert job.logs.tee == {0: StdStream.STDOUT, 11: StdStream.STDOUT | StdStream.STDERR}
    assert (job.master_addr, job.master_port, job.rendezvous.job_id) == ("::1", 1234, "none")


def test_the_node_is_named_by_slurm_unless_a_flag_says():
    assert config(__file__, SLURMD_NODENAME="n2").job.rendezvous.node_name == "n2"
    assert (
        config("--node-name", "x", __file__, SLURMD_NODENAME="n2").job.rendezvous.node_name == "x"
    )


def test_endpoints_take_names_ipv6_urls_and_default_ports():
    flags = ["--nnodes", "1:3", "--rdzv-endpoint", "https://a:1/, [::1],[fd00::2]:7,b"]
    cluster = config(*flags, "--rdzv-backend", "etcd-v3", __file__).job.rendezvous
    assert cluster.endpoints == (("a", 1), ("::1", 2379), ("fd00::2", 7), ("b", 2379))
    assert (cluster.etcd.tls, cluster.settings.rdzv_backend) == (True, "etcd")


def test_one_node_has_a_rendezvous_only_where_spares_could_find_it():
    c10d = ["--rdzv-backend", "c10d", "--rdzv-endpoint"]
    assert config(*c10d, "localhost:0", __file__).job.rendezvous.is_standalone
    assert not config(*c10d, "a:29400", __file__).job.rendezvous.is_standalone
