"""A job's default state directory keeps the name that release 0.1.0 gave it."""

import pytest

from elasticd.agent.spec import Entrypoint, EntrypointType
from elasticd.state import registry


@pytest.mark.parametrize(
    ("kind", "target", "stored_kind", "directory_name"),
    [
        (EntrypointType.SCRIPT, "train", "SCRIPT: 'script'", "train-0fe082b9"),
        (EntrypointType.MODULE, "train", "MODULE: 'module'", "train-3bc1762d"),
        (EntrypointType.FUNCTION, "train:main", "FUNCTION: 'function'", "train-7ea63b51"),
        (EntrypointType.PROGRAM, "train", "PROGRAM: 'program'", "train-5cc6d80d"),
    ],
)
def test_the_key_and_the_name_are_those_of_the_release(kind, target, stored_kind, directory_name):
    entrypoint = Entrypoint(kind, target, ("--lr", "it's é"), "/env/bin/python")
    key = registry.command_key("/work", "n1", entrypoint)
    assert key == (
        f"('/work', 'n1', Command(entry=<Entry.{stored_kind}>, target='{target}', "
        """args=('--lr', "it's é"), python='/env/bin/python'))"""
    )
    assert registry.default_state_dir("train", key).name == directory_name
