"""The rules of a pod's life on its node, as pure functions that the agent carries out.

They say which container starts or stops next, and what a probe's results amount to. Read actions.py next.
"""
