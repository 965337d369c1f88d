"""Detectors for GPU and host faults. They report findings, and the core decides the action.

`monitor.py` runs the detectors and emits their findings. `gpus.py` checks NVML readings, `host.py`
checks memory, disk space and InfiniBand ports, and `kernel_log.py` follows the kernel log. NVML
calls can block, so `nvml.py` is used only by two helper processes: `nvml_server.py` for the agent,
and `nvml_dump.py` for `elasticctl doctor`.

To add a health check:

1. Give its finding a kind, and list the kind under its default action in
   `agent/core/model/faults.py`. Users can then override the action with `--on-fault`.
   If the fault slows a rank down, also list the kind in `SLOWDOWN_KINDS` there.
2. Report a `Finding` of that kind for as long as the problem lasts:
   - for the host, in a new method that `HostDetector.read` calls;
   - for a GPU, in `gpus.py`, from a `GpuReading` field that `nvml.Gpu.read` fills. The tables
     at the top of that file say which kinds are debounced, and which are not the GPU's fault;
   - for a kernel log line, with an entry in `_KERNEL_PATTERNS` in
     `agent/core/diagnosis/log_patterns.py`.
3. Add the kind to docs/reference/faults.md, and a test to tests/unit/agent/health. The fake GPUs,
   kernel log and InfiniBand port in tests/hardware.py need no hardware. A new NVML call also needs
   a function in tests/stand_in/nvml.c.

The status, journal, metrics and quarantine rules pick up the new finding without further changes.
"""
