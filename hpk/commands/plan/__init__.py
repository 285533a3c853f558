"""`hpk plan`: what manifests would ask of Slurm, and what that would cost. It creates nothing.

manifests.py reads the objects, workloads.py finds the pods that they would make, and costs.py asks hpk.core for each
pod's request, as the kubelet does. Read estimate.py first, which joins them.
"""
