"""Talks to Slurm."""
