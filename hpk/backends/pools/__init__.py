"""Runs entries of the ledger as steps of allocations that they share.

A `PoolSource` (pool.py) supplies the allocations and decides about pods that find no room. There are two: manager.py
has the pools of a Slurm cluster, and allocation.py the one job that a cluster runs inside. Another kind of pool is
another source. Read steps.py next, which books room for waiting pods, starts them and follows them.
"""
