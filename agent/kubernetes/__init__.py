"""Access to the Kubernetes API server from inside a pod, for the rendezvous and the launcher."""
