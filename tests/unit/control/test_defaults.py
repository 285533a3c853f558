"""The site's file and Slurm's variables, below a user's own settings."""

from pathlib import Path

import pytest

from hpk.base.errors import HpkError
from hpk.commands import control_job
from hpk.commands.home import Home
from hpk.config.defaults import VARIABLES
from hpk.core.request.job import default_flags
from hpk.slurm.open import chain_client, open_client


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in (*VARIABLES, "SLURM_JOB_ID", "HPK_SITE_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("hpk.commands.home.SITE_CONFIG", tmp_path / "etc.yaml")
    home = Home(tmp_path / "home", tmp_path / "tools")
    home.create()
    return home


@pytest.fixture
def site(tmp_path):
    return tmp_path / "etc.yaml"


def test_variables_are_defaults_and_are_not_stored(home, monkeypatch):
    flags = {"account": "a", "partition": "p,q", "qos": "low", "reservation": "r", "constraint": "[x|y]"}
    for name, value in flags.items():
        monkeypatch.setenv(f"SBATCH_{name.upper()}", f" {value}\r")
    assert default_flags(home.settings().slurm) == flags
    settings = home.remember(["slurm.qos=high", "slurm.flags=-p own", "slurm.time=90s"])
    assert default_flags(settings.slurm) == flags | {"qos": "high", "partition": "own"} and settings.slurm.time == 90
    assert "account" not in home.config.read_text()
    said = "\n".join(home.adopt(settings, as_job=False))
    assert "Took SBATCH_ACCOUNT=a, SBATCH_RESERVATION=r, SBATCH_CONSTRAINT=[x|y] from" in said
    assert "Ignored SBATCH_QOS=low" in said and "Ignored SBATCH_PARTITION" in said


@pytest.mark.parametrize("value", ["a,b", "all", "a b", "ALL"])
def test_several_clusters_are_refused_unless_a_setting_chooses(home, monkeypatch, value):
    monkeypatch.setenv("SLURM_CLUSTERS", value)
    with pytest.raises(HpkError, match=r"SLURM_CLUSTERS=.* several clusters.*slurm\.cluster"):
        home.settings()
    assert home.images and home.settings(["slurm.cluster=b"]).slurm.cluster == "b"


@pytest.mark.parametrize("value", ["b", " b\n", "b,", "b,b"])
def test_one_cluster(home, monkeypatch, value):
    monkeypatch.setenv("SLURM_CLUSTERS", value)
    assert open_client(home.settings().slurm).cluster_flags == ["--clusters=b"]


def test_inside_a_job_slurm_has_chosen_the_cluster(home, monkeypatch):
    for name, value in {"SLURM_CLUSTERS": "a,b", "SLURM_JOB_ID": "1", "SLURM_CLUSTER_NAME": "b"}.items():
        monkeypatch.setenv(name, value)
    assert home.settings().slurm.cluster == "b"
    assert open_client(home.settings(["slurm.cluster=a"]).slurm, inside=True).cluster_flags == ["--clusters=b"]


def test_a_hand_over_keeps_the_defaults_of_hpk_up(home, site, monkeypatch):
    site.write_text("slurm.qos: low")
    with monkeypatch.context() as shell:
        shell.setenv("SBATCH_ACCOUNT", "a")
        shell.setenv("SLURM_CLUSTERS", "b")
        home.adopt(home.settings(), as_job=True)
    site.unlink()
    home.remember(["slurm.partition=p"])
    assert default_flags(control_job._settings(home).slurm) == {"account": "a", "partition": "p", "qos": "low"}
    assert chain_client(home.cluster).cluster_flags == ["--clusters=b"]
    home.cluster.control_job.touch()
    with pytest.raises(HpkError, match="on the cluster b"):
        home.adopt(home.settings(), as_job=True)


def test_the_sites_file_lies_below_key_by_key(home, site, monkeypatch):
    site.write_text(
        "slurm: {account: site, qos: site, time: 30}\npods.env: {A: site, B: site}\nimages: {folder: images}\n"
        "network: {mode: cni, egress: [{action: deny}]}\n"
    )
    home.config.write_text("slurm:\n  qos: own\n  time:\npods: {env: {B: own}}\nnetwork: {cni: x, egress: []}\n")
    monkeypatch.setenv("SBATCH_ACCOUNT", "shell")
    settings = home.remember(["pods.env.C=set"])
    assert (settings.slurm.account, settings.slurm.qos, settings.slurm.time) == ("site", "own", 1800)
    assert settings.pods.env == {"A": "site", "B": "own", "C": "set"} and settings.network.egress == ()
    assert home.images == site.parent / "images" and "site" not in home.config.read_text()
    assert home.remember(["slurm.qos="]).slurm.qos == "site"


def test_a_variable_names_the_sites_file(home, site, monkeypatch):
    site.write_text("slurm.qos: etc")
    monkeypatch.chdir(home.root)
    monkeypatch.setenv("HPK_SITE_CONFIG", "group.yaml")
    with pytest.raises(HpkError, match=f"HPK_SITE_CONFIG names {home.root}/group.yaml"):
        home.settings()
    Path("group.yaml").write_text("\ufeffslurm:\r\n  account: group\r\n")
    assert default_flags(home.settings().slurm) == {"account": "group"}
    monkeypatch.setenv("HPK_SITE_CONFIG", str(home.root))
    with pytest.raises(HpkError, match=f"cannot read {home.root}: Is a directory"):
        home.settings()


@pytest.mark.parametrize("mistake", ["slurm: [", "slurm.acount: x", "slurm.time: soon", "- a", "pods.env: x"])
@pytest.mark.parametrize("own", [False, True])
def test_an_error_names_its_file(home, site, mistake, own):
    wrong, right = (home.config, site) if own else (site, home.config)
    wrong.write_text(mistake)
    right.write_text("slurm.qos: a")
    with pytest.raises(HpkError, match=f"^{wrong}: "):
        home.settings(["slurm.account=a"])


def test_an_error_after_set_names_no_file(home, site):
    site.write_text("slurm.time: 30")
    with pytest.raises(HpkError, match=r"^slurm\.time"):
        home.settings(["slurm.time=soon"])


@pytest.mark.parametrize(
    ("more", "named"),
    [([], "rest_token_file"), (["slurm.cluster=b"], "slurm.cluster"), (["pools.auto=true"], "pools need srun")],
)
def test_what_slurmrestd_cannot_do_is_refused(home, more, named):
    with pytest.raises(HpkError, match=named):
        home.remember(["slurm.rest_url=http://login:6820", *more, *["slurm.rest_token_command=true"] * len(more)])
