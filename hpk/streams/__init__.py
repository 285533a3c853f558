"""Codecs for logs, exec, attach and port-forward."""
