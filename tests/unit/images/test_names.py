import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from hpk.config.settings import ImageSettings
from hpk.images.errors import InvalidNameError
from hpk.images.names import parse, sif_path

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("busybox", "docker.io/library/busybox:latest"),
        (" docker://busybox:1.36\r\n", "docker.io/library/busybox:1.36"),
        ("index.docker.io/busybox", "docker.io/library/busybox:latest"),
        ("team/a__b.c--d:V_1", "docker.io/team/a__b.c--d:V_1"),
        ("localhost/app", "localhost/app:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("login:5000/a/b/c:1", "login:5000/a/b/c:1"),
        ("Quay.IO/app", "quay.io/app:latest"),
        ("[::1]:5000/app", "[::1]:5000/app:latest"),
        (f"app:1@{DIGEST}", f"docker.io/library/app@{DIGEST}"),
    ],
)
def test_names_are_completed(name: str, full: str) -> None:
    assert str(parse(name)) == full


@pytest.mark.parametrize(
    "name",
    [
        *("", "Busybox", "a b", "a:", "a:-1", "a//b", "a/../b", "a/", "-a.io/b", "a@", "a@sha256:12", "a:1\n2", "é"),
        *("a" * 256, "a:" + "1" * 129, "a" * 10**6, "a-" * 500 + "!", "library://alpine", "./tool.sif"),
    ],
    ids=lambda name: name[:20],
)
def test_bad_names_are_refused(name: str) -> None:
    with pytest.raises(InvalidNameError, match="not a valid image name"):
        parse(name)


@given(st.text("ab1A./:@-_[] ", max_size=20))
def test_a_name_is_refused_or_has_a_stable_full_form(name: str) -> None:
    with contextlib.suppress(InvalidNameError):
        reference = parse(name)
        assert "/../" not in str(reference)
        assert parse(str(reference)).version == reference.version


def test_paths_name_sif_files() -> None:
    assert sif_path("/my images/a.sif") == sif_path("file:///my images/a.sif") == Path("/my images/a.sif")
    assert sif_path("~/a.sif") == Path.home() / "a.sif"
    assert sif_path("team/a.sif") is None


def test_settings_are_tidied() -> None:
    mirrors = {" Index.Docker.io ": "HTTP://Login:5000/v2/ , mirror.example/hub"}
    settings = ImageSettings(mirrors=mirrors, architecture=" AArch64")
    assert settings.mirrors == {"docker.io": "http://login:5000,https://mirror.example/hub"}
    assert settings.wanted_architecture == "arm64"


@pytest.mark.parametrize("url", ["", "ftp://host", "http://host:port", "https://me:secret@host", "a b"])
def test_bad_mirrors_are_refused(url: str) -> None:
    with pytest.raises(ValidationError):
        ImageSettings(mirrors={"docker.io": url})
