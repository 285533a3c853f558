"""Containers that Apptainer starts: MPI ranks, and all those on a node without user namespaces."""
