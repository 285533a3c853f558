"""Joins a Slurm site to an existing Kubernetes, the home cluster, as one of its Nodes.

The home cluster's side sends an invitation, which says how to reach and trust it. Then a tunnel carries connections
both ways over one SSH session. home.py is its end in the chart's pod, gateway.py is its end at the site, and mux.py is
its protocol. Read invitation.py next.
"""
