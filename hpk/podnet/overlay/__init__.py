"""The overlay carries a pod's frames in user space, which needs no privilege on the node.

A thread reads each frame from the pod's interface, finds the flow that it belongs to, rewrites its addresses, and
passes it to its next hop: a tunnel to another pod's agent, or the pod's gateway. Read forwarder.py next.
"""
