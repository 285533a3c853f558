"""Containers that Apptainer starts: MPI ranks, and all containers on a node without user namespaces.

Each one runs below a keeper process, which passes signals on and cleans up after it. Read runtime.py next.
"""
