"""Checks that need no running job: node preflight, script lint and log analysis."""
