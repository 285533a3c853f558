"""Distributions add new features to old kernels, so the version must not decide on the fast path."""

import os

import pytest

from hpk.podnet.fastpath import start


@pytest.mark.parametrize(("release", "has_flag"), [("5.14.0-503.el9.x86_64", True), ("6.8.0", False)])
def test_the_kernels_features_decide(monkeypatch, release, has_flag):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "n1", release, "", "x86_64")))
    monkeypatch.setattr(start.filters, "knows", lambda flags: has_flag)
    assert start.is_default() == has_flag
