"""Installs and finds the pinned programs."""
