"""`hpk plan`, from the bytes of a manifest to its flags and cost."""

import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from hpk.base.errors import HpkError
from hpk.cli.main import hpk
from hpk.commands.plan.estimate import estimate
from hpk.commands.plan.manifests import parse_objects
from hpk.commands.plan.schedule import runs_a_day
from hpk.config.settings import Settings
from hpk.slurm.site import read_site

NODES = "main*|4:00:00|32|64000|gpu:a100:4|n[1-8]\n"
SHARED, WHOLE = read_site(NODES), read_site(NODES, "PartitionName=main OverSubscribe=EXCLUSIVE")
CHART = """\
---
# Source: shop/templates/empty.yaml
---
# Source: shop/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata: {name: shop, annotations: {slurm-job.hpk.io/account: physics}}
---
apiVersion: monitoring.coreos.com/v1
kind: AlertmanagerConfig
metadata: {name: alerts}
spec:
  matchType: =
  since: 2024-13-45
---
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: other}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  replicas: 12
  template:
    metadata:
      annotations:
    spec:
      nodeSelector:
      affinity: {}
      containers:
        - name: web
          image: nginx
          resources: {requests: {cpu: 0.05}, limits: null}
---
apiVersion: v1
kind: List
items:
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: report}
    spec:
      schedule: "0 */6 * * *"
      jobTemplate:
        spec:
          template:
            metadata:
              annotations:
                slurm-job.hpk.io/time: 1:30:00
            spec:
              restartPolicy: Never
              containers: [{name: main, image: x, resources: {requests: {cpu: 2}}}]
  - apiVersion: batch/v1
    kind: Job
    metadata: {name: train}
    spec:
      parallelism: 2
      completions: 4
      template:
        spec:
          restartPolicy: Never
          containers: [{name: main, image: x, resources: {limits: {cpu: 4, nvidia.com/gpu: 1}}}]
"""


def planned(text: str, site=SHARED, **settings):
    return estimate(parse_objects(text.encode(), "test"), "default", Settings.model_validate(settings), site)


def deployment(pod_spec: dict, **spec) -> str:
    template = {"spec": {"containers": [{"name": "c"}]} | pod_spec}
    about = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "d"}}
    return json.dumps(about | {"spec": {"template": template, **spec}})


def test_a_chart_gets_flags_pools_and_costs():
    plan = planned(CHART)
    web, report, train = plan.workloads
    assert (web.pools, web.cpus * web.hours) == (["pack1"], 24)
    assert {"account": "physics", "cpus-per-task": "1", "mem": "6912M", "time": "240"}.items() <= web.flags.items()
    assert (report.flags["time"], report.daily, report.cpus * report.hours) == ("90", True, 4 * 1.5 * 2)
    assert (train.flags["gres"], train.daily, train.cpus * train.hours, train.gpus * train.hours) == (
        "gpu:1",
        False,
        4 * 4 * 4,
        4 * 4,
    )
    assert plan.notes == ["Any pods that operators make of these are not counted: 1 AlertmanagerConfig, 1 Job."]
    assert planned(CHART, pools={"pack": False}).workloads[0].cpus == 12


def test_whole_nodes_count_in_full_and_are_shared():
    pod = {"containers": [{"name": "c", "resources": {"requests": {"cpu": 1}}}]}
    text = "\n".join(
        json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"p{n}"}, "spec": pod}) for n in range(8)
    )
    plan = planned(text, WHOLE)
    assert [(pool.pods, pool.cpus, pool.flags["mem"]) for pool in plan.pools] == [(8, 32, "0")]
    assert sum(each.cpus for each in planned(text, WHOLE, pools={"pack": "off"}).workloads) == 8 * 32


def test_a_gang_is_one_job():
    pod = {"subdomain": "ranks", "containers": [{"name": "c", "resources": {"requests": {"cpu": 8}}}]}
    spec = {"completionMode": "Indexed", "parallelism": 8, "completions": 8, "template": {"spec": pod}}
    text = json.dumps({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "ranks"}, "spec": spec})
    for site in (SHARED, WHOLE):
        (job,) = planned(text, site).workloads
        assert (job.flags["ntasks"], job.flags["cpus-per-task"], job.cpus, job.pools) == ("8", "8", 64, [])


@pytest.mark.parametrize(
    "kind, word, spec, hours, daily, noted",
    [
        ("Deployment", "False", {}, 24, True, False),
        ("Pod", "true", {}, 24, True, False),
        ("Pod", " 3 ", {}, 12, False, False),
        ("Job", "3", {}, 12, False, False),
        ("Job", "yes", {"activeDeadlineSeconds": 7 * 86400}, 168, False, False),
        ("Job", "True", {}, 4, False, True),
    ],
)
def test_every_job_of_a_pod_that_continues_or_is_replaced_counts(kind, word, spec, hours, daily, noted):
    pod = {"metadata": {"annotations": {"slurm-job.hpk.io/continue": word}}, "spec": {"containers": [{"name": "c"}]}}
    about = {"kind": kind, "apiVersion": {"Pod": "v1", "Job": "batch/v1", "Deployment": "apps/v1"}[kind]}
    plan = planned(json.dumps(about | (pod if kind == "Pod" else {"spec": spec | {"template": pod}})))
    assert [(each.hours, each.daily) for each in plan.workloads] == [(hours, daily)]
    assert any("only one job of each" in note for note in plan.notes) == noted


@pytest.mark.parametrize(
    "about", [{"kind": "deployment"}, {"apiVersion": "v1"}, {"apiVersion": "extensions/v1beta1"}, {"apiVersion": None}]
)
def test_a_workload_that_kubectl_would_not_know_is_named(about):
    (problem,) = planned(json.dumps(json.loads(deployment({})) | about)).problems
    assert "default/d: write `apiVersion: apps/v1` and `kind: Deployment`" in problem


def test_replicas_that_repel_each_other_share_no_pool():
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    assert [pool.pods for pool in planned(deployment({"affinity": affinity}, replicas=3)).pools] == [1, 1, 1]


@pytest.mark.parametrize(
    "data",
    [
        CHART.replace("\n", "\r\n").encode("utf-8-sig"),
        CHART.encode("utf-16"),
        CHART.replace("\n---\n", "\n\ufeff--- # next\n").encode(),
        f"Pulled: example.org/shop:1\nDigest: sha256:0\n{CHART}...\n".encode(),
        "".join(json.dumps(each, indent="\t") for each in parse_objects(CHART.encode(), "")).encode(),
    ],
    ids=["crlf", "utf-16", "joined", "helm", "jq"],
)
def test_text_as_people_have_it_reads_as_the_clean_one(data):
    assert parse_objects(data, "test") == parse_objects(CHART.encode(), "test")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"kind: Pod\n  name: [", "test, line 2 is not valid YAML"),
        (b"kind: Pod\nspec:\n  {{- toYaml .Values | nindent 2 }}\n", "helm template"),
        (b"replicaCount: 1\n", "has no kind"),
        (b"\xff\xfa\x00", "not UTF-8"),
        (b"kind: \x00", "not valid YAML"),
        (b"a: " + b"[" * 5000, "nesting depth"),
        (b"&a [*a]", "nested too deeply"),
    ],
)
def test_what_is_no_manifest_is_refused_with_the_reason(data, words):
    with pytest.raises(HpkError, match=words):
        parse_objects(data, "test")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (deployment({}, replicas="three"), "replicas must be a whole number"),
        (deployment({}, replicas=10**9), "replicas must be a whole number from 0 to 100000"),
        (deployment({"containers": []}), "no containers"),
        (deployment({"containers": [{"name": "c", "resources": {"limits": {"cpu": "1 core"}}}]}), "not a quantity"),
        (deployment({"nodeSelector": {"kubernetes.io/hostname": "nowhere"}}), "no compute node"),
        (deployment({"containers": ["nginx"]}), "not valid"),
    ],
)
def test_a_faulty_workload_is_named_and_the_others_are_still_planned(text, words):
    plan = planned(f"{CHART}---\n{text}")
    (problem,) = plan.problems
    assert problem.startswith("Deployment default/d: ") and words in problem and len(plan.workloads) == 3


_KEYS = "containers initContainers resources requests limits cpu memory name affinity nodeSelector volumes ports"
_VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 1.5, "", "1", "-1", "50m", "1Ei", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=3),
)


@given(st.dictionaries(st.sampled_from(_KEYS.split()), _VALUES), _VALUES, _VALUES, st.sampled_from([SHARED, WHOLE]))
def test_any_pod_gets_a_plan_or_a_problem(spec, cpu, memory, site):
    containers = [{"name": "c", "resources": {"limits": {"cpu": cpu, "memory": memory}}}]
    plan = planned(deployment({"containers": containers} | spec), site)
    assert len(plan.workloads) + len(plan.problems) == 1


@pytest.mark.parametrize(
    ("schedule", "runs"),
    [
        ("*/15 * * * *", 96),
        ("5/20 8-17 ? * *", 30),
        ("0 3 * * MON-FRI", 5 / 7),
        ("0 0 1 * sun", 1 / 7 + 12 / 365.25 * 6 / 7),
        ("CRON_TZ=UTC @hourly", 24),
        ("@every 1h30m", 16),
    ],
)
def test_schedules(schedule, runs):
    assert runs_a_day(schedule) == pytest.approx(runs, rel=0.01)


@pytest.mark.parametrize("schedule", ["", "* * * *", "60 * * * *", "*/0 * * * *", "0 0 * * funday", "* * * * * *"])
def test_bad_schedules(schedule):
    with pytest.raises(ValueError, match="is not a schedule"):
        runs_a_day(schedule)


def test_the_command_needs_neither_slurm_nor_a_cluster_and_creates_nothing(tmp_path):
    env = {"HPK_HOME": str(tmp_path / "home"), "PATH": str(tmp_path)}
    result = CliRunner().invoke(hpk, ["plan", "-f", "-", "--set", "slurm.qos=long"], input=CHART, env=env)
    assert result.exit_code == 0 and "packed in pack1" in result.stdout and "--qos=long" in result.stdout
    assert "Each day: up to 36 core-hours." in result.stdout and "Slurm did not list" in result.stderr
    answer = json.loads(CliRunner().invoke(hpk, ["plan", "-f", "-", "--json"], input=CHART, env=env).stdout)
    assert (answer["core_hours_per_day"], answer["gpu_hours_once"]) == (36, 16)
    assert not list(tmp_path.iterdir())
