"""Small API objects and plans for unit tests."""

from hpk.core.podspec.pod import plan_pod
from hpk.core.podspec.sources import Sources, containers_of
from hpk.model.plan import Container, Image, Plan

IMAGE = Image("example/image@sha256:0", "/images/0.sif", 0, cmd=("sh",))


def container(name="main", **fields):
    return {"name": name, "image": "image", **fields}


def pod(*containers, metadata=None, status=None, **spec):
    about = {"name": "p", "namespace": "ns", "uid": "uid", "resourceVersion": "1"} | (metadata or {})
    spec = {"restartPolicy": "Never", "containers": list(containers) or [container()]} | spec
    return {"metadata": about, "spec": spec, "status": status or {}}


def plan_of(manifest, image=IMAGE, previous=None, **sources):
    images = {spec["name"]: image for _, spec in containers_of(manifest)}
    return plan_pod(manifest, Sources(images=images, **sources), previous)


def bare_plan(*containers):
    """Each container is (name, role, restart policy)."""
    return Plan("uid", "ns", "p", "p", tuple(Container(*each, "image", IMAGE) for each in containers))
