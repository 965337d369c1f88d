"""GPU, host and kernel log detectors. They report findings, and the core decides the action."""
