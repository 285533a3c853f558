"""The pod that `hpk interactive` makes."""

import pytest

from hpk.base.errors import HpkError
from hpk.commands.interactive import PodOptions, manifest
from hpk.core.podspec.env import expand


def container(**options):
    return manifest(PodOptions("busybox", **options), terminal=False)["spec"]["containers"][0]


@pytest.mark.parametrize("memory", ["8G", "8Gi", " 8gb ", "8192M"])
def test_sizes_as_people_type_them(memory):
    resources = container(cpus=" 4", memory=memory, gpus=1)["resources"]
    assert resources == {"requests": {"cpu": "4"}, "limits": {"memory": "8192Mi", "nvidia.com/gpu": "1"}}


def test_text_arrives_as_typed():
    text = "echo $$ $(A) $A a=b"
    made = container(argv=(text,), env=(f"A={text}",))
    assert [expand(each, {"A": "wrong"}) for each in (*made["command"], made["env"][0]["value"])] == [text, text]


def test_volumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = manifest(PodOptions("busybox", volumes=(".", "data", "data:/d")), terminal=False)["spec"]
    assert [mount["mountPath"] for mount in spec["containers"][0]["volumeMounts"]] == [str(tmp_path), "/data", "/d"]
    assert spec["volumes"][0]["hostPath"] == {"path": str(tmp_path)}
    assert spec["volumes"][1]["persistentVolumeClaim"] == {"claimName": "data"}


@pytest.mark.parametrize(
    ("flag", "options"),
    [
        ("--cpus", {"cpus": "many"}),
        ("--cpus", {"cpus": "0"}),
        ("--memory", {"memory": "4096"}),
        ("--memory", {"memory": "lots"}),
        ("--env", {"env": ("A",)}),
        ("--volume", {"volumes": ("/no/such/folder",)}),
        ("--volume", {"volumes": ("/tmp:relative",)}),
        ("--volume", {"volumes": ("/tmp:/a:ro",)}),
    ],
)
def test_a_bad_option_is_named(flag, options):
    with pytest.raises(HpkError, match=flag):
        container(**options)
