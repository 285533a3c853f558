"""The usual runtime, which runs crun inside the namespaces of the parent that the batch script starts.

Each run has a root filesystem and a bundle of its own, and the agent inherits its process. Read runtime.py next.
"""
