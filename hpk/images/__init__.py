"""Pulls, imports and stores images. Each becomes one SIF file that never changes, in a folder that all nodes share.

Layers come from a registry (pull.py) or a file (importer.py). builder.py has them flattened by another process, and
catalog.py records which file a name stands for. export.py turns a file back into layers, and building/ makes images
of a user's own code. Read store.py first: it is all that the kubelet uses.
"""
