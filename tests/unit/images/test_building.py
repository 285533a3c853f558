"""What hpk reads from the files that it builds."""

import configparser
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.base.errors import HpkError
from hpk.commands import build
from hpk.commands.home import Home
from hpk.images.building import definition, dockerfile, environment
from hpk.images.building.buildah import Buildah
from hpk.images.building.recipe import read_recipe
from hpk.images.building.workspace import BuilderError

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
    [
        *((line, True) for line in ("-r b.txt", "-e .  # see https://x", "dist/a.whl", "a @ file:a", "-f ./wheels")),
        *((line, False) for line in ("numpy==2", "a @ git+https://x/a", "-e git+https://x/a", "https://x/a.whl")),
        *((line, False) for line in ("-f https://x/wheels.html", "# from the file: requirements.in")),
    ],
)
def test_the_context_is_copied_only_if_the_file_leads_there(tmp_path: Path, line: str, whole: bool) -> None:
    (tmp_path / "requirements.txt").write_text(f"{line}\n")
    recipe = environment.as_dockerfile(read_recipe(tmp_path, None, {}), tmp_path)
    assert (recipe.context == tmp_path) == whole and images(recipe.text) == ["python:3.12-slim"]


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("channels:\n- nvidia/label/cuda-12.1.0\ndependencies:\n- conda-forge/linux-64::numpy", False),
        ("dependencies:\n- pip:\n  - --find-links https://x/wheels", False),
        ("dependencies:\n- pip:\n  - src/tool", True),
        ("dependencies: [python, {pip: [-r more.txt]}]", True),
        ("channels: [./channel]", True),
        ("dependencies: [", False),
    ],
)
def test_only_paths_in_an_environment_bring_the_context_along(tmp_path: Path, text: str, whole: bool) -> None:
    (tmp_path / "environment.yml").write_text(text)
    assert (environment.as_dockerfile(read_recipe(tmp_path, None, {}), tmp_path).context == tmp_path) == whole


def test_pip_gets_the_sites_settings_and_the_users(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(environment, "_SITE_PIP_FILES", (f"{tmp_path}/site.conf",))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("PIP_CONFIG_FILE", raising=False)
    (tmp_path / "ca.crt").write_text("the site's authority")
    (tmp_path / "site.conf").write_text(f"[global]\nindex-url=https://a%40b@x\nno_color=0\ncert={tmp_path}/ca.crt")
    (tmp_path / "pip").mkdir()
    (tmp_path / "pip/pip.conf").write_text("[global]\r\nno-color = 1\r\n", encoding="utf-8-sig")
    environment.write_site(tmp_path / "site", None)
    merged = configparser.RawConfigParser()
    merged.read(tmp_path / "site/pip.conf")
    assert dict(merged["global"]) == {"index-url": "https://a%40b@x", "no-color": "1", "cert": f"{tmp_path}/ca.crt"}
    assert b"the site's authority" in (tmp_path / "site/ca.pem").read_bytes()


@pytest.mark.parametrize("edit", ["%.*", "%%.*", "#*.", "##*.", "%x", "/./-", "//./", ":?missing"])
def test_a_base_may_take_a_part_of_an_argument(edit: str) -> None:
    expected = subprocess.check_output(["bash", "-c", f'V=3.12.1; printf %s "a:${{V{edit}}}"'], text=True)
    assert images(f"ARG V=3.12.1\nFROM a:${{V{edit}}}") == [expected]


def test_a_here_document_may_have_a_space_before_its_word() -> None:
    assert images("FROM a\nRUN python3 << 'END'\nfrom os import path\nEND") == ["a"]


@pytest.mark.parametrize(
    ("line", "shell"),
    [("%post", True), (" %post -c /bin/bash", True), ("%post -c bash -e", True), ("%post -c /bin/tcsh", False)],
)
def test_apt_is_set_up_in_any_post_section_that_a_bourne_shell_runs(line: str, shell: bool) -> None:
    assert bool(definition._POST_FOR_A_SHELL.match(line)) == shell


def test_an_argument_from_the_environment_stays_off_a_jobs_command_line(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(
        build, "module_command", lambda *words: ("sh", "-c", 'echo "$*"; printenv KEY', *map(str, words))
    )
    (tmp_path / "Dockerfile").write_text("FROM a")
    recipe = read_recipe(tmp_path, None, {"KEY": "it's\nhidden", "V": "1"})
    wanted = build.Build(["a:1"], tmp_path, None, ["KEY", "V=1"], "", pull=False, no_cache=False, in_job=False)
    said = subprocess.check_output(["bash", "-c", build._command(Home(tmp_path, tmp_path), wanted, recipe)], text=True)
    words, _, value = said.partition("\n")
    assert " --build-arg=KEY --build-arg=V=1 " in words and value == "it's\nhidden\n"


def test_buildahs_command_line_has_no_value_and_its_error_no_line_of_hpks(tmp_path: Path) -> None:
    def run(command, variables, watch):
        assert "hidden" not in str(command) and variables["KEY"] == "hidden\nkey"
        assert (tmp_path / "arguments").read_text() == "TOKEN=hidden\n"
        watch("STEP 2/2: RUN false")
        raise BuilderError(["exit status 1"])

    (tmp_path / "requirements.txt").write_text("numpy")
    recipe = read_recipe(tmp_path, None, {"TOKEN": "hidden", "KEY": "hidden\nkey"})
    buildah = Buildah(tmp_path, SimpleNamespace(work=tmp_path, cache=tmp_path, run=run, show=print))
    with pytest.raises(HpkError, match=r"requirements\.txt: exit status 1$"):
        buildah.build(replace(recipe, text="FROM scratch\nRUN false"), {})
