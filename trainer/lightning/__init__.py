"""The integration with Lightning's Trainer.

callback           the entry point: `ElasticCallback`
snapshots          restores a snapshot into the loops, and says when a step is complete
state              Lightning's checkpoint dictionary and the metrics, as a snapshot's state
loaders            the position in the data
checkpoints        which of Lightning's own checkpoints a call loads, and where it saves
calls              which of a script's `fit` calls has saved a checkpoint
cli                LightningCLI's `config.yaml` at a restart
support            the set-ups that get no snapshots
lightning_private  the private names of Lightning that the modules above need
"""

from elasticd.trainer.lightning.callback import ElasticCallback

__all__ = ["ElasticCallback"]
