"""Measurements of hpk, each beside its baseline. `make bench` runs them in the lab."""
