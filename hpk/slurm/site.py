"""Learns what the site has."""

from hpk.plan.site import Site

__all__ = ["Site"]
