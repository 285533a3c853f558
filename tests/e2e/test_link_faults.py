"""The link is cut, or compute nodes cannot reach the login node at all. Packets vanish; nobody is told."""

import subprocess

from tests.harness.cluster import pod_manifest
from tests.harness.cut import unreachable
from tests.harness.factory import Factory
from tests.harness.waiting import eventually


def test_pods_are_run_watched_and_stopped_through_the_state_folder(make: Factory) -> None:
    cluster = make.cluster()
    ticking = "i=0; while :; do echo $((i += 1)); sleep 1; done"
    polite = "trap 'echo got SIGTERM; exit 0' TERM; echo waiting; sleep 600 & wait"
    cluster.apply(pod_manifest("before", ticking))
    cluster.wait_ready("before")
    job = cluster.job_id("before")
    talk = "kubectl", "exec", "before", "--", "sh", "-c", ticking

    with cluster.spawn(*talk, stdin=subprocess.DEVNULL) as session:
        assert session.stdout.readline() == "1\n"
        with unreachable(cluster):
            cluster.apply(
                pod_manifest("short", "echo out of reach; exit 3"),
                pod_manifest("polite", polite, terminationGracePeriodSeconds=100),
            )
            status = cluster.wait_phase("short", "Failed")["status"]["containerStatuses"][0]
            assert status["state"]["terminated"]["exitCode"] == 3
            assert cluster.logs("short") == "out of reach\n"

            cluster.wait_ready("polite")
            refusal = cluster.kubectl("exec", "polite", "--", "true", check=False)
            assert refusal.returncode and "cannot reach" in refusal.stderr
            with cluster.spawn("kubectl", "logs", "-f", "polite") as follower:
                assert follower.stdout.readline() == "waiting\n"
                cluster.kubectl("delete", "pod", "polite", "--wait=false")
                assert follower.stdout.read() == "got SIGTERM\n"
            cluster.wait_gone("polite")

            assert "the link to the pod broke" in session.communicate(timeout=120)[1]
            seen = len(cluster.logs("before").split())
            eventually(lambda: len(cluster.logs("before").split()) > seen)

    assert eventually(lambda: cluster.exec("before", "echo back")) == "back"
    ticks = cluster.logs("before").split()
    assert ticks == [str(number) for number in range(1, len(ticks) + 1)]
    assert cluster.job_id("before") == job and cluster.pod("before")["status"]["phase"] == "Running"
