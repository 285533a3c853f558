"""A Slurm with slurmdbd that enforces accounts and limits. The tests share one cluster, and run in order."""

from collections.abc import Iterator

import pytest

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.lab import Lab
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow

FLAGS = "slurm-job.hpk.io/flags"
POLITE = "trap 'exit 0' TERM; until [ -e /tmp/go ]; do sleep 1 & wait; done"
# The database and its socket are in the login node's own /tmp and /run, and end with it.
START_ACCOUNTING = """
mkdir /run/mysqld
options="--no-defaults --user=root --datadir=/tmp/db --innodb-log-file-size=16M"
mariadb-install-db $options --skip-test-db >/dev/null
setsid mariadbd $options --skip-networking --socket=/run/mysqld/mysqld.sock </dev/null &>/tmp/db.log &
until mariadb-admin --no-defaults --socket=/run/mysqld/mysqld.sock ping &>/dev/null; do sleep 0.5; done
install -m 600 /dev/stdin /etc/slurm/slurmdbd.conf <<END
DbdHost=login
SlurmUser=root
LogFile=/tmp/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=root
END
slurmdbd
scontrol shutdown slurmctld
while ps -C slurmctld -o stat= | grep -qv Z; do sleep 0.2; done
cat >>/etc/slurm/slurm.conf <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStorageEnforce=associations,limits,qos
END
until sacctmgr show cluster &>/dev/null; do sleep 0.5; done
sacctmgr -i add cluster lab
sacctmgr -i add account nothing,project,few,small,group,foreign
sacctmgr -i add qos strict MaxWall=10 MaxTRESPerJob=cpu=2 Flags=DenyOnLimit
sacctmgr -i add qos lenient MaxWall=10 MaxTRESPerJob=cpu=2
sacctmgr -i add qos each MaxTRESPerUser=cpu=2
sacctmgr -i add qos firm MaxTRESPerUser=cpu=2 Flags=DenyOnLimit
sacctmgr -i add qos single MaxSubmitJobsPerUser=1
sacctmgr -i add qos closed
sacctmgr -i add user alice Account=nothing DefaultAccount=nothing MaxSubmitJobs=0
sacctmgr -i add user alice Account=project QOS=normal,strict,lenient,each,firm,single DefaultQOS=normal
sacctmgr -i add user alice Account=few MaxSubmitJobs=1
sacctmgr -i add user alice Account=small MaxWall=10 MaxTRESPerJob=cpu=2
sacctmgr -i add user alice Account=group GrpTRES=cpu=2
slurmctld
"""


@pytest.fixture(scope="module")
def site() -> Iterator[Cluster]:
    """Alice's default account takes no jobs, which is how sites make --account mandatory."""
    with Factory() as make:
        lab = make.lab("MinJobAge=2", nodes=1)
        lab.sh(START_ACCOUNTING, user="root")
        yield make.cluster({"network.mode": "host", "pods.file_lag": 5, "slurm.time": "5m"}, lab=lab)


def submit(site: Cluster, name: str, flags: str, script: str = "true") -> None:
    site.apply(pod_manifest(name, script, {FLAGS: flags}, terminationGracePeriodSeconds=20))


def waits(site: Cluster, name: str, *words: str) -> None:
    status = site.wait_for(name, lambda pod: all(word in pod["status"]["message"] for word in words), 60)["status"]
    assert status["phase"] == "Pending"


def purged(lab: Lab, job: str) -> bool:
    return "Invalid job id" in lab.run("scontrol", "show", "job", job, check=False).stderr


def test_a_missing_account_is_named_as_a_cause(site):
    submit(site, "no-account", "")
    waits(site, "no-account", "AssocMaxSubmitJobLimit", "slurm.account")
    assert "slurm.account" in site.hpk("doctor", check=False, timeout=60).stdout
    site.kubectl("annotate", "--overwrite", "pod", "no-account", f"{FLAGS}=-A project")
    site.wait_phase("no-account", "Succeeded")


def test_what_can_never_run_fails_with_the_reason(site):
    cases = {
        "-A porject": "Invalid account",
        "-A foreign": "Invalid account",
        "-A project -q closed": "Invalid qos",
        "-A project -q strict -t 20": "QOSMaxWallDurationPerJobLimit",
        "-A project -q strict -c 4": "QOSMaxCpuPerJobLimit",
        "-A project -q lenient -t 20": "QOSMaxWallDurationPerJobLimit",
        "-A project -q lenient -c 4": "QOSMaxCpuPerJobLimit",
        "-A project -q firm -c 4": "QOSMaxCpuPerUserLimit",
        "-A project -q unknown": "Invalid qos",
        "-A small -t 20": "AssocMaxWallDurationPerJobLimit",
        "-A small -c 4": "AssocMaxCpuPerJobLimit",
    }
    site.apply(*(pod_manifest(f"bad{n}", annotations={FLAGS: flags}) for n, flags in enumerate(cases)))
    for number, words in enumerate(cases.values()):
        assert words in site.wait_phase(f"bad{number}", "Failed", 60)["status"]["message"]
    eventually(lambda: not site.lab.jobs())


def test_a_request_above_a_shared_limit_waits_with_the_reason(site):
    """Slurm gives the same reason when other jobs use up the limit."""
    cases = {"user": ("-A project -q each -c 4", "QOSMaxCpuPerUserLimit"), "all": ("-A group -c 4", "AssocGrpCpuLimit")}
    site.apply(*(pod_manifest(name, annotations={FLAGS: flags}) for name, (flags, _) in cases.items()))
    for name, (_, reason) in cases.items():
        waits(site, name, reason)
    site.kubectl("delete", "pod", *cases)


def test_pods_wait_while_other_jobs_fill_a_submit_limit(site):
    cases = {"assoc": ("-A few", "AssocMaxSubmitJobLimit"), "qos": ("-A project -q single", "QOSMaxSubmitJobPerUser")}
    others = [site.lab.sh(f"sbatch --parsable --hold {flags} --wrap=true") for flags, _ in cases.values()]
    for name, (flags, reason) in cases.items():
        submit(site, name, flags)
        waits(site, name, reason)
    site.run("scancel", *others)
    for name in cases:
        site.wait_phase(name, "Succeeded")


def test_sacct_shows_each_pod_of_a_pool_by_name(site):
    site.hpk("pool", "start", "-A", "project", "-c2", "--mem=1G")
    site.apply(pod_manifest("good", "true"), pod_manifest("other", "true"))
    for name in ("good", "other"):
        site.wait_phase(name, "Succeeded")
    expected = {f"{site.job_id(name)}|{name}|COMPLETED" for name in ("good", "other")}
    eventually(lambda: expected <= set(site.lab.out("sacct", "-nP", "-o", "JobID,JobName,State").split()))
    pool = site.job_id("good").split(".")[0]
    assert set(site.lab.out("sacct", "-nP", "-j", f"{pool}.0", "-o", "AllocCPUS").split()) == {"2"}
    site.hpk("pool", "stop")


def test_sacct_gives_the_verdict_on_jobs_that_were_purged_while_the_kubelet_was_away(site):
    names = ("finished", "cancelled")
    for name in names:
        submit(site, name, "-A project", POLITE)
    submit(site, "queued", "-A project --hold")
    uid = [site.wait_ready(name) for name in names][1]["metadata"]["uid"]
    jobs = {name: site.job_id(name) for name in (*names, "queued")}
    site.exec("finished", "(sleep 5; touch /tmp/go) >/dev/null 2>&1 &")
    kubelet = site.status()["components"]["kubelet"]["pid"]
    site.run("kill", "-STOP", kubelet)
    site.run("scancel", jobs["cancelled"], jobs["queued"])
    eventually(lambda: all(purged(site.lab, job) for job in jobs.values()), 240)
    site.lab.outside(site.state / "pods" / uid / "job.out").write_text("")  # or slurmstepd's last words would tell
    site.run("kill", "-KILL", kubelet)
    site.wait_phase("finished", "Succeeded")
    for name in ("cancelled", "queued"):
        assert site.wait_phase(name, "Failed")["status"]["reason"] == "Cancelled"
