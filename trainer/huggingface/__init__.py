"""The integration with the Hugging Face Trainer, and so with the trainers of TRL."""

from elasticd.trainer.huggingface.attachment import attach
from elasticd.trainer.huggingface.callback import ElasticCallback

__all__ = ["ElasticCallback", "attach"]
