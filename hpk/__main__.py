"""`python -m hpk` is the `hpk` command."""

from hpk.cli.main import main

main()
