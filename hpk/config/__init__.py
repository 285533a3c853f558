"""The user's settings, and the facts of a running cluster.

settings.py declares each setting with its default and its entry in the manual. document.py reads them as people
type them. A start stores them in a ClusterInfo (cluster.py), which every service reads. Read settings.py next.
"""
