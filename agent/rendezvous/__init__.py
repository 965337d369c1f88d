"""Runs the core against real time, peers and a rendezvous backend (c10d, etcd or a file)."""
