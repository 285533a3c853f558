"""The TLS link between the kubelet and each agent.

The agent dials, and keeps one connection on which both ends send the messages of hpk.model.messages. The link only
makes news travel faster: plans and reports are also in the state folder, so no delivery is promised. For an exec, an
attach or a connection into the pod, the kubelet asks the agent to dial a further connection, called a stream.
Read channel.py first, and then client.py and server.py for the two ends.
"""
