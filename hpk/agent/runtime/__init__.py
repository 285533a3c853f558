"""Starts containers on a compute node."""
