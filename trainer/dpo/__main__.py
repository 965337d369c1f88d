import sys

from elasticd.trainer import CheckpointError, give_up
from elasticd.trainer.dpo.errors import InputError, RunError
from elasticd.trainer.dpo.flags import parse
from elasticd.trainer.dpo.train import train

try:
    train(parse(sys.argv[1:]))
except InputError as error:
    give_up(str(error), status=2)
except (CheckpointError, RunError) as error:
    give_up(str(error))
