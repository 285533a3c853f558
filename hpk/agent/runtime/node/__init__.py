"""The node as the agent sees it: mounts, /proc, memory use, paths and scratch folders. Read linux.py next.

Every rank and keeper imports these modules too, so none of them may import asyncio when it is loaded.
"""
