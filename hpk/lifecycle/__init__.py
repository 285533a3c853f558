"""Decides what happens next to a pod's containers."""
