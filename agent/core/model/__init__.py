"""The data that the core works on: cluster state, job, settings, faults, snapshots and telemetry.

The classes are msgspec structs. Those that are stored in `job.json`, `goodput.json` or the
rendezvous backend are file formats: `field(name=...)` gives a field's name in the stored JSON,
which must not change.
"""

import dataclasses
from typing import TYPE_CHECKING

import msgspec

__all__ = ["replace"]

if TYPE_CHECKING:
    # mypy checks the keyword arguments of this function, for structs too.
    from dataclasses import replace  # noqa: TID251
else:

    def replace(value, /, **changes):
        """Returns a copy of a struct or a dataclass, like `copy.replace` of Python 3.13."""
        if isinstance(value, msgspec.Struct):
            return msgspec.structs.replace(value, **changes)
        return dataclasses.replace(value, **changes)  # noqa: TID251
