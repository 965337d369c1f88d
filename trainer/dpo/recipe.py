"""The settings that a resume must not change. It is checkpointed only to be compared."""

from typing import Any


class Recipe:
    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def state_dict(self) -> dict[str, Any]:
        return self._settings

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        changed = [
            f"{name} was {saved[name]} and is now {value}"
            for name, value in self._settings.items()
            if saved.get(name, value) != value
        ]
        if changed:
            raise ValueError(", ".join(changed))
