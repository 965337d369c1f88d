"""The decisions: events and the time go in, actions come out. No I/O, clock or randomness.

`node.py` is the way in. docs/nodes.md has the theory of operation.
"""
