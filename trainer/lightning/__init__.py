"""The integration with Lightning's Trainer."""

from elasticd.trainer.lightning.callback import ElasticCallback

__all__ = ["ElasticCallback"]
