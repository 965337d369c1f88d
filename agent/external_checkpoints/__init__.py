"""Finds and validates the checkpoints of Megatron, Hugging Face, Lightning and DeepSpeed."""
