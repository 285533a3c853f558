"""Pulls, imports and stores images, one file each."""
