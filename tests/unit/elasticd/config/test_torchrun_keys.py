"""torchrun's keys of --rdzv-conf, and the variables with which Kubeflow starts torchrun."""

import re
from pathlib import Path

import pytest
from torch.distributed.elastic import rendezvous

from elasticd.config.flags import parse_flags
from elasticd.errors import UsageError
from elasticd.launchers import torchrun_handler
from tests.unit.elasticd.config.test_flags import config

ETCD = ("--nnodes", "2", "--rdzv-backend", "etcd-v2")
C10D = ("--rdzv-backend", "c10d")


def spec(*flags, **env):
    return config(*flags, __file__, **env).job.rendezvous


def test_every_key_that_torch_reads_is_known():
    source = "".join(path.read_text() for path in Path(rendezvous.__file__).parent.glob("*.py"))
    keys = set(re.findall(r'params(?:\.config)?\.get\w*\(\s*"(\w+)"', source))
    keys |= {f"{kind}_timeout" for kind in re.findall(r'_get_timeout\(params, "(\w+)"', source)}
    assert {"cacert", "store_type", "heartbeat_timeout"} <= keys
    for key in keys:
        assert parse_flags(["--rdzv-conf", f"{key}=1"], {}).rdzv_conf == {key: "1"}


def test_both_of_torchs_etcd_backends_have_their_key_names():
    conf = "etcd_prefix=/team,cacert=ca.pem,cert=me.pem,key=me.key"
    settings = parse_flags(["--rdzv-conf", conf], {})
    files = (settings.ca_cert, settings.ssl_cert, settings.ssl_cert_key)
    assert files == ("ca.pem", "me.pem", "me.key")
    given = spec(*ETCD, "--rdzv-conf", "etcd_prefix=/team,key_prefix=/team")
    assert (given.settings.rdzv_backend, given.etcd.key_prefix) == ("etcd", "/team")


@pytest.mark.parametrize(
    ("flags", "conf", "message"),
    [
        (ETCD, "cacert=/nowhere", "cannot load --rdzv-conf cacert=/nowhere"),
        (ETCD, "cacert=a,ca_cert=b", "cacert and ca_cert are the same setting"),
        (ETCD, "read_timeout=0", "read_timeout takes seconds"),
        (C10D, "store_type=hash", "store_type takes tcp or file"),
        ((*C10D, "--nnodes=2", "--rdzv-endpoint=/nfs/a"), "store_type=file", "discovery_file=FILE"),
    ],
)
def test_a_bad_key_is_refused_as_it_was_written(flags, conf, message):
    with pytest.raises(UsageError, match=message):
        spec(*flags, "--rdzv-conf", conf)


def test_one_node_with_a_file_store_needs_no_rendezvous():
    assert spec(*C10D, "--rdzv-endpoint", "/tmp/a", "--rdzv-conf", "store_type=File").is_standalone


def test_a_read_timeout_only_raises_the_join_timeout():
    timeouts = [spec(*ETCD, "--rdzv-conf", f"read_timeout={s}").join_timeout_s for s in (60, 1800)]
    assert timeouts == [600, 1800]


@pytest.mark.parametrize("conf", ["keep_alive_max_attempt=1", "keep_alive_interval=600"])
def test_keep_alive_keys_do_not_change_when_running_workers_are_stopped(conf):
    assert spec(*ETCD, "--rdzv-conf", conf).settings == spec(*ETCD).settings


def test_a_key_without_effect_gets_a_warning():
    conf = "close_timeout=9,is_host=1,keep_alive_interval=1,protocol=http"
    warnings = config(*ETCD, "--rdzv-conf", conf, __file__).warnings
    assert warnings == (
        "--rdzv-conf close_timeout has no effect: the rendezvous ends with the job",
        "--rdzv-conf keep_alive_interval has no effect: "
        "--node-timeout says how long a node may be silent",
        "--rdzv-conf is_host has no effect: it is for the c10d backend",
    )


def test_the_handler_for_torchrun_reads_the_same_keys_and_warns_of_others(monkeypatch):
    warnings = []
    monkeypatch.setattr(torchrun_handler.log, "warning", lambda text, *a: warnings.append(text % a))
    conf = {"etcd_prefix": "/team", "node_timeout": 20, "insecure": 1, "tenant": "a"}
    parameters = rendezvous.RendezvousParameters("etcd-v3", "a", "job", 1, 2, **conf)
    built = torchrun_handler._build_spec(parameters)
    assert (built.etcd.key_prefix, built.settings.node_timeout) == ("/team", 20)
    assert warnings == ["--rdzv-conf tenant has no effect: the etcd-v3 backend has no such key"]


@pytest.mark.parametrize(("master", "port"), [("a-master-0", 23456), ("a-node-0-0.a", 29500)])
def test_a_pytorchjob_with_a_master_and_a_trainjob_are_static(master, port):
    env = {"PET_NNODES": "3", "PET_NPROC_PER_NODE": "2", "PET_NODE_RANK": "1"}
    given = spec(**env, PET_MASTER_ADDR=master, PET_MASTER_PORT=str(port))
    assert (given.settings.rdzv_backend, given.endpoints) == ("static", ((master, port),))
    assert (given.settings.nnodes, given.settings.nproc_per_node, given.node_rank) == ((3, 3), 2, 1)


@pytest.mark.parametrize("backend", ["c10d", "etcd", "etcd-v2"])
def test_a_pytorchjob_with_an_elastic_policy(backend):
    env = {"PET_NNODES": "1:4", "PET_RDZV_ENDPOINT": "a-worker-0:23456", "PET_RDZV_ID": "a"}
    given = spec(**env, PET_RDZV_BACKEND=backend, PET_RDZV_CONF="timeout=90", PET_MAX_RESTARTS="9")
    assert (given.settings.rdzv_backend, given.endpoints) == (backend[:4], (("a-worker-0", 23456),))
    assert (given.job_id, given.join_timeout_s, given.settings.max_restarts) == ("a", 90, 9)
    env["PET_NNODES"] = "1:1"
    assert spec(**env, PET_RDZV_BACKEND=backend, PET_STANDALONE="").is_standalone
