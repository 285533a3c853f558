import asyncio

from hpk.kube.api import ApiError
from hpk.kube.informer import Informer


def item(name, uid, version):
    return {"metadata": {"namespace": "ns", "name": name, "uid": uid, "resourceVersion": version}}


class Forgetful:
    """An API server whose watches have always expired, so that every change falls between two lists."""

    def __init__(self, *lists):
        self.lists, self.finished = list(lists), asyncio.Event()

    async def request(self, *_, **__):
        return {"items": self.lists.pop(0), "metadata": {"resourceVersion": "9"}}

    async def watch(self, *_):
        if not self.lists:
            self.finished.set()
            await asyncio.Future()
        raise ApiError(410, "too old")
        yield


async def test_deletions_and_replacements_between_two_lists_are_seen():
    api = Forgetful(
        [item("kept", "1", "1"), item("deleted", "2", "1"), item("replaced", "3", "1")],
        [item("kept", "1", "1"), item("replaced", "4", "2")],
    )
    informer, changes = Informer(api, "/pods"), []
    informer.listen(lambda *pair: changes.append(tuple(each and each["metadata"]["uid"] for each in pair)))
    task = asyncio.create_task(informer.run())
    await api.finished.wait()
    task.cancel()
    assert changes == [(None, "1"), (None, "2"), (None, "3"), ("3", None), (None, "4"), ("2", None)]
