"""The Events of a pull."""

import asyncio
from unittest.mock import Mock

from hpk.images.store import Progress
from hpk.kubelet.inputs.pulls import Pulls
from hpk.model.plan import Image
from tests.unit.backends.bench import simulated


@simulated
async def test_a_long_pull_shows_its_progress_less_and_less_often():
    async def pull(name, secrets):
        await asyncio.sleep(50)
        return Image("id", "path", 0)

    steps = [Progress(1 << 30, 4 << 30), Progress(3 << 30, 4 << 30), Progress(4 << 30, 4 << 30)]
    store, events = Mock(pull=pull, progress=lambda name: steps.pop(0)), Mock()
    pod = {"metadata": {}, "spec": {"containers": [{"name": "main", "image": "big:1", "imagePullPolicy": "Always"}]}}
    await Pulls(store, events, lambda: None).images(pod, (), None)
    await asyncio.sleep(600)
    assert [call.args[2].partition('"big:1"')[2] for call in events.emit.call_args_list][:-1] == [
        "",
        ": 1Gi of 4Gi (25%)",
        ": 3Gi of 4Gi (75%)",
        ": downloaded 4Gi, converting",
    ]
