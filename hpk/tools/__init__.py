"""Installs and finds the programs that hpk runs, such as Kubernetes and Apptainer.

A lock file for each architecture names conda-forge's packages and the makers' own releases. They are unpacked into a
draft folder, which one rename makes the installed one. paths.py says where a program is. extras.py fetches the programs
that few users need, and own.py puts a user's own builds in the place of hpk's. Read install.py next.
"""
