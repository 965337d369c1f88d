"""Reads, tokenizes, caches, shuffles and packs preference pairs."""
