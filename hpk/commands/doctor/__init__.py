"""`hpk doctor` tries what a pod would need, on this host and in a probe job on a compute node.

Each check gives a finding, with advice if it is a limit or a fault. Read checks.py first; probe.py runs the job.
"""
