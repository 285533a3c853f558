"""Gives entries of the ledger a job of their own.

submitter.py takes them from the waiting line as fast as throttle.py allows, and hands them to a queue (queue.py).
watcher.py polls that queue once for all jobs, and follow.py decides what a poll means for each. Read submitter.py next.
"""
