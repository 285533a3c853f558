"""Plumbing that knows nothing of pods or Slurm.

Each module is the one mechanism of its kind in hpk: records, back-off, task sets, threads for blocking calls, libc and
stream copying. All of it uses the standard library only, since the agent imports it.
"""
