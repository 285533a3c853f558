"""What hpk reads from the files that it builds."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.base.errors import HpkError
from hpk.images.building import definition, dockerfile, environment
from hpk.images.building.recipe import read_recipe

STAGES = """\
# syntax=docker/dockerfile:1
ARG REGISTRY="quay.io" TAG
ARG BASE=$REGISTRY/base:${TAG:-1}
from --platform=$BUILDPLATFORM \\
  # a comment
  ${BASE} as Build
RUN <<-'END' cat >/x && echo "<<NOT" $((1<<BITS))
FROM not-an-image
	END
FROM tools-$TARGETARCH AS tools
FROM composer AS composer
FROM build
ARG UV=uv:1
COPY --link --from=$UV /uv --from=a-file /bin/
RUN --mount=type=bind,from=composer,target=/c true
COPY --from=0 /x /x
"""


def images(text: str, target: str = "", **arguments: str) -> list[str]:
    return [use.image for use in dockerfile.uses(text, arguments, "arm64", target)]


def test_only_the_images_that_the_target_needs_are_found() -> None:
    assert images(STAGES) == ["quay.io/base:1", "uv:1", "composer"]
    assert images(STAGES, TAG="2", UV="uv:2") == ["quay.io/base:2", "uv:2", "composer"]
    assert images(STAGES, "tools") == ["tools-arm64"]
    assert images("# escape=`\nFROM `\n a:1\nRUN dir c:\\\nFROM scratch\nCOPY --from=0 a b") == ["a:1"]


def test_steps_keep_their_lines_when_a_base_is_replaced() -> None:
    first = dockerfile.stages(STAGES)[0][0]
    for text in (STAGES, replaced := dockerfile.with_bases(STAGES, {first: "other"})):
        assert [[step.line for step in stage] for stage in dockerfile.stages(text)] == [
            [4, 7],
            [10],
            [11],
            [*range(12, 17)],
        ]
    assert replaced.splitlines()[3] == "FROM other as Build"


@given(st.lists(st.sampled_from([*STAGES.split(" "), "\n", "\\\n", "${", "}", '"', "<<", "--from=", "FROM"])))
def test_any_text_is_left_for_buildah_to_refuse(words: list[str]) -> None:
    text = " ".join(words)
    starts = {use.step: "x" for use in dockerfile.uses(text, {}, "amd64") if use.step.keyword == "FROM"}
    assert dockerfile.with_bases(text, starts).count("\n") == text.count("\n")


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("Containerfile", b"FROM a\nRUN cat <<END\nBootstrap: docker\nEND", "dockerfile"),
        ("Dockerfile.txt", b"from a", "dockerfile"),
        ("recipe", b"\xef\xbb\xbf# mine\r\nBootStrap: docker\r\nFrom: a\r\n", "definition"),
        ("env.YAML", b"dependencies: [python]", "conda"),
        ("requirements-gpu.txt", "torch\r\n".encode("utf-16"), "pip"),
    ],
)
def test_the_kind_of_a_file_is_told(tmp_path: Path, name: str, content: bytes, kind: str) -> None:
    (tmp_path / name).write_bytes(content)
    recipe = read_recipe(tmp_path / name, None, {})
    assert (recipe.kind, recipe.context) == (kind, tmp_path) and not {"\r", "\ufeff"} & set(recipe.text)


def test_a_missing_or_doubtful_file_is_named(tmp_path: Path) -> None:
    with pytest.raises(HpkError, match="has no Dockerfile"):
        read_recipe(tmp_path, None, {})
    (tmp_path / "a.def").touch()
    (tmp_path / "b.def").write_bytes(bytes(2 << 20))
    with pytest.raises(HpkError, match=r"both a\.def and b\.def"):
        read_recipe(tmp_path, None, {})
    with pytest.raises(HpkError, match="larger than 1 MiB"):
        read_recipe(tmp_path, Path("b.def"), {})


def test_a_definitions_stages_name_their_images(tmp_path: Path) -> None:
    (tmp_path / "a.def").write_text(
        "Bootstrap: docker\nFrom: tool:{{ V }} # why\nRegistry: quay.io\nNamespace: team\n%arguments\n V=1\n"
        "%post\n echo\n From: nothing\nBootstrap: localimage\nFrom: /a.sif\n%post\nBootstrap: docker\nFrom: b"
    )
    assert definition.images(read_recipe(tmp_path, None, {})) == ["quay.io/team/tool:1", "b"]
    assert definition.images(read_recipe(tmp_path, None, {"V": "2"}))[0] == "quay.io/team/tool:2"


@pytest.mark.parametrize(
    ("line", "whole"),
    [("numpy==2", False), ("a @ git+https://x/a", False), ("-r b.txt", True), ("-e .", True), ("dist/a.whl", True)],
)
def test_the_context_is_copied_only_if_the_file_leads_there(tmp_path: Path, line: str, whole: bool) -> None:
    (tmp_path / "requirements.txt").write_text(f"{line}\n")
    recipe = environment.as_dockerfile(read_recipe(tmp_path, None, {}), tmp_path)
    assert (recipe.context == tmp_path) == whole and images(recipe.text) == ["python:3.12-slim"]
