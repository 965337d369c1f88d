import re

import pytest

from tests.kubernetes import Cluster, Namespace


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), ["machine-a", "machine-b"]) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster, tmp_path):
    with Namespace(cluster, re.sub(r"[^a-z0-9]", "-", tmp_path.name), tmp_path) as namespace:
        yield namespace
