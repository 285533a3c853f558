"""Turns what is known of a pod into its Kubernetes status."""
