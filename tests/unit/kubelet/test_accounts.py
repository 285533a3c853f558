"""What `hpk usage` says of pods that have had several jobs, with the kubelet's real workers on a simulated clock."""

import asyncio

import pytest

from hpk.commands.usage import read_summary, report_of
from hpk.kubelet.accounts import Accounts
from tests.unit.kubelet.terms import TimedSite
from tests.unit.kubelet.test_terms import run


class CountedSite(TimedSite):
    def add_parts(self, deps):
        send = self.links.send
        self.links.send = lambda uid, message: hasattr(message, "plan") and send(uid, message)  # No agent samples.
        deps.spawn(Accounts(deps).run())

    def usage(self):
        (pod,) = report_of(read_summary(self.folder), 0)["pods"]
        return pod


def test_a_pod_that_continues_is_charged_for_all_of_each_job(tmp_path):
    site = CountedSite(tmp_path)

    async def story():
        site.create("p", "true", work=1200)
        await site.wait(1300)
        assert (site.usage()["result"], len(site.usage()["jobs"])) == ("Succeeded", 3)
        assert site.usage()["run_seconds"] == pytest.approx(1200, abs=15)
        assert site.usage()["queue_seconds"] < 15

    run(site, story)


@pytest.mark.parametrize("is_away", [False, True])
def test_a_released_pod_is_charged_until_it_lets_go_and_no_longer_runs(tmp_path, is_away):
    site = CountedSite(tmp_path)

    async def story():
        site.broken.add("p")
        site.create("p")
        await site.wait(100)
        if is_away:
            await site.crash()
            await asyncio.sleep(350)
            await site.restart()
        await site.wait(50 if is_away else 400)
        assert (site.usage()["result"], site.usage()["run_seconds"]) == ("Released", pytest.approx(300, abs=5))

    run(site, story)
