"""A pod with ranks pays for its agent and its helpers once on a node."""

import pytest

from hpk.config.settings import Settings
from hpk.core.request.job import job_request
from hpk.model.flags import parse_flags
from hpk.model.site import Site
from hpk.slurm.site import read_site
from tests.unit.pods import container, pod

SITE = read_site("main*|4:00:00|16|64000|(null)|c[1-4]|old\n")


def sized(name, cpu, megabytes):
    return container(name, resources={"limits": {"cpu": cpu, "memory": f"{megabytes}Mi"}})


def request(flags, *helpers, site=SITE, **spec):
    about = {"annotations": {"slurm-job.hpk.io/flags": flags}}
    return job_request(pod(*helpers, sized("main", "1", 992), metadata=about, **spec), {}, Settings(), site)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-n8", f"-n8 -N1 -c1 --mincpus=9 --mem={8 * 1024 + 564}M"),
        ("-n16", f"-n16 -N2 --ntasks-per-node=8 -c1 --mincpus=9 --mem={8 * 1024 + 564}M"),
        ("-N2 --ntasks-per-node=4", f"-N2 --ntasks-per-node=4 -c1 --mincpus=5 --mem={4 * 1024 + 564}M"),
        ("-N2 -n9", f"-N2 -n9 -c1 --mincpus=6 --mem-per-cpu={1024 + 141}M"),
        ("-n8 -c2 --mem=3G", "-n8 -N1 -c2 --mem=3G"),
    ],
)
def test_a_helper_counts_once_for_each_node(flags, expected):
    assert request(flags, sized("wait", "100m", 500)).flags == parse_flags(expected)


def test_without_helpers_slurm_chooses_the_nodes():
    assert request("-n8").flags == parse_flags(f"-n8 -c1 --mem-per-cpu={1024 + 8}M")


def test_an_init_container_uses_the_room_of_the_ranks():
    assert request("-n8", initContainers=[sized("fetch", "4", 4000)]).flags["mem"] == f"{8 * 1024 + 64}M"
    large = request("-n2", initContainers=[sized("fetch", "4", 4000)])
    assert large.flags == parse_flags("-n2 -N1 -c1 --mincpus=4 --mem=4064M")


def test_in_an_allocation_the_ranks_share_the_helpers_booking():
    asked = request("-n8", sized("wait", "400m", 496), site=Site()).resources
    assert (asked.pool_millicores, asked.pool_memory >> 20) == (1050, 1024 + 70)
