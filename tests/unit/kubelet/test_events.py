"""The order in which clients learn of the agent's Events and of the pod's status."""

from hpk.model.cause import Cause
from hpk.model.report import ContainerReport, Event
from tests.unit.backends.bench import simulated
from tests.unit.kubelet.site import Site
from tests.unit.kubelet.test_healing import create, reasons, report


@simulated
async def test_a_warning_comes_after_the_status_that_goes_with_it(tmp_path):
    site = Site(tmp_path, pools={"pack": "off"})
    await site.restart()
    create(site, "p", "Never")
    await site.wait()

    def shown():
        return site.status("p")["containerStatuses"][0]["state"]["waiting"]["reason"]

    assert shown() == "Queued"
    (job,) = site.slurm.jobs.values()
    waiting = ContainerReport("main", waiting=Cause("ContainerCreating"))
    report(site, job, waiting, events=(Event(1, True, "FailedMount", "not a directory", ""),))
    for _ in range(1000):
        await site.wait(0.01)
        assert "FailedMount" not in reasons(site) or shown() == "ContainerCreating"
    assert reasons(site).count("FailedMount") == 1
    await site.crash()
