"""The virtual kubelet: one Node whose pods are Slurm jobs.

main.py wires the parts together around one `Dependencies` object. pods/ has a worker for each pod, inputs/ gathers what
plans are made from, network/ gives out addresses, and server/ answers logs and exec. All of them share one event loop,
so none may touch the shared filesystem outside a thread. Read pods/worker.py next.
"""
