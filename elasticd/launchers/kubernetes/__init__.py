"""What an agent does for Kubernetes when it runs in a pod, with any rendezvous backend.

Everything here is optional. A pod without a token, without rights, or without a route to the API
server runs its job all the same, and a healthy job makes no request. Each right is asked about
before it is used, so that the audit log gets no refusals.
"""
