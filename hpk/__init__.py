"""A private Kubernetes for an ordinary user of a Slurm cluster.

The kubelet turns each pod into a plan, a back end starts a job for it, and an agent inside that job runs the plan and
writes reports, from which the kubelet makes the pod's status. docs/architecture.md follows one pod through the files.
"""
