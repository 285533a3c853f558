"""Pods whose main container runs once for each rank.

Slurm cannot be called from the parent's user namespace, so the agent asks a launcher outside it (launcher.py, through
steps.py) to run srun or mpiexec. Each task of that step is rank.py, which starts its container from a record on the
shared filesystem. Stored scripts start launcher, rank, share_server and sweeper by name. Read runtime.py next.
"""
