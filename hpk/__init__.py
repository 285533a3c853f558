"""A private Kubernetes for an ordinary user of a Slurm cluster."""
