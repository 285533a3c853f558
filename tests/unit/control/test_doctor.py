"""`hpk doctor --fix` against a Slurm that is a function, and the doctor's smaller decisions."""

import json
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.commands.doctor import login
from hpk.commands.doctor.finding import FaultError, Finding
from hpk.commands.doctor.fix import Fixer, flags_as_changes
from hpk.commands.doctor.image import write_archive
from hpk.commands.doctor.report import make_report, public_flags
from hpk.commands.doctor.requests import MAX_CALLS, Requests
from hpk.commands.home import Home
from hpk.config.settings import Settings
from hpk.core.fitting import Option, first_taken, longest_taken
from hpk.slurm.client import Slurm
from hpk.slurm.commands import Result

NODES = "main*|4:00:00|32|16000|(null)|n[1-8]|cpu\nmain*|4:00:00|32|16000|gpu:a100:4|g1|gpu\n"
# For each rule: whether flags break it, the site's words, and what mends it.
RULES = {
    "account": (lambda flags: flags.get("account") != "physics", "Name a project", {"account": "physics"}),
    "constraint": (lambda flags: "constraint" not in flags, "Name an architecture", {"constraint": "cpu"}),
    "time": (lambda flags: int(flags["time"]) > 90, "The walltime is too long", {"time": "1h30m"}),
    "mem": (lambda flags: "mem" in flags, "No --mem here", {"memory_form": "mem-per-cpu"}),
    "gres": (lambda flags: "gres" in flags, "Use --gpus", {"gpu_form": "gpus"}),
}


class Site:
    def __init__(self, root, refuse, accounts="physics|normal\n", queue="", answer=""):
        self.refuse, self.accounts, self.queue, self.calls = refuse, accounts, queue, 0
        self.fixer = Fixer(Home(root, root), Requests(Slurm(self.run), {}), lambda *_: answer)

    async def run(self, argv, **_):
        if argv[0] != "sbatch":
            return Result(0, {"sinfo": NODES, "sacctmgr": self.accounts, "squeue": self.queue}.get(argv[0], ""))
        assert "--test-only" in argv
        self.calls += 1
        text = self.refuse(dict(word[2:].partition("=")[::2] for word in argv[1:]))
        return Result(1, err=f"sbatch: error: {text}") if text else Result(0)


@given(st.lists(st.sampled_from(sorted(RULES)), unique=True), st.booleans())
def test_any_mix_of_rules_is_met_with_just_the_settings_needed(tmp_path_factory, names, says_why):
    def refuse(flags):
        return next((RULES[name][1] if says_why else "No." for name in names if RULES[name][0](flags)), "")

    site = Site(tmp_path_factory.mktemp("home"), refuse)
    wanted = {key: value for name in names for key, value in RULES[name][2].items()}
    if "constraint" in names:
        wanted["routes"] = json.dumps([{"min_gpus": 1, "flags": "--constraint=gpu"}])
    assert site.fixer.find({}) == wanted
    assert site.calls <= 40


def test_a_site_that_takes_nothing_gets_few_calls(tmp_path):
    site = Site(tmp_path, lambda _: "Go away", "".join(f"p{number}|q{number}\n" for number in range(300)))
    with pytest.raises(FaultError, match="Go away"):
        site.fixer.find({})
    assert site.calls < MAX_CALLS / 2


def needs_account(flags):
    return "" if flags.get("account") in ("one", "two") else "Invalid account"


@pytest.mark.parametrize(
    ("listed", "given_", "words"),
    [
        ("one|\ntwo|\nclosed|\n", {}, "slurm.account must be chosen from: one, two "),
        ("", {}, r"slurm.account must be chosen \("),
        ("one|\n", {"account": "typo"}, "slurm.account must be chosen from: one "),
    ],
)
def test_an_account_is_never_guessed(tmp_path, listed, given_, words):
    with pytest.raises(FaultError, match=words) as raised:
        Site(tmp_path, needs_account, listed).fixer.find(given_)
    assert "--set slurm.account=NAME" in raised.value.finding.advice
    assert Site(tmp_path, needs_account, listed, answer=" two ").fixer.find(given_) == {"account": "two"}


def test_the_one_account_that_works_is_taken(tmp_path):
    assert Site(tmp_path, needs_account, "closed|\ntwo|\n").fixer.find({}) == {"account": "two"}


def test_a_full_queue_does_not_move_jobs_to_another_account(tmp_path):
    def refuse(flags):
        return "" if "account" in flags else "AssocMaxSubmitJobLimit"

    with pytest.raises(FaultError, match="no more jobs now"):
        Site(tmp_path, refuse, queue="7|RUNNING|1|0:01|1:00|n1|None||x\n").fixer.find({})
    assert Site(tmp_path, refuse).fixer.find({}) == {"account": "physics"}


def test_a_slurm_that_is_away_teaches_nothing(tmp_path):
    with pytest.raises(FaultError, match="does not answer"):
        Site(tmp_path, lambda _: "Unable to contact slurm controller (connect failure)").fixer.find({})


@pytest.mark.parametrize(
    ("words", "wanted"), [("--gres and --gpus are not taken", {"gpu_form": "none"}), ("You have no GPU hours", {})]
)
def test_gpu_flags_are_dropped_only_if_it_is_the_flags_that_are_refused(tmp_path, words, wanted):
    assert Site(tmp_path, lambda flags: words * bool({"gres", "gpus"} & set(flags))).fixer.find({}) == wanted


def test_a_shorter_time_for_gpus_goes_into_a_route(tmp_path):
    site = Site(tmp_path, lambda flags: "Too long a time" * ("gres" in flags and int(flags["time"]) > 60))
    assert json.loads(site.fixer.find({})["routes"]) == [{"min_gpus": 1, "flags": "--time=60"}]


def test_flags_given_to_fix_become_settings():
    settings = Settings.model_validate({"slurm": {"flags": "--nice=5"}})
    changes = flags_as_changes({"account": "a", "wckey": "k"}, settings)
    assert changes == {"account": "a", "flags": "--nice=5 --wckey=k"}


@given(st.lists(st.sets(st.sampled_from("abc"), min_size=1), min_size=1, max_size=3), st.sampled_from(["0", "1", "?"]))
def test_the_search_finds_the_preferred_values_however_misleading_the_words(allowed, words):
    options = [Option(str(index), ("a", "b", "c"), str(index), 1) for index in range(len(allowed))]
    choice = first_taken(options, lambda choice: words * any(choice[str(i)] not in ok for i, ok in enumerate(allowed)))
    assert list(choice.values()) == [min(each) for each in allowed]


@given(st.integers(5, 3000), st.integers(1, 3000))
def test_the_longest_time_is_exact(limit, wanted):
    assert longest_taken(5, wanted, lambda minutes: minutes <= limit) == min(limit, wanted)


def test_limits_come_from_any_ancestor_in_either_version_of_cgroups(tmp_path):
    files = {"user/memory.max": "1000", "user/shell/memory.max": "max", "pids/a/pids.max": "50", "pids/pids.max": "99"}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert login.cgroup_limits("0::/user/shell\n3:pids:/a\n", tmp_path) == {"memory": 1000, "tasks": 50}


@pytest.mark.parametrize(
    ("limits", "level"),
    [
        ({"ulimit -v": 8 << 30, "ulimit -u": 300, "ulimit -n": 1024}, "ok"),
        *(({name: value}, "limit") for name, value in {"ulimit -v": 1 << 30, "tasks": 32, "ulimit -t": 600}.items()),
        ({"memory": 1 << 30}, "limit"),
    ],
)
def test_login_limits(limits, level):
    assert login.check_limits(limits).level == level


def test_the_image_has_every_library_that_its_programs_load(tmp_path):
    write_archive(tmp_path / "image.tar")
    with (
        tarfile.open(tmp_path / "image.tar") as archive,
        tarfile.open(fileobj=archive.extractfile("layer.tar")) as layer,
    ):
        names = layer.getnames()
    listing = subprocess.run(["ldd", "/bin/bash"], capture_output=True, text=True, env={}).stdout
    assert {"bin/bash", "bin/getent", *(word[1:] for word in listing.split() if word[0] == "/")} <= set(names)


def test_secrets_that_a_message_repeats_are_hidden():
    settings = Settings.model_validate(
        {"runtime": {"prologue": "export API_KEY='in prologue'"}, "slurm": {"rest_token_command": "echo in-command"}}
    )
    text = "from-shell, in prologue, https://me:in-url@proxy, eyJhbGc.eyJzdWI.c2ln"
    findings = [Finding("Slurm", "fault", text, output="in-output")]
    report = make_report(
        findings, settings, {"flags": public_flags({"export": "in-flag"})}, {"SLURM_JWT": "from-shell"}
    )
    assert report["findings"][0]["text"] == "(hidden), (hidden), https://(hidden)@proxy, (hidden)"
    assert not any(f"in-{place}" in json.dumps(report) for place in ("output", "command", "flag"))


def test_secrets_in_routes_and_in_the_token_command_are_hidden():
    slurm = {"routes": [{"flags": "--export=API_TOKEN=in-route"}], "rest_token_command": "PASSWORD=in-command get"}
    findings = [Finding("Slurm", "fault", "in-route in-command")]
    report = make_report(findings, Settings.model_validate({"slurm": slurm}), {}, {})
    assert report["findings"][0]["text"] == "(hidden) (hidden)"
