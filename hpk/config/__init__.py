"""Settings, and the facts of a running cluster."""
