"""Connects the pure core to the clock, to other agents and to a rendezvous backend.

`client.py` runs the core. The docstring of `backends` lists the steps for adding a backend.
"""
