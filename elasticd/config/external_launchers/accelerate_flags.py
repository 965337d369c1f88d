"""Recognizes the flags that `accelerate launch` has and torchrun lacks.

Only their names are known here. Accelerate itself checks their values and says what they mean.
`--env` and `--vm` are left out, because Accelerate silently ignores them except on TPU pods.
"""

import re

_SWITCH = re.compile(
    r"""-q|--(
        quiet | debug | cpu | multi_gpu | same_network | enable_cpu_affinity | downcast_bf16
      | use_(deepspeed|fsdp|parallelism_config|megatron_lm)
      | dynamo_use_\w+ | fp8_use_autocast_during_eval
      | tpu | (no_)?tpu_cluster | tpu_use_sudo
    )""",
    re.VERBOSE,
)
_FLAG_WITH_VALUE = re.compile(
    r"""--(
        mixed_precision | gpu_ids | machine_rank | main_process_(ip|port) | main_training_function
      | num_(processes|machines|cpu_threads_per_process) | gradient_(accumulation_steps|clipping)
      | zero_stage | mpirun_hostfile
      | (aws|deepspeed|dynamo|fp8|fsdp|megatron_lm|offload|parallelism_config|zero3)_\w+
    )""",
    re.VERBOSE,
)


def with_underscores(flag: str) -> str:
    """Returns the spelling that every release of Accelerate accepts."""
    return flag[:2] + flag[2:].replace("-", "_")


def count_values(flag: str) -> int | None:
    """Returns how many values the flag takes, or None if it is not one of these flags."""
    name = with_underscores(flag)
    if _SWITCH.fullmatch(name):
        return 0
    return 1 if _FLAG_WITH_VALUE.fullmatch(name) else None
