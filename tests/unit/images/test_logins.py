import base64
import json
from pathlib import Path

import pytest
from yarl import URL

from hpk.images.credentials import from_home, from_secrets, matching
from hpk.images.errors import PullError
from hpk.images.registry import _proxy


def secret(config: object, key: str = ".dockerconfigjson") -> dict:
    return {"data": {key: base64.b64encode(json.dumps(config).encode()).decode()}}


@pytest.mark.parametrize(
    ("place", "host", "covered"),
    [
        ("https://index.docker.io/v1/", "docker.io", True),
        ("registry.example", "registry.example", True),
        ("registry.example", "registry.example:5000", False),
        ("registry.example", "registry.example.evil", False),
        ("*.example", "registry.example", True),
        ("*.example", "a.registry.example", False),
        ("registry.example/team", "registry.example", True),
        ("registry.example/other", "registry.example", False),
        ("[::1]:5000", "[::1]:5000", True),
    ],
)
def test_a_login_covers_only_its_registry(place: str, host: str, covered: bool) -> None:
    logins = from_secrets([secret({"auths": {place: {"username": "me", "password": "pw"}}})])
    assert bool(matching(logins, host, "team/app")) == covered


def test_both_kinds_of_secret_are_read_and_bad_ones_skipped() -> None:
    old = secret({"a.example/team": {"auth": base64.b64encode(b"old:p:w").decode()}}, ".dockercfg")
    new = secret({"auths": {"a.example": {"username": "new", "password": "hidden"}}})
    bad = [secret([]), secret({"auths": {"a.example": 3}}), {"data": {".dockercfg": "!"}}, {}]
    logins = matching(from_secrets([*bad, new, old]), "a.example", "team/app")
    assert [(login.username, login.password) for login in logins] == [("old", "p:w"), ("new", "hidden")]
    assert "hidden" not in repr(logins)


def test_a_bad_entry_costs_only_its_own_login_and_a_bad_file_is_named(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("hpk.images.credentials._login_files", lambda: [tmp_path / "config.json", tmp_path / "absent"])
    good = {"auth": base64.b64encode(b"me:hidden\n").decode(), "identitytoken": None}
    text = json.dumps({"auths": {"b.example": {"auth": "YOUR_TOKEN"}, "c.example": None, "a.example": good}})
    (tmp_path / "config.json").write_text(text)
    (login,), problems = from_home(["a.example"])
    assert (login.place, login.password, login.identity_token, problems) == ("a.example/", "hidden", "", [])
    for harmless in ("", '{"auths": null}', '{"detachKeys": "ctrl-e", "HttpHeaders": {}}'):
        (tmp_path / "config.json").write_text(harmless)
        assert from_home(["a.example"]) == ([], [])
    (tmp_path / "config.json").write_text(text[:-1] + ",}")
    (problem,) = from_home(["a.example"])[1]
    assert "config.json" in problem and "line 1" in problem and good["auth"] not in problem


@pytest.mark.parametrize("written", ["p#a/s@s:", "p%23a%2Fs%40s%3A"])
def test_a_proxys_password_may_hold_anything_and_is_never_shown(monkeypatch: pytest.MonkeyPatch, written: str) -> None:
    monkeypatch.setenv("no_proxy", "other.example")
    for value in (f"http://me:{written}@proxy:3128/", f"me:{written}@proxy:3128"):
        monkeypatch.setenv("https_proxy", value)
        proxy = URL(_proxy(URL("https://a.example")) or "")
        assert (proxy.user, proxy.password, proxy.host, proxy.port) == ("me", "p#a/s@s:", "proxy", 3128)
    monkeypatch.setenv("https_proxy", f"http://me:{written}@proxy:port")
    with pytest.raises(PullError, match="https_proxy is not an address") as failure:
        _proxy(URL("https://a.example"))
    assert written not in str(failure.value)
