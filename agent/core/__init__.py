"""The agent's decisions, as a pure state machine: events and the time go in, actions come out.

The core does no I/O, and uses no clock or randomness. Start reading at `node.py`.
docs/concepts/rendezvous.md describes how the nodes agree.
"""
