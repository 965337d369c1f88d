"""The built-in workload: preference tuning with DPO or IPO, on FSDP2."""
