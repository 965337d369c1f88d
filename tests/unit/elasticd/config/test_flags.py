"""The command line of `elasticd run`, compared with torchrun's where it has the same flags."""

import os
import sys

import pytest
from torch.distributed.run import get_args_parser

from elasticd.agent.core.model.faults import FaultAction
from elasticd.agent.spec import EntrypointType, StdStream
from elasticd.cli import dispatch
from elasticd.config.flags import parse_flags
from elasticd.config.job import build_config
from elasticd.config.settings import SETTINGS
from elasticd.errors import UsageError

TORCHRUN_ACTIONS = [action for action in get_args_parser()._actions if action.option_strings][1:]
ENTRYPOINT_FIELDS = {"module": "module", "no_python": "program", "run_path": "script"}


def example_value(action):
    if action.nargs == 0:
        return None
    if action.dest == "rdzv_conf":
        return "timeout=7"
    return action.choices[-1] if action.choices else "7"


def as_torchrun_has_it(settings, dest):
    """Returns a setting in the form that torchrun's parser gives it."""
    if dest in ENTRYPOINT_FIELDS:
        return getattr(settings, ENTRYPOINT_FIELDS[dest]) == "job.py"
    value = getattr(settings, dest)
    if isinstance(value, dict):
        return ",".join(f"{key}={text}" for key, text in value.items())
    if isinstance(value, tuple):
        return list(value) if dest.startswith("duplicate") else ",".join(map(str, value))
    return value


def config(*argv, **env):
    env = {"PATH": os.environ["PATH"], **env}
    return build_config(parse_flags(argv, env), env)


@pytest.mark.parametrize("action", TORCHRUN_ACTIONS, ids=lambda action: action.dest)
def test_each_torchrun_flag_and_variable_parses_as_in_torchrun(action, monkeypatch):
    def assert_same(words):
        theirs = get_args_parser().parse_args([*words, "job.py"])
        ours = parse_flags([*words, "job.py"], os.environ)
        assert as_torchrun_has_it(ours, action.dest) == getattr(theirs, action.dest)

    value = example_value(action)
    for flag in action.option_strings:
        for words in [[flag]] if value is None else [[flag, value], [f"{flag}={value}"]]:
            assert_same(words)
    monkeypatch.setenv(f"PET_{action.dest.upper()}", value or "1")
    assert_same([])


def test_the_defaults_are_torchruns_but_for_two_that_are_unset():
    theirs, ours = get_args_parser().parse_args(["job.py"]), parse_flags(["job.py"], {})
    dests = {action.dest for action in TORCHRUN_ACTIONS} - {"run_path"}  # scripts run alike
    different = {dest for dest in dests if as_torchrun_has_it(ours, dest) != getattr(theirs, dest)}
    assert different == {"max_restarts", "node_rank"}


def test_the_help_shows_every_flag_and_a_script_is_required(capsys):
    assert dispatch.main(["run", "--help"]) == 0
    shown = capsys.readouterr().out
    assert [s.name for s in SETTINGS.values() if s.flag and s.flag.split()[-1] not in shown] == []
    assert dispatch.main(["run", "--cold"]) == 2
    assert "name the script" in capsys.readouterr().err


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
    parsed = parse_flags(["--tee", "3", "job.py", *args], {})
    assert (parsed.script, list(parsed.script_args)) == ("job.py", args)
    assert not (parsed.cold or parsed.module)


def test_flags_override_variables_and_abbreviations_keep_torchruns_meaning():
    parsed = parse_flags(["--nnode=1", "--node", "0", "-r3", "job.py"], {"PET_NNODES": "4"})
    assert (parsed.nnodes, parsed.node_rank, parsed.redirects) == ("1", 0, "3")


def test_on_fault_can_be_repeated_and_accepts_the_earlier_name_of_soft_quarantine():
    flags = ["--on-fault", "hot=Soft-Quarantine,xid_13=restart", "--on_fault=XID_13=sideline"]
    overrides = config(*flags, __file__).job.rendezvous.health.action_overrides
    assert overrides == dict.fromkeys(["hot", "xid_13"], FaultAction.SOFT_QUARANTINE)


def test_a_short_shutdown_timeout_also_shortens_the_wait_before_a_restart():
    rendezvous = config(__file__, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="1").job.rendezvous
    assert (rendezvous.stop_grace_s, rendezvous.restart_grace_s) == (1, 1)


@pytest.mark.parametrize(
    "variable", ["PET_NNODES", "PET_STANDALONE", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "PYTHON_EXEC"]
)
def test_a_bad_variable_is_refused_by_name(variable):
    with pytest.raises(UsageError, match=f"^{variable}.*wrong"):
        config(__file__, **{variable: "wrong"})


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        ("--nproc-per-nod3 2", "did you mean --nproc-per-node?"),
        ("--master 1", "--master-addr or --master-port"),
        ("--nproc-per-node 0", "--nproc-per-node"),
        ("--nproc-per-node many", "--nproc-per-node"),
        ("--nnodes 3:2", "--nnodes"),
        ("--nproc_per_node 0", "--nproc_per_node"),
        ("--nnodes --cold", "--nnodes needs a value"),
        ("--cold=1", "--cold takes no value"),
        ("--start-method clone", "--start-method"),
        ("--on-fault hot=melt", "soft-quarantine"),
        ("--rdzv-conf is_host=maybe", "--rdzv-conf is_host takes true or false"),
        ("--max-restarts -1", "--max-restarts"),
        ("--max-restarts few", "--max-restarts"),
        ("--tee 4", "--tee"),
        ("--local-ranks-filter a", "--local-ranks-filter"),
        ("--master-port 70000", "--master-port"),
        ("--node-rank 1", "--node-rank"),
        ("--rdzv-conf timeout", "--rdzv-conf"),
        ("--rdzv-conf join_timout=3", "did you mean join_timeout?"),
        ("--nnodes 1:2", "needs --rdzv-backend c10d, etcd or kubernetes"),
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
        ("--grace-period -1", "--grace-period takes seconds, from 0 up"),
        ("--grace-period inf", "--grace-period"),
        ("--failure-domain $(NODE_NAME)", "a variable was not expanded"),
        ("--failure-domain rack\a1", "--failure-domain takes up to 255 printable"),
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
    assert (job.name, job.entrypoint.kind, job.entrypoint.python) == (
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


def test_endpoints_take_names_ipv6_urls_and_default_ports():
    flags = ["--nnodes", "1:3", "--rdzv-endpoint", "https://a:1/, [::1],[fd00::2]:7,b"]
    rendezvous = config(*flags, "--rdzv-backend", "etcd-v3", __file__).job.rendezvous
    assert rendezvous.endpoints == (("a", 1), ("::1", 2379), ("fd00::2", 7), ("b", 2379))
    assert (rendezvous.etcd.tls, rendezvous.settings.rdzv_backend) == (True, "etcd")


def test_one_node_has_a_rendezvous_only_where_spares_could_find_it():
    c10d = ["--rdzv-backend", "c10d", "--rdzv-endpoint"]
    assert config(*c10d, "localhost:0", __file__).job.rendezvous.is_standalone
    assert not config(*c10d, "a:29400", __file__).job.rendezvous.is_standalone
