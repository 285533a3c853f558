"""The state folder: the record that the kubelet and the agents share."""
