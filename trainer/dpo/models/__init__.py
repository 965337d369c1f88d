"""The built-in GPT and Hugging Face models, their weights and their FSDP2 sharding."""
