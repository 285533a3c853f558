"""Slurm's command line: its syntax, its replies, and the one client through which every job is submitted.

Slurm can act on a request and lose the reply, or not answer at all. So a submission may end in doubt, and a failed
listing is never taken for an empty one. Read client.py first; commands.py runs the programs, and replies.py reads them.
open.py makes a client from the settings, and rest/ stands in for the programs where a host lacks them.
"""
