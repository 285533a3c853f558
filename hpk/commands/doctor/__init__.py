"""`hpk doctor` tries what a pod would need: on this host, with Slurm, in a probe job, and at last with a real pod.

Each check gives a finding, with advice if it is a limit or a fault. Read checks.py first, which has their order.
fix.py finds the settings that a site takes, and report.py makes the findings fit to send to someone else.
"""
