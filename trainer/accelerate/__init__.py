"""Snapshots, and an exact resume, for a training loop that is written with Accelerate.

loop                 the entry point: `ElasticLoop`
position             the epoch, the place in the data, and the accumulation counter
steps                counts the optimizer steps
state                what a snapshot holds, and when it could not be exact
folders              adds the loop's position to the folders of `save_state`
accelerate_private   the private names of Accelerate
"""

from elasticd.trainer.accelerate.loop import ElasticLoop

__all__ = ["ElasticLoop"]
