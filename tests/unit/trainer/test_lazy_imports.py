import subprocess
import sys

import pytest

import elasticd.trainer

LIGHT_SCRIPT = """
import sys
from elasticd.trainer import Progress, generation, give_up, phase
assert not {"torch.distributed.tensor", "torch.distributed.checkpoint"} & sys.modules.keys()
"""


def test_phase_and_progress_import_neither_dtensor_nor_dcp():
    subprocess.run([sys.executable, "-c", LIGHT_SCRIPT], check=True)


def test_every_public_name_resolves_and_no_other():
    for name in elasticd.trainer.__all__:
        assert getattr(elasticd.trainer, name).__name__ == name
    with pytest.raises(AttributeError, match="has no attribute 'Checkpoint'"):
        _ = elasticd.trainer.Checkpoint
