import re

import pytest

from elasticd.agent.core.model.faults import FaultAction
from elasticd.config import toml_file
from elasticd.errors import UsageError
from tests.harness import ROOT

SAMPLE = (ROOT / "systemd" / "elasticd.toml").read_text()
PAIR = '[rendezvous]\nendpoints = ["localhost"]\nnnodes = 2\n'


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "a.toml").write_bytes(text.encode(encoding))
        return toml_file.load(tmp_path / "a.toml", {"PATH": "/usr/bin"})

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_key_of_the_sample_works_also_as_windows_saves_it(load, tmp_path, encoding):
    text = re.sub(r"(?m)^#(?=\w)(?!python)", "", SAMPLE).replace("\n", "\r\n")
    text = text.replace("/srv/runs", ".").replace("/var/lib/elasticd/elasticd", "state")
    config = load(text, encoding)
    job, cluster = config.job, config.job.rendezvous
    assert (job.name, job.command.args[:2]) == ("dpo", ("--model", "tiny"))
    assert (config.working_dir, config.state_dir) == (tmp_path, tmp_path / "state")
    assert (cluster.settings.nnodes, cluster.settings.node_sizes) == ((2, 4), (2, 4))
    assert cluster.endpoints == (("node1", 29400), ("node2", 29400))
    assert (job.env["OMP_NUM_THREADS"], job.snapshot_memory) == ("8", 200 << 30)
    assert cluster.health.action_overrides == {
        "xid_13": FaultAction.IGNORE,
        "hot": FaultAction.QUARANTINE,
    }


def test_a_config_of_the_first_release_is_the_same_job(load):
    text = (ROOT / "tests/samples/0.1.0/rendezvous/config.toml").read_text()
    config = load(text.replace('directory = "."', 'directory = "/"'))
    assert (
        config.job_digest == "7970cd49a33a7a15"
    )  # or else a service would run a finished job again
    assert config.job.rendezvous.settings.nnodes == (2, 4)


def test_a_choice_may_be_in_any_case(load):
    job = "[job]\nprogram = 'true'\nnproc_per_node = 'CPU'\n"
    job += "profile = 'HuggingFace'\ncheckpoint_dir = 'out'\n"
    node = "[node]\nmetrics_addr = 'Off'\n[health]\nstragglers = 'Replace'\n"
    config = load(f"{job}{node}{PAIR}backend = 'ETCD'\nprotocol = 'HTTPS'")
    cluster = config.job.rendezvous
    assert (cluster.settings.rdzv_backend, cluster.etcd.tls) == ("etcd", True)
    assert (cluster.health.stragglers, config.metrics_addr) == ("replace", None)
    assert config.job.resume


def test_the_sample_names_every_key():
    assert [key for key in toml_file.KEYS if key.partition(".")[2] not in SAMPLE] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[health]\nhang_timout = 5",
            "no key health.hang_timout: did you mean health.hang_timeout?",
        ),
        ("[job]\nhang-timeout = 5", "did you mean health.hang_timeout?"),
        (
            "[rendezvous]\nbackend = 'etcd'\nendpoints = ['a']\nuser = 'u'",
            "rendezvous takes user and password_file",
        ),
        ("rdzv_endpoint = 'a'", "did you mean rendezvous.endpoints?"),
        (
            "[job]\ncold = 1\nmax_restarts = true",
            "job.cold takes true or false, not '1'\n  job.max",
        ),
        ("[job]\nscript = 'a'\nargs = '--lr 1'", "job.args takes a list"),
        ("[job]\nscript = 'a'\nmodule = 'b'", "a job takes one of job.script"),
        ("[job]\nscript = 'a.py'", "there is no script a.py (looked from /"),
        ("[job]\ndirectory = 'gone'", "job.directory: there is no folder /"),
        ('[job]\nenv = {a = "\\u0000"}', "job.env takes a table"),
        ("[health]\nhang_timeout = nan", "health.hang_timeout takes seconds, from 1 up"),
        ("[health]\non_fault = {hott = 'ignore'}", "health.on_fault: there is no fault hott"),
        ("[health]\nstart_timeout = 10", "(60 s) is above health.start_timeout (10 s)"),
        (PAIR + "node_timeout = 90", "rendezvous.node_timeout (90 s) is above health.hang_timeout"),
        (PAIR + "join_timeout = 0", "rendezvous.join_timeout takes seconds"),
        ("[rendezvous]\nnnodes = 2", "needs rendezvous.endpoints"),
        ("[node]\nmetrics_addr = '9617'", "node.metrics_addr: '9617' is not HOST:PORT"),
        ("# nothing", "it is empty"),
        ("format = 2", "this release reads `format = 1`"),
        ("format = '1'", "`format = 1`, without quotes"),
        ("[job]\ncold =\u00a0true", "Line 2 has a no-break space"),
        ("[job]\nname = \u201ca\u201d", "Line 2 has a left double quotation mark"),
        ("```toml\nformat = 1\n```", "Line 1 is a Markdown fence"),
        ("[job\n", "it is not TOML: Expected ']'"),
    ],
)
def test_an_error_names_the_key(load, text, message):
    with pytest.raises(UsageError, match=rf"(?s)a\.toml:.*{re.escape(message)}"):
        load(text)


def test_only_what_is_run_makes_it_another_job(load):
    job = "[job]\nprogram = 'true'\n"
    assert load(job).job_digest == load(job + "max_restarts = 3\n[node]\nname = 'b'").job_digest
    assert load(job).job_digest != load(job + "args = [1]").job_digest
