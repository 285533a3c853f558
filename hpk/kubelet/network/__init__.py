"""The cluster's side of the pod network: addresses, the view that agents look up, and the ways in."""
