"""The formats of streams and logs, as pure code that turns bytes into values and back.

Read channels.py for what kubectl says in an exec, an attach or a port-forward, spdy.py for the older of the two
transports that carry it, and logs.py for a container's log.
"""
