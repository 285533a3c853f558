"""Traps a few of the containers' system calls, and leaves all others at the kernel's speed.

A process can have only one seccomp listener and one tracer, so two jobs share them. The fast path answers socket calls.
And a pod with one mapped user lets root become another: the tracer takes up a thread that sets its ids, and answers for
the kernel until it can put the process in a user namespace that has those ids. Read spawner.py next, then tracee.py.
"""
