"""What a kubelet does beyond the parity cases."""

import pytest

from tests.harness.cluster import BUSYBOX, pod_manifest
from tests.harness.waiting import eventually

TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"


def busybox(name, script, **fields):
    return {"name": name, "image": BUSYBOX, "command": ["sh", "-ec", script], **fields}


def statuses(pod):
    entries = [*pod["status"].get("initContainerStatuses", ()), *pod["status"]["containerStatuses"]]
    return {entry["name"]: entry for entry in entries}


def test_the_node(cluster):
    (node,) = cluster.api("/api/v1/nodes")["items"]
    assert (node["metadata"]["name"], node["spec"].get("taints")) == ("hpk-kubelet", None)
    assert node["metadata"]["labels"]["kubernetes.io/os"] == "linux"
    assert (node["status"]["capacity"]["cpu"], node["status"]["capacity"]["nvidia.com/gpu"]) == ("64", "4")
    lease = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/hpk-kubelet"
    assert eventually(lambda: cluster.api(lease))["spec"]["holderIdentity"] == "hpk-kubelet"


def test_a_large_private_root_and_the_usual_events(cluster):
    script = "for f in /big /tmp/big; do dd if=/dev/zero of=$f bs=1M count=200 2>/dev/null; done; du -mc /big /tmp/big"
    cluster.apply(pod_manifest("p", script))
    cluster.wait_phase("p", "Succeeded")
    assert int(cluster.logs("p").split()[-2]) >= 400
    for reason in ("Scheduled", "Pulled", "Submitted", "Created", "Started"):
        assert cluster.wait_event("p", reason)["type"] == "Normal"


def test_sidecars_stop_after_the_main_container_and_in_reverse(cluster):
    def part(name, pause):
        script = f"trap 'sleep {pause}; echo {name} >>/log/order; cat /log/order; exit 0' TERM; touch /log/{name}"
        mounts = [{"name": "log", "mountPath": "/log"}]
        return busybox(name, f"{script}; while :; do sleep 0.2; done", volumeMounts=mounts)

    sidecars = [part("first", 0) | {"restartPolicy": "Always"}, part("second", 1) | {"restartPolicy": "Always"}]
    volumes = [{"name": "log", "emptyDir": {}}]
    spec = {"initContainers": sidecars, "containers": [part("main", 2)], "volumes": volumes}
    cluster.apply(pod_manifest("p", terminationGracePeriodSeconds=100, **spec))
    cluster.wait_ready("p")
    cluster.exec("p", "until [ -e /log/first -a -e /log/second -a -e /log/main ]; do sleep 0.1; done", "-c", "main")
    cluster.api(f"/api/v1/namespaces/{cluster.namespace}/pods/p", "PATCH", {"spec": {"activeDeadlineSeconds": 1}})
    assert cluster.wait_phase("p", "Failed")["status"]["reason"] == "DeadlineExceeded"
    assert cluster.logs("p", "-c", "first").split() == ["main", "second", "first"]


def test_a_second_deletion_shortens_the_grace_period_and_the_files_are_freed(cluster):
    cluster.apply(pod_manifest("p", terminationGracePeriodSeconds=3000))
    folder = cluster.lab.outside(cluster.state / "pods" / cluster.wait_ready("p")["metadata"]["uid"])
    job = cluster.job_id("p")
    cluster.kubectl("delete", "pod", "p", "--wait=false")
    cluster.wait_event("p", "Killing")
    cluster.kubectl("delete", "pod", "p", "--grace-period=1", "--wait=false")
    cluster.wait_gone("p")
    eventually(lambda: not folder.exists())
    assert job not in [row[0] for row in cluster.lab.jobs()]


def test_https_probes_and_http_hooks(cluster):
    """The API server is the HTTPS server: without credentials it answers 401, which only TLS could have carried."""
    api = cluster.api("/api/v1/namespaces/default/services/kubernetes")["spec"]["clusterIP"]
    secure = {"httpGet": {"scheme": "HTTPS", "host": api, "port": 443, "path": "/api"}, "periodSeconds": 1}
    server = busybox("server", "exec httpd -f -vv -p 8080 -h /etc", restartPolicy="Always")
    server["startupProbe"] = {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 100}
    hooks = {"postStart": {"httpGet": {"port": 8080, "path": "/passwd"}}, "preStop": {"sleep": {"seconds": 1}}}
    main = busybox("main", "sleep 3600", readinessProbe=secure, lifecycle=hooks)
    cluster.apply(pod_manifest("p", initContainers=[server], containers=[main]))
    cluster.wait_event("p", "Unhealthy", "Readiness probe failed: HTTP probe failed with statuscode: 401")
    assert "url:/passwd" in cluster.logs("p", "-c", "server")


def test_what_hpk_cannot_honour_is_named(cluster):
    nfs = {"volumes": [{"name": "v", "nfs": {"server": "nfs.invalid", "path": "/"}}]}
    nfs["containers"] = [busybox("main", "true", volumeMounts=[{"name": "v", "mountPath": "/v"}])]
    cluster.apply(
        pod_manifest("once", **nfs),
        pod_manifest("always", restartPolicy="Always", **nfs),
        pod_manifest("ignored", "true", hostPID=True),
    )
    assert "spec.volumes[v].nfs" in cluster.wait_phase("once", "Failed")["status"]["message"]
    waiting = cluster.wait_for("always", lambda pod: "spec.volumes[v].nfs" in pod["status"]["message"])
    assert waiting["status"]["phase"] == "Pending"
    cluster.wait_phase("ignored", "Succeeded")
    assert cluster.wait_event("ignored", "IgnoredField", "spec.hostPID")["type"] == "Warning"


def test_pull_policies_and_the_deadline_of_a_pod_that_cannot_begin(cluster):
    def pulling(name, image, policy, **spec):
        return pod_manifest(name, containers=[busybox("main", "true", image=image, imagePullPolicy=policy)], **spec)

    cluster.apply(
        pulling("always", BUSYBOX, "Always"),
        pulling("never", "parity/absent:1", "Never"),
        pulling("invalid", "No Such Name", "IfNotPresent", activeDeadlineSeconds=3600),
    )
    cluster.wait_phase("always", "Succeeded")
    cluster.wait_event("always", "Pulling")
    for name, reason in (("never", "ErrImageNeverPull"), ("invalid", "InvalidImageName")):
        pod = cluster.wait_for(
            name, lambda pod, reason=reason: statuses(pod)["main"]["state"]["waiting"]["reason"] == reason
        )
        assert "slurm-job.hpk.io/id" not in pod["metadata"]["annotations"]
    cluster.api(f"/api/v1/namespaces/{cluster.namespace}/pods/invalid", "PATCH", {"spec": {"activeDeadlineSeconds": 1}})
    assert cluster.wait_phase("invalid", "Failed")["status"]["reason"] == "DeadlineExceeded"


def test_the_agent_restarts_containers_while_the_control_plane_is_away_and_down_resumes_pods(make):
    cluster = make.cluster({"pods.env": {"SITE": "from settings"}, "pods.keep_finished": "1s"})
    shared = cluster.put("shared/runs", "").parent
    script = "echo $SITE >>/shared/runs; until rm /shared/go 2>/dev/null; do sleep 0.2; done; exit 3"
    main = busybox("main", script, volumeMounts=[{"name": "shared", "mountPath": "/shared"}])
    volumes = [{"name": "shared", "hostPath": {"path": str(shared)}}]
    cluster.apply(
        pod_manifest("always", containers=[main], volumes=volumes, restartPolicy="Always"),
        pod_manifest("once"),
        pod_manifest("queued", "true", {"slurm-job.hpk.io/flags": "--begin=now+1hour"}),
        pod_manifest("done", "true"),
    )
    cluster.wait_ready("always"), cluster.wait_ready("once")
    jobs = {name: cluster.job_id(name) for name in ("always", "queued")}
    done = cluster.lab.outside(cluster.state / "pods" / cluster.wait_phase("done", "Succeeded")["metadata"]["uid"])
    eventually(lambda: not done.exists(), what="a finished pod's files to be collected")
    token = cluster.exec("always", f"cat {TOKEN}")

    cluster.down("--keep-running")
    cluster.put("shared/go", "")
    eventually(lambda: cluster.lab.outside(shared / "runs").read_text() == "from settings\n" * 2)
    cluster.up()
    pod = cluster.wait_for("always", lambda pod: statuses(pod)["main"]["restartCount"] == 1)
    assert statuses(pod)["main"]["lastState"]["terminated"]["exitCode"] == 3
    assert cluster.job_id("always") == jobs["always"]
    eventually(lambda: cluster.exec("always", f"cat {TOKEN}") != token, what="a new token in the volume")

    cluster.down()
    cluster.up()
    cluster.wait_for(
        "always", lambda pod: statuses(pod)["main"]["restartCount"] == 2 and statuses(pod)["main"]["ready"]
    )
    for name, job in jobs.items():
        eventually(lambda name=name, job=job: cluster.job_id(name) != job, what=f"a new job for {name}")
    assert cluster.wait_phase("once", "Failed")["status"]["reason"] == "Shutdown"
    assert cluster.pod("done")["status"]["phase"] == "Succeeded"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_token_is_renewed_before_it_expires(cluster):
    source = {"serviceAccountToken": {"path": "token", "expirationSeconds": 600}}
    script = "cp /in/token /first; for i in $(seq 115); do sleep 5; cmp -s /in/token /first || exit 0; done; false"
    main = busybox("main", script, volumeMounts=[{"name": "in", "mountPath": "/in"}])
    cluster.apply(pod_manifest("p", containers=[main], volumes=[{"name": "in", "projected": {"sources": [source]}}]))
    cluster.wait_phase("p", "Succeeded", timeout=800)
