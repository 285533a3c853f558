"""Starts, supervises and stops a control plane: etcd, Kubernetes' own programs, the controllers and the kubelet.

A start takes the lease on the state folder, writes the credentials and each component's command line, and leaves a
supervisor in the background. The supervisor restarts what dies, until a stop request, which any host can write, tells
it to end. job.py runs all this as a chain of Slurm jobs. Read start.py next.
"""
