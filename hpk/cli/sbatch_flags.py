"""The former place of SbatchCommand."""

from hpk.cli.options import SbatchCommand as SbatchCommand
