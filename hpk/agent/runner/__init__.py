"""The runner: hpk's process on each node of a pool, which starts the pool's pods there and says when they have ended.

The kubelet sends it orders over the link, or through the state folder while the link is down. It starts a pod as a
named step, by running the pod's script, or through the forker, a process that has already imported the agent. A pod
never depends on the runner: templates/runners.sh starts another if it dies, and that one finds the pods in /proc.
Read main.py first, then launch.py, then forker.py and keeper.py.
"""
