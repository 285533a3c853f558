"""The virtual kubelet: one Node whose pods are Slurm jobs."""
