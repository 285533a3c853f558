"""Pods whose main container runs once for each MPI rank."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parallel:
    container: str
