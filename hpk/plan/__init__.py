"""Turns a pod into what its job must do."""
