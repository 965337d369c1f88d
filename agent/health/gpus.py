"""Lists the job's GPUs through NVML. Calls can block on a sick driver, so use a thread."""

import contextlib

import pynvml


def job_gpus(visible_devices: str | None) -> list[str] | None:
    """Returns their UUIDs: none on a machine without the driver, None if NVML cannot say."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return [] if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else None
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return select([pynvml.nvmlDeviceGetUUID(handle) for handle in handles], visible_devices)
    except pynvml.NVMLError:
        return None
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def select(uuids: list[str], visible_devices: str | None) -> list[str]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: up to the first entry that names no GPU.

    An index is taken in NVML's order, which is CUDA's too where the GPUs are alike.
    """
    if visible_devices is None:
        return uuids
    chosen = []
    for entry in map(str.strip, visible_devices.split(",")):
        if entry.isdigit():
            matches = uuids[int(entry) : int(entry) + 1]
        else:
            matches = [uuid for uuid in uuids if entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen
