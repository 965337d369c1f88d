"""The parts of taking a snapshot that differ on a GPU.

cuda      every CUDA call that a snapshot makes
streams   waits, with a limit, for the script's other streams
aborts    keeps the results of aborted NCCL kernels out of snapshots
pinning   maps buffers, and page-locks them for fast copies from a GPU
overlap   copies the weights while training continues, for `overlap_copy=True`
"""
