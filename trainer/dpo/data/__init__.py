"""Reads, tokenizes, caches, orders and packs preference pairs."""
