"""The file through which `ElasticLoop` tells the agent what a `save_state` folder must hold."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

MANIFEST_NAME = "elasticd_manifest.json"
_MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class AccelerateManifest:
    step: int  # optimizer steps done
    world_size: int  # the ranks that save: 1 if the script calls `save_state` on rank 0 alone
    registered_objects: int

    @classmethod
    def read(cls, folder: Path) -> AccelerateManifest | None:
        """Returns None if the folder has no manifest. Raises ValueError if it is corrupt."""
        try:
            with (folder / MANIFEST_NAME).open("rb") as file:
                values = json.loads(file.read(_MAX_BYTES))
            return cls(*(int(values[name]) for name in cls.__dataclass_fields__))
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, OverflowError):
            raise ValueError(f"{MANIFEST_NAME} is corrupt") from None

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_NAME).write_text(json.dumps(asdict(self)))
