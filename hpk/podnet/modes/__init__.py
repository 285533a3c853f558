"""The three ways to give a pod a network, each of which is a hpk.podnet.interface.PodNetwork.

In host mode the pod uses the node's network, in overlay mode it has a namespace that the agent connects, and in CNI
mode the site connects it. Read open.py first, which picks the mode that the plan names.
"""
