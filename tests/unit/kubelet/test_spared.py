"""The kubelet after `hpk restore`, when the pods' folders are newer than the objects."""

import asyncio

import pytest

from hpk.state import spared
from hpk.state.notices import read_notices
from tests.unit.clock import simulate
from tests.unit.kubelet.site import Site


def test_only_the_pods_that_a_backup_lacks_are_spared_and_they_stay_so(tmp_path):
    async def scenario():
        site = Site(tmp_path)
        for name in ("known", "unknown", "unbound"):
            site.api.create(name)
        await site.restart()
        await site.wait(20)
        await site.crash()
        del site.api.pods["unknown"], site.api.pods["unbound"]
        spared.spare_all(site.folder)
        await site.restart()
        await site.wait(300)
        site.api.create("unbound")
        await site.wait()
        assert len(site.slurm.live()) == 3
        assert spared.uids(site.folder) == {"unknown"}
        assert read_notices(site.folder)["spared-jobs"].startswith("1 job(s)")

        await site.crash()
        for name in ("known", "unbound"):
            site.api.delete(name, 0)
        await site.restart()
        await site.wait(300)
        (job,) = site.slurm.live()
        assert [path.name for path in site.folder.pods.iterdir()] == ["unknown"]
        with pytest.raises(OSError, match="still uses"):
            spared.require_unused(site.folder, "unknown")

        job.end("CANCELLED")
        await asyncio.sleep(300)
        spared.require_unused(site.folder, "unknown")
        assert site.folder.pod("unknown").job.exists()
        assert "spared-jobs" not in read_notices(site.folder)
        await site.crash()

    simulate(scenario())
