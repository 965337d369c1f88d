"""Formats status, incidents, stacks and the HTML report for `elasticctl`."""
