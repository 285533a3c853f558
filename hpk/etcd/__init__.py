"""Looks after etcd, which holds all of a cluster's objects.

An etcd that finds its files gone starts empty, and the kubelet would take that for the deletion of every pod. So
`guard` starts it only on files that `health` finds whole. `store` reads and makes those files while etcd is stopped,
and `client` talks to it while it runs. `backups` are copies of its current keys, from either source. `upkeep` runs in
the controllers' process: it makes the backups at intervals, and keeps etcd small.
"""
