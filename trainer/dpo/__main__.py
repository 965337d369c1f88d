import sys

from elasticd.trainer import CheckpointError, give_up
from elasticd.trainer.dpo.config import InputError, parse
from elasticd.trainer.dpo.report import OutputError
from elasticd.trainer.dpo.train import train

try:
    train(parse(sys.argv[1:]))
except InputError as error:
    give_up(str(error), status=2)
except (CheckpointError, OutputError) as error:
    give_up(str(error))
