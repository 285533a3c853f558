"""The pod network, as the agent on a compute node provides it.

At the bottom, protocol.py says how the kubelet publishes the cluster, directory.py looks those entries up, and
router.py decides from them where each connection goes. Three independent packages carry out its decisions: overlay/
moves packets between pods, gateway/ serves DNS and the way out, and fastpath/ swaps sockets so that TCP can bypass
the overlay. On top, modes/ puts these together as the PodNetwork of interface.py. Read protocol.py first.
"""
