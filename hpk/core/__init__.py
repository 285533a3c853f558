"""Decisions and codecs, as pure functions: no I/O and no clock.

podspec turns a pod into a plan, and request turns it into what it asks of Slurm. sync.py decides what the kubelet does
next for a pod, lifecycle decides the same for the agent, and status turns their reports into a Kubernetes status.
"""
