"""Probes and hooks. Both run a handler: a command, a connection, a request or a sleep. Read prober.py next."""
