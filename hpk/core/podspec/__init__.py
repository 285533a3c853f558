"""Turns a pod into its plan.

The kubelet gathers all that a pod refers to into `Sources` (sources.py). From those, pod.py makes the plan, in which
nothing is left to look up. `BlockedError` means that something is missing, and the pod or container waits for it.
support.py lists what hpk refuses or ignores.
"""
