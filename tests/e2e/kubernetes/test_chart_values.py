"""What helm makes of the chart's values. These tests need no cluster."""

import pytest
import yaml

from elasticd import __version__
from elasticd.config.flags import parse_flags
from tests.harness import need_program, run
from tests.kubernetes.control_plane import kubernetes_program
from tests.kubernetes.namespace import CHART

pytestmark = pytest.mark.full
REQUIRED = "image: trainer\nargs: [train.py]\n"


@pytest.fixture
def template(tmp_path):
    def template(values):
        (tmp_path / "values.yaml").write_text(values)
        options = ["--namespace=team", "--values", tmp_path / "values.yaml"]
        return run(kubernetes_program("helm"), "template", "dpo", CHART, *options)

    return template


def objects(done):
    assert done.returncode == 0, done.stderr
    return {item["kind"]: item for item in yaml.safe_load_all(done.stdout) if item}


def pod_of(made):
    """Returns the Job's pod spec and its container."""
    pod = made["Job"]["spec"]["template"]["spec"]
    return pod, *pod["containers"]


def test_the_chart_has_the_version_of_the_package():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] == __version__


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("args: [train.py]", "set `image`"),
        ("image: trainer", "set `args`"),
        ("image: trainer\nargs: [train.py, --version, 1.10]", "put quotes around args[2]"),
        (REQUIRED + "minPods: 3\nmaxPods: 2", "maxPods is less than minPods"),
        (REQUIRED + "minpods: 3", "minpods"),
        (REQUIRED + "gracePeriodSeconds:", "`gracePeriodSeconds` has no value"),
        (REQUIRED + "env: [{name: THREADS, value: 4}]", "string"),
        (REQUIRED + "podSpec: {securityContext: {runAsUser: 1}}", "use the value podSecurity"),
    ],
)
def test_a_mistake_is_named(template, values, message):
    done = template(values)
    assert done.returncode == 1 and message in done.stderr


def test_sizes_gpus_and_arguments_reach_the_job(template):
    args = ["train.py", "--note", "a: b # {{ c }}\n'd'", "1000000"]
    values = {"image": "trainer", "args": args, "minPods": 2, "maxPods": 4, "sparePods": 1}
    values["resources"] = {"limits": {"nvidia.com/gpu": 8}}
    job = objects(template(yaml.safe_dump(values)))["Job"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    assert (job["parallelism"], job["maxFailedIndexes"], container["args"]) == (5, 3, args)
    assert {"--nnodes=2:4", "--nproc-per-node=8"} <= set(container["command"])


def test_a_key_without_a_value_is_the_same_as_an_empty_one(template):
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    keys = [key for key, value in defaults.items() if not value and key not in ("image", "args")]
    values = REQUIRED + "".join(f"{key}:\n" for key in (*keys, "storage", "podMonitor"))
    _, container = pod_of(objects(template(values)))
    assert container["command"] == pod_of(objects(template(REQUIRED)))[1]["command"]


def test_the_users_variables_mounts_and_account_replace_the_charts(template):
    home, shm = {"name": "HOME", "value": "/data"}, {"name": "shm", "mountPath": "/dev/shm"}
    values = {"env": [home], "volumeMounts": [shm], "podSpec": {"serviceAccountName": "s3"}}
    made = objects(template(REQUIRED + yaml.safe_dump(values)))
    pod, container = pod_of(made)
    assert [item for item in container["env"] if item["name"] == "HOME"] == [home]
    assert [item for item in container["volumeMounts"] if item["mountPath"] == "/dev/shm"] == [shm]
    assert pod["serviceAccountName"] == made["RoleBinding"]["subjects"][0]["name"] == "s3"
    assert "ServiceAccount" not in made


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        (["--rdzv-conf=last_call_timeout=5"], 86400),
        (["--rdzv_conf", "last_call_timeout=5"], 86400),
        (["--rdzv-conf=last_call_timeout=5,join_timeout=7"], 7),
    ],
)
def test_the_users_rdzv_conf_adds_to_the_charts(template, flags, seconds):
    values = yaml.safe_dump({"image": "trainer", "args": [*flags, "train.py"]})
    _, container = pod_of(objects(template(values)))
    settings = parse_flags(container["command"][2:] + container["args"], {})
    assert (settings.join_timeout, settings.last_call_timeout) == (seconds, 5)


def test_each_term_of_the_users_affinity_avoids_labelled_machines(template):
    zones = [{"key": "zone", "operator": "In", "values": [zone]} for zone in "ab"]
    terms = {"nodeSelectorTerms": [{"matchExpressions": [zone]} for zone in zones]}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    values = yaml.safe_dump({"podSpec": {"affinity": {"nodeAffinity": {required: terms}}}})
    pod = objects(template(REQUIRED + values))["Job"]["spec"]["template"]["spec"]
    unlabelled = {"key": "elasticd/quarantined", "operator": "DoesNotExist"}
    assert pod["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [
        {"matchExpressions": [zone, unlabelled]} for zone in zones
    ]


def test_only_labelling_nodes_needs_cluster_wide_rights(template):
    assert "ClusterRole" not in objects(template(REQUIRED))
    assert "ClusterRole" in objects(template(REQUIRED + "labelBadNodes: true"))


def test_a_releases_alerts_fire_for_its_own_pods_only(template, tmp_path):
    values = "podMonitor: {enabled: true, runbookUrl: 'https://example.com/runbook'}"
    made = objects(template(REQUIRED + values))
    rules = made["PrometheusRule"]["spec"]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    links = {rule["annotations"]["runbook_url"] for rule in rules["groups"][0]["rules"]}
    assert "https://example.com/runbook#elasticdjobfailed" in links
    own_job = "{namespace}/{name}".format_map(made["PodMonitor"]["metadata"])
    series = [
        {"series": f'elasticd_job_failed{{job="{job}", job_name="dpo"}}', "values": "1 1"}
        for job in (own_job, "team/elasticd-other")
    ]
    check = {
        "expr": 'count by (job) (ALERTS{alertname="ElasticdJobFailed"})',
        "eval_time": "1m",
        "exp_samples": [{"labels": f'{{job="{own_job}"}}', "value": 1}],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(
        yaml.safe_dump({"rule_files": ["rules.yml"], "tests": [test]})
    )
    done = run(need_program("promtool"), "test", "rules", tmp_path / "test.yml")
    assert done.returncode == 0, done.stdout + done.stderr
