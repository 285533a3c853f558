"""Installs and finds the programs that hpk runs, such as Kubernetes and Apptainer.

A lock file pins each conda-forge package by its hash. The packages are unpacked into a draft folder, which one rename
makes the installed one. paths.py says where a program is. Read install.py next.
"""
