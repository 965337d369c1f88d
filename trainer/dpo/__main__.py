"""Runs the trainer for `-m elasticd.trainer.dpo`."""

from elasticd.trainer.dpo.main import main

main()
