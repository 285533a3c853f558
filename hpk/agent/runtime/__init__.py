"""Starts a pod's containers on a compute node.

A runtime (interface.py) turns a container of the plan into a running one. crun/ is the usual runtime, apptainer/
serves nodes without user namespaces, and mpi/ wraps either of them to start ranks. They share rootfs.py, volumes.py,
users.py, gpus.py, processes.py and running.py, which rest on node/. Read select.py next.
"""
