"""Turns what is known of a pod into its Kubernetes status.

outcome.py weighs the agent's report against Slurm's view of the job, to say whether the pod is over and how. pod.py
then writes the phase and the conditions as a kubelet would, and containers.py the entry of each container.
"""
