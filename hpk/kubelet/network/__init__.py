"""The cluster's side of the pod network.

The kubelet gives each member of the network an address, and publishes members and Services in a directory that
agents look up. It also carries connections from this host into the network. Everything is kept in memory and
rebuilt after a restart from plans, reports and the API. Read cluster.py first, and then directory.py.
"""
