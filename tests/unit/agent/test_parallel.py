"""From annotations to the command lines of ranks."""

from dataclasses import replace

import pytest

from hpk.agent.runtime.apptainer.keeper import Apptainer, Launch, command, environment
from hpk.agent.runtime.mpi.calls import split_srun
from hpk.agent.runtime.mpi.rank import rank_argv, rank_number, torch_variables
from hpk.agent.runtime.mpi.steps import launcher_words, offered
from hpk.agent.runtime.node.paths import Bind
from hpk.agent.runtime.running import signal_for_init
from hpk.core.request.job import JobRequest, Resources
from hpk.core.request.parallel import parallel_for
from hpk.model.cause import RefusedError
from hpk.model.plan import Parallel
from tests.unit.pods import container, pod


def planned(annotations, tasks=2, manifest=None):
    return parallel_for(manifest or pod(), JobRequest("p", resources=Resources(tasks=tasks), annotations=annotations))


@pytest.mark.parametrize(
    ("annotations", "tasks", "expected"),
    [
        ({}, 1, None),
        ({"launch": "once"}, 1, None),
        ({}, 2, Parallel("main")),
        ({"mpi-flags": ""}, 1, Parallel("main")),
        ({"mpi-flags": "--mpi=pmi2 \\\r\n -J 'a $b'"}, 1, Parallel("main", "srun", ("--mpi=pmi2", "-J", "a $b"))),
        ({"mpiexec-flags": "--mca btl tcp"}, 2, Parallel("main", "mpiexec", ("--mca", "btl", "tcp"))),
        ({"mpiexec-flags": "--mca a b", "mpi-flags": "-l"}, 2, Parallel("main", "srun", ("-l",))),
        ({"mpiexec-flags": "True"}, 2, Parallel("main", "once")),
        ({"launch": "Once", "network": "POD"}, 2, Parallel("main", "once", pod_network=True)),
    ],
)
def test_annotations(annotations, tasks, expected):
    assert planned(annotations, tasks) == (expected and replace(expected, host_network=not expected.pod_network))


@pytest.mark.parametrize(
    ("fields", "on_host"),
    [
        ({}, False),
        ({"readinessProbe": {"exec": {}}, "lifecycle": {"stopSignal": "SIGINT"}}, False),
        ({"ports": [{"containerPort": 1}]}, True),
        ({"lifecycle": {"preStop": {"httpGet": {}}}}, True),
    ],
)
def test_other_containers_keep_the_pod_network_unless_the_ranks_listen(fields, on_host):
    assert planned({}, manifest=pod(container("beside"), container(**fields))).host_network == on_host


@pytest.mark.parametrize(
    ("annotations", "complaint"),
    [
        ({"launch": "twice"}, "launch must be ranks or once"),
        ({"network": "overlay"}, "network must be host or pod"),
        ({"mpi-flags": "'open"}, "cannot be split"),
        ({"mpi-flags": "pmix"}, "'pmix' is not one"),
        ({"mpi-flags": "-l --output=x"}, "cannot hold --output"),
        ({"mpi-flags": "-l " * 10000}, "longer than"),
    ],
)
def test_bad_annotations_are_named(annotations, complaint):
    with pytest.raises(RefusedError, match=complaint):
        planned(annotations)


def test_ranks_have_no_terminal():
    with pytest.raises(RefusedError, match="stdin or tty"):
        planned({}, manifest=pod(container(tty=True)))


def test_the_pods_flags_come_last():
    words = launcher_words(Parallel("main", flags=("-c1",)), "pmix", {"SLURM_CPUS_PER_TASK": "4"})
    assert words[-3:] == ["--cpus-per-task=4", "--mpi=pmix", "-c1"]
    assert launcher_words(Parallel("main", "mpiexec", ("-x",)), None, {"SLURM_NTASKS": "3"}) == [
        "mpiexec",
        "-np",
        "3",
        "-x",
    ]


def test_listings_of_mpi_plugins():
    assert offered("srun: MPI types are...\nsrun: none\nsrun: pmi2\n") == ["pmi2"]
    assert offered("MPI plugin types are...\n\tpmix\n\tcray_shasta\n\tpmi2\nspecific pmix...") == ["pmix", "pmi2"]


def test_only_the_first_rank_keeps_argos_wrapper():
    argv = ("/var/run/argo/argoexec", "emissary", "--loglevel", "info", "--", "sum", "--", "x")
    assert (rank_argv(argv, 0), rank_argv(argv, 1)) == (argv, ("sum", "--", "x"))
    assert rank_argv(("env", "--", "x"), 1) == ("env", "--", "x")
    assert rank_number({"SLURM_PROCID": "1", "PMI_RANK": "5"}) == 5
    assert [signal_for_init(["/a/argoexec", "kill", *rest]) for rest in (["15", "1"], ["15", "2"], ["x", "1"])] == [
        15,
        0,
        0,
    ]


def test_calls_of_srun_by_mpirun():
    hydra = ["--nodelist", "n1,n2", "-N", "2", "--input", "none", "/bin/proxy", "--input", "x"]
    assert split_srun(hydra) == (("--nodelist", "n1,n2", "-N", "2"), ("/bin/proxy", "--input", "x"))
    assert split_srun(["--version"]) == (("--version",), ())


def test_variables_stay_off_apptainers_command_line():
    env = {"SECRET": "s3cret", "a.b": "1", "LARGE": "x" * 131060, "HOME": "/root", "PATH": "/bin"}
    binds = (Bind('/a,"b', "/c:d", read_only=True),)
    launch = Launch(Apptainer("/bin/singularity", {"PATH": "/host"}, True), "i.sif", ("true",), env, "/", binds)
    assert set(environment(launch)) == {"SINGULARITYENV_SECRET", "a.b", "LARGE", "SINGULARITYENV_PATH", "PATH"}
    assert "s3cret" not in " ".join(command(launch))
    assert '"type=bind","src=/a,""b","dst=/c:d","ro"' in command(launch)


def test_under_mpiexec_torchs_variables_count_ranks_and_not_slurms_tasks():
    slurm = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    mpiexec = {"PMIX_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
    master = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "20001"}
    by_srun, by_mpiexec = (torch_variables(tuple(master.values()), env) for env in (slurm, slurm | mpiexec))
    assert by_srun == master | {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    assert by_mpiexec == master | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}
