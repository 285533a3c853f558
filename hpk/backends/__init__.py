"""Runs each pod's plan somewhere: as a Slurm job, as a step of an allocation, or as a local process.

Every pod that the kubelet has asked for is an entry in one ledger (ledger.py), and stands in one waiting line (line.py)
until it starts. jobs/ submits and follows the entries that are jobs, and pools/ starts and follows those that are
steps. Neither knows the other: a pool's own job is one more entry, which pools/ adds and jobs/ submits. gate.py keeps
an entry out of the line while its owner's jobs keep dying, as health.py decides. All file access goes through disk.py,
off the event loop. Read interface.py for the contract, and then router.py, which joins the parts.
"""
