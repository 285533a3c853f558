"""Pods whose main container runs once for each rank."""
