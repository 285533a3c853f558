"""A pod's gateway serves all that is not another pod: DNS, the API server, a home cluster, the site and the internet.

It is a second network namespace, made when first needed, where the agent's relays and slirp4netns live. In the pod's
own namespace their sockets would take its ports, and their interface would bypass its policies. Read gateway.py next.
"""
