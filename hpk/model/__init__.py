"""The records that hpk's processes exchange, through the state folder and over the link.

The kubelet writes a plan (plan.py), the agent answers with reports (report.py), and a back end says what became of the
job (job.py). Jobs outlive upgrades, so a record may gain a field with a default, but no stored key may change.
"""
