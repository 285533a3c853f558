"""Fixtures for all unit tests."""

import pytest

from hpk.backends import script


@pytest.fixture(autouse=True)
def no_bundle(monkeypatch):
    """Each state folder would cost half a second for a bundle that no agent reads."""
    monkeypatch.setattr(script, "current_bundle", lambda cluster: None)
