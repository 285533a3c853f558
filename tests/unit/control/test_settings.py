"""Settings as people type them."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.base.errors import HpkError
from hpk.base.units import format_duration, format_size, parse_duration, parse_size
from hpk.commands.home import Home
from hpk.config.document import all_fields
from hpk.config.settings import Settings


@pytest.fixture
def home(tmp_path: Path) -> Home:
    return Home(tmp_path, tmp_path / "tools")


@pytest.mark.parametrize("text", ["4G", "4Gi", " 4 GB ", "4gib", "4096M", "4294967296", "0.00390625T"])
def test_sizes(text: str) -> None:
    assert parse_size(text) == 4 << 30


@pytest.mark.parametrize("text", ["5400", "90m", "1h30m", "1H 30 min", "1.5 hours", "90:00", "1:30:00", "0-1:30"])
def test_durations(text: str) -> None:
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["", "-1", "G", "4X", "1e9", "1h30", "٤", "1:2:3:4", "nan"])
def test_what_is_neither(text: str) -> None:
    for parse in (parse_size, parse_duration):
        with pytest.raises(ValueError, match="write it like"):
            parse(text)


@given(st.integers(0, 1 << 55))
def test_what_is_printed_can_be_read_back_roughly(number: int) -> None:
    assert parse_size(format_size(number)) == pytest.approx(number, rel=0.06)
    assert parse_duration(format_duration(number)) == pytest.approx(number, rel=0.06)


def test_every_setting_is_explained_and_survives_being_stored() -> None:
    assert [key for key, field in all_fields() if not field.description] == []
    assert Settings.model_validate_json(Settings().model_dump_json()) == Settings()


def test_a_messy_file_means_the_same_as_a_clean_one(home: Home) -> None:
    home.config.write_text(
        "pods: {log_size: 4Mi}\nnetwork: {mode: host, fast_path: 'off', egress: [{action: deny}]}\nslurm: {time: 90m}\n"
    )
    clean = home.settings()
    messy = "Pods:\r\n  log-size: ' 4 mb'\r\nnetwork.mode: HOST\r\nnetwork:\r\n  fastPath: no\r\n"
    messy += "  egress:\r\n  - Action: ' Deny'\r\n"
    messy += "slurm:\r\n  time: 1:30:00\r\nimages:\r\n"
    for encoding in ("utf-8-sig", "utf-16"):
        home.config.write_bytes(messy.encode(encoding))
        assert home.settings() == clean


def test_text_stays_as_typed(home: Home) -> None:
    prologue = "module load a: b # c\necho {}"
    home.remember(
        ["pods.env={A: no, B: 010, C: 1.10, D: 1:30:00, E: true}", f"runtime.prologue={prologue}", "slurm.account=007"]
    )
    settings = home.settings()
    assert settings.pods.env == {"A": "no", "B": "010", "C": "1.10", "D": "1:30:00", "E": "true"}
    assert (settings.runtime.prologue, settings.slurm.account) == (prologue, "007")


@given(
    st.text(st.characters(categories=("L", "N", "P", "S", "Zs"), include_characters="\n")).map(lambda text: f"x{text}x")
)
def test_any_text_is_remembered(tmp_path_factory: pytest.TempPathFactory, text: str) -> None:
    home = Home(tmp_path_factory.mktemp("home"), Path())
    assert home.remember([f"pods.env.A={text}"]) == home.settings()
    assert home.settings().pods.env == {"A": text}


def test_remembering_keeps_comments_and_other_keys(home: Home) -> None:
    home.config.write_text("# mine\nslurm:\n  account: a  # the grant\n  qos: q\nNode.Name: old\n")
    home.remember(["slurm.account=b", "slurm={partition: p}", "slurm.qos=", "node.name=new"])
    assert home.config.read_text() == "# mine\nslurm:\n  account: b  # the grant\n  partition: p\nNode.Name: new\n"
    home.config.write_text("# only a comment")
    home.remember(["slurm.max_jobs=3"])
    assert home.config.read_text() == "# only a comment\nslurm:\n  max_jobs: 3\n"


def test_flags_are_a_list_or_words(home: Home) -> None:
    for value in ("--v=1 --a='b c'", "[--v=1, --a=b c]"):
        assert home.settings([f"cluster.apiserver_flags={value}"]).cluster.apiserver_flags == ("--v=1", "--a=b c")


def test_a_maps_keys_may_hold_dots(home: Home) -> None:
    home.remember(['images.mirrors={docker.io: "http://a:1"}'])
    home.remember(["images.mirrors.quay.io=http://b:2"])
    assert home.settings().images.mirrors == {"docker.io": "http://a:1", "quay.io": "http://b:2"}
    home.remember(["images.mirrors.docker.io="])
    assert list(home.settings().images.mirrors) == ["quay.io"]


def test_paths_are_remembered_whole(home: Home, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir("/usr")
    monkeypatch.setenv("HOME", "/home/me")
    home.remember(["images.folder=my images", "volumes.folder=~/v"])
    monkeypatch.chdir("/")
    assert (home.images, home.settings().volumes.folder) == (Path("/usr/my images"), Path("/home/me/v"))


@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("slurm.acount=a", "nearest known one is slurm.account"),
        ("account=a", "nearest known one is slurm.account"),
        ("image.mirrors={}", "nearest known one is images.mirrors"),
        ("slurm={acount: a}", "nearest known one is slurm.account"),
        ("slurm.account", "KEY=VALUE"),
        ("slurm=3", "holds keys such as"),
        ("pods.log_size=big", "pods.log_size: 'big' is not a size"),
        ("network.mode=fast", "network.mode: should be 'auto'"),
        ("pods.env={a: b", "pods.env: not valid YAML"),
        ("pods.env=!!python/name:os.system", "not valid YAML"),
        ("network.mode=cni", "network.cni must name"),
        ("node.name=a_b", "cannot name a Node"),
        ("node.labels={site: far north}", "is not a label"),
        ("node.labels={a/b/c: d}", "is not a label"),
        ("pods.env={A=b}", "cannot be a variable"),
        ("runtime.template=/no/such", "runtime.template: there is no file /no/such"),
        ("images.ca_file=/etc", "images.ca_file: there is no file /etc"),
        ("images.folder=$HPK_NO_SUCH/x", "HPK_NO_SUCH"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_remembered(home: Home, assignment: str, complaint: str) -> None:
    with pytest.raises(HpkError, match=complaint):
        home.remember(["slurm.qos=q", assignment])
    assert not home.config.exists()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"slurm:\n  qos: a\nslurm:\n  account: b\n", "line 3: slurm is given twice"),
        (b"slurm:\n\tqos: a\n", "line 2.*not tabs"),
        ("slurm:\n  qos:\xa0a\n  account: b\n".encode(), "no-break spaces"),
        (b"- a\n", "the top level holds keys"),
        (b"\xff", "not UTF-8"),
        (b"#" * (1 << 20), "larger than"),
        (b"[" * 5000, "not valid YAML"),
        (b"pods: &a {env: {x: *a}}", "aliases"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_and_left_alone(home: Home, content: bytes, complaint: str) -> None:
    home.config.write_bytes(content)
    with pytest.raises(HpkError, match=f"config.yaml.*{complaint}"):
        home.remember(["node.name=a"])
    assert home.config.read_bytes() == content


def test_set_mends_a_bad_value(home: Home) -> None:
    home.config.write_text("pods: {log_size: big}\n")
    assert home.remember(["pods.log_size=1M"]) == home.settings()
