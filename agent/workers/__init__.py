"""This node's worker group: its launch, its TCPStore and its inspection."""
