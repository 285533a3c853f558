"""The fast path takes TCP connections between pods off the overlay, so that their data passes through no agent.

A seccomp filter hands the containers' socket calls to the agent. On a connect, the two pods' agents open a connection
from node to node, and each puts its end in the place of its program's socket, which is then called switched. In any
doubt the call is left to the kernel, and so to the overlay. Read start.py next, and then dispatch.py.
host.py does the same for programs on the node's own network.
"""
