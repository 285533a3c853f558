"""Gathers what a pod's plan is made from, and notices when that changes.

planner.py collects ConfigMaps and Secrets (objects.py), images (pulls.py), tokens (tokens.py), claims and an address,
and hands them to hpk.core. triggers.py declares all that makes a pod be planned again.
"""
