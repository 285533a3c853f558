"""Joining an existing Kubernetes: the two ends of the tunnel between it and the site."""
