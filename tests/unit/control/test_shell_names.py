"""The names that `hpk shell` asks for in cluster DNS."""

import pytest

from hpk.base.errors import HpkError
from hpk.commands.shell import dns_names

BATCH = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "GPU_01.site.example", "SLURM_PROCID": "0"}


def test_a_task_is_named_for_its_job_its_node_and_its_rank() -> None:
    assert dns_names(None, BATCH | {"SLURM_STEP_ID": "0"}) == ("job-7", "gpu-01.job-7", "task0.job-7")


def test_a_batch_script_is_no_task() -> None:
    assert set(dns_names(" DB\r\n", BATCH)) == {"db", "gpu-01.db", "job-7", "gpu-01.job-7"}


def test_the_login_node_is_not_part_of_an_allocation() -> None:
    assert (dns_names(None, {"SLURM_JOB_ID": "7"}), dns_names("db", {})) == ((), ("db",))


@pytest.mark.parametrize("name", ["", "a.b", "a b", "x" * 64])
def test_a_bad_name_is_refused(name: str) -> None:
    with pytest.raises(HpkError, match="is not the name of a host"):
        dns_names(name, BATCH)
