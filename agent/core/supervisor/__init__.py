"""Each node's decisions about its own workers: status, progress, health and restart mode."""
