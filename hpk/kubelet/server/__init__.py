"""The kubelet's HTTPS port: logs, exec, attach, port-forward and metrics."""
