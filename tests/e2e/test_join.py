"""`hpk join --kubeconfig`, from a login node that reaches the cluster. The cluster is alice's, and bob joins it."""

from pathlib import Path

import pytest

from tests.harness.cluster import MIRROR, Cluster, pod_manifest, set_flags
from tests.harness.factory import Factory
from tests.harness.home import offloaded
from tests.harness.waiting import eventually


@pytest.fixture(scope="module")
def home(module_make: Factory) -> Cluster:
    return module_make.cluster({"cluster.apiserver_flags": ["--kubelet-certificate-authority="]}, lab=module_make.lab())


@pytest.fixture
def site(home: Cluster, module_make: Factory) -> Cluster:
    site = module_make.cluster(lab=home.lab, user="bob", start=False)
    site.put("home.yaml", home.lab.outside(home.env["KUBECONFIG"]).read_text(), 0o600)
    return site


@pytest.mark.parametrize("mode", ["overlay", "host"])
def test_join_and_leave(home: Cluster, site: Cluster, mode: str) -> None:
    flags = "--node-name", f" {mode.title()} ", *set_flags({**MIRROR, "network.mode": mode})
    site.hpk("join", "--kubeconfig", site.home / "home.yaml", *flags)
    assert Cluster(site.lab, "bob", Path(site.home, "joined", mode)).status()["components"]["gateway"]["pid"]

    home.apply(pod_manifest(mode, **offloaded(mode) | {"schedulerName": "default-scheduler"}))
    home.wait_ready(mode)
    assert [job[0] for job in home.lab.jobs("bob")] == [home.job_id(mode)]
    token = "$(cat /var/run/secrets/kubernetes.io/serviceaccount/token)"
    url = "https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT/api"
    assert "APIVersions" in home.exec(mode, f'timeout 20 wget -qO- --header "Authorization: Bearer {token}" {url}')

    site.hpk("join", "--leave", "--node-name", mode)
    assert home.api(f"/api/v1/nodes/{mode}") is None
    eventually(lambda: not home.lab.jobs("bob"))


def test_what_cannot_be_joined_is_refused(site: Cluster) -> None:
    refusals = {
        ("--kubeconfig", "missing"): "cannot use the kubeconfig missing",
        ("--kubeconfig", site.home / "home.yaml", "--node-name", "../up"): "node.name",
        ("--tunnel",): "is for hpk's chart",
        (): "Give one of",
    }
    for flags, message in refusals.items():
        result = site.hpk("join", *flags, check=False)
        assert result.returncode
        assert message in result.stderr
