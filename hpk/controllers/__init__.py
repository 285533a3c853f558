"""The webhook, the pass-through scheduler and the volume provisioner."""
