"""Setting up the process group."""

import pytest

from elasticd.trainer.dpo.distributed import DistributedContext
from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.flags import parse_flags
from tests.dpo_runs import REQUIRED_FLAGS


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_several_tasks_without_a_process_group_are_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(InputError, match="each task would train alone"):
        DistributedContext(parse_flags(REQUIRED_FLAGS))
