"""The fast path: a pod's TCP sockets are swapped for sockets of the node, on both ends."""
