"""Builds images as an ordinary user, with Buildah or Apptainer, on scratch.

recipe.py finds the user's file and tells its kind. hpk pulls the images that it starts from, and hands them to the
builder, which therefore never asks a registry. The builder runs as a pretended root (as_root.py) in a workspace, and
leaves one file, which is imported like any other. Read buildah.py next.
"""
