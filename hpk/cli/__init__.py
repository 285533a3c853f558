"""The command line. It parses arguments, calls hpk.commands, and prints the results. Read main.py next."""
