"""Turns a pod into what it asks of Slurm, without I/O or a clock.

Flags come in layers: those derived from the containers' resources, then the settings', a route's, the Namespace's and
the pod's. They are merged and read once, into a `JobRequest` with typed `Resources`. Read job.py first. placement.py
then adds the partition and the nodes, and forms.py rewrites the flags of any job as the site takes them.
"""
