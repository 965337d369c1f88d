import subprocess
import sys

import pytest

import elasticd.trainer

LIGHT_SCRIPT = """
import sys
from elasticd.trainer import Progress, generation, give_up, phase
assert "torch" not in sys.modules
"""


def test_phase_and_progress_do_not_import_torch():
    subprocess.run([sys.executable, "-c", LIGHT_SCRIPT], check=True)


def test_every_public_name_resolves_and_no_other():
    for name in elasticd.trainer.__all__:
        assert getattr(elasticd.trainer, name).__name__ == name
        assert name in dir(elasticd.trainer)
    with pytest.raises(AttributeError, match="has no attribute 'Checkpoint'"):
        _ = elasticd.trainer.Checkpoint
