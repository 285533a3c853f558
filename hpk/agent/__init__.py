"""Runs one pod inside its Slurm job, with the standard library only.

The agent reads the pod's plan and writes its report. pod.py carries out what hpk.core.lifecycle decides, with one
runner (container.py) for each container. A runner starts its container through runtime/, checks it through probes/
and logs it through output.py. uplink.py and streams.py talk to the kubelet. Read main.py next.
"""
