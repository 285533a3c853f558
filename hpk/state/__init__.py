"""The state folder: the record that all of hpk's processes share, on the shared filesystem.

layout.py names every path and its one writer. files.py replaces files whole, so that no reader sees half of one. Every
call here can block for as long as the filesystem stalls, so code on an event loop makes it in a thread.
"""
