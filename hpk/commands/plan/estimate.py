"""Gathers what a plan depends on: the manifests, the settings, Slurm's partitions and the Namespaces' annotations."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hpk.backends.pools.packer import why_not_packed
from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.commands.home import Home
from hpk.commands.plan.costs import PackedPool, Workload, price
from hpk.commands.plan.manifests import read_objects
from hpk.commands.plan.workloads import (
    annotations_of,
    is_custom,
    is_gang,
    is_workload,
    metadata_of,
    misspelling,
    name_of,
    pods_of,
)
from hpk.config.settings import Settings
from hpk.core.podspec.support import check_supported
from hpk.core.request.gangs import NoGangError, gang_choice, gang_flags
from hpk.core.request.job import Gang, job_request, plain_request
from hpk.kube.api import Api, path_of
from hpk.model.site import Site
from hpk.slurm.open import open_client

_TIMEOUT = 20


@dataclass
class Estimate:
    workloads: list[Workload] = field(default_factory=list)
    pools: list[PackedPool] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # one for each workload whose pods would not run


def plan_manifests(home: Home, manifests: Sequence[str], namespace: str, assignments: Sequence[str]) -> Estimate:
    settings = home.settings(assignments)
    objects = [item for manifest in manifests for item in read_objects(manifest)]
    if not objects:
        raise HpkError("the manifests hold no objects")
    site = asyncio.run(open_client(settings.slurm, _TIMEOUT).site())
    result = estimate([*asyncio.run(_namespaces(home)), *objects], namespace, settings, site or Site())
    if not site:
        result.notes.append("Slurm did not list its partitions, so their sizes, limits and whole nodes do not count.")
    return result


def estimate(objects: Sequence[Json], namespace: str, settings: Settings, site: Site) -> Estimate:
    result = Estimate()
    if settings.pools.pack != "off" and (reason := why_not_packed(settings)):
        result.notes.append(f"Nothing is packed: {reason}.")
        settings = settings.model_copy(update={"pools": settings.pools.model_copy(update={"pack": "off"})})
    defaults: dict[str, dict[str, str]] = {}
    for item in (item for item in objects if item["kind"] == "Namespace"):
        defaults.setdefault(name_of(item), {}).update(annotations_of(item))
    found: dict[object, tuple[str, Json]] = {}  # As with kubectl apply, the last object of one name counts.
    for place, item in enumerate(filter(is_workload, objects)):
        home = str(metadata_of(item).get("namespace") or namespace)
        found[item["kind"], home, str(metadata_of(item).get("name") or place)] = home, item
    for home, item in found.values():
        label = f"{item['kind']} {home}/{name_of(item)}"
        try:
            pods = pods_of(item, home)
            check_supported(pods.pod, joined=False)
            request = job_request(pods.pod, defaults.get(home, {}), settings, site)
            workload = Workload(item["kind"], home, name_of(item), pods, request, pods.apart)
            if is_gang(pods, gang_choice(request.annotations)):
                _make_gang(workload, site, settings, result.notes)
        except (HpkError, ValueError) as error:
            result.problems.append(f"{label}: {error}")
        except (AttributeError, LookupError, TypeError) as error:  # No API server has checked this pod.
            problem = f"it lacks the field {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            result.problems.append(f"{label}: its pod is not valid, since {problem}")
        else:
            result.workloads.append(workload)
            result.notes += (f"{label}: {warning.message}" for warning in request.warnings)
            if workload.unbounded and not workload.endless:
                result.notes.append(f"{label}: its pods continue until they finish; only one job of each is counted.")
    for item in filter(misspelling, objects):
        home = str(metadata_of(item).get("namespace") or namespace)
        result.problems.append(f"{item['kind']} {home}/{name_of(item)}: {misspelling(item)}")
    result.pools = price(result.workloads, site, settings.slurm)
    if custom := Counter(item["kind"] for item in objects if is_custom(item)):
        kinds = ", ".join(f"{count} {kind}" for kind, count in custom.items())
        result.notes.append(f"Any pods that operators make of these are not counted: {kinds}.")
    return result


def _make_gang(each: Workload, site: Site, settings: Settings, notes: list[str]) -> None:
    member = replace(each.request, gang=Gang(each.name, (), "", apart=each.apart))
    try:
        flags, _ = gang_flags(each.pods.count * [("", member)], site)
    except NoGangError as error:
        notes.append(f"{each.kind} {each.namespace}/{each.name} cannot be one job: {error}")
    else:
        each.gang = plain_request(each.name, flags, settings.slurm)


async def _namespaces(home: Home) -> list[Json]:
    """Those of the cluster, if it runs, since their annotations give flags to pods."""
    with contextlib.suppress(HpkError, TimeoutError):
        home.running()
        async with asyncio.timeout(_TIMEOUT), Api(home.cluster.kubeconfig) as api:
            listing = await api.request("GET", path_of("namespaces"))
            return [item | {"kind": "Namespace", "apiVersion": "v1"} for item in listing["items"]]
    return []
