"""The kubelet's HTTPS port, which the API server calls for logs, exec, attach, port-forward and metrics.

Nothing here changes a pod. Logs come from the state folder, and everything else from the pod's agent over the link.
Read app.py first, which lists the routes, and then auth.py, which checks every caller.
"""
