"""The TLS link between the kubelet and each agent."""
