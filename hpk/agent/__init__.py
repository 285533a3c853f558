"""Runs one pod inside its job. Standard library only."""
