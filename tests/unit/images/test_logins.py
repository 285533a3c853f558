import base64
import json

import pytest

from hpk.images.credentials import from_secrets, matching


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
