"""The workloads that `hpk up` names as about to be resubmitted."""

import asyncio

from hpk.commands.workloads import to_resubmit


class Listings:
    def __init__(self, **items):
        self._items = items

    async def request(self, method, path):
        return {"items": self._items.get(path.rpartition("/")[2], [])}


def item(name, owner="", **spec):
    owners = [{"uid": "other"}, {"uid": owner, "controller": True}] if owner else []
    return {"metadata": {"namespace": "ns", "name": name, "uid": name, "ownerReferences": owners}, "spec": spec}


def test_only_the_topmost_owner_is_named_and_adopted_pods_do_not_count():
    api = Listings(
        deployments=[item("web", replicas=3)],
        replicasets=[item("web-1", "web", replicas=3)],
        pods=[item(name, "web-1", restartPolicy="Always") | {"status": {"phase": "Running"}} for name in "abc"],
    )
    assert asyncio.run(to_resubmit(api, ["a"])) == ["Deployment ns/web: 2 pod(s)"]
    assert asyncio.run(to_resubmit(api, ["a", "b", "c"])) == []
