"""The entry point through which Lightning adds elasticd's callback to each Trainer.

Lightning loads this module in every program that creates a Trainer, so it imports nothing costly
unless the program runs under `--profile lightning`.
"""

import importlib

from elasticd.agent.runtime.ipc.profile import ProfileSettings


def create_callbacks() -> list[object]:
    profile = ProfileSettings.from_environment()
    if profile is None or profile.name != "lightning":
        return []
    return [importlib.import_module("elasticd.trainer.lightning.callback").create_for_profile()]
