"""What each `hpk` command does, in one module for each command, without click.

A command takes a `Home` and plain values. It reports progress on stderr through progress.py, returns its result for
hpk.cli to print, and fails with an HpkError. Read up.py next.
"""
