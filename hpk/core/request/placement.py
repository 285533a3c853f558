"""The flags that put a pod's job where it belongs: in a partition that can hold it, on nodes that the pod selects."""

from dataclasses import replace

from hpk.base.frozen import frozen
from hpk.core.request import sizes
from hpk.core.request.affinity import NoNodeError
from hpk.core.request.forms import excluding, site_flags
from hpk.core.request.partitions import Forms, Route, fit, has_features, route
from hpk.core.request.selectors import Selection
from hpk.model.cause import RefusedError
from hpk.model.flags import Flags, merge_flags
from hpk.model.site import NodeKind, Site, hosts_of, mig_profile

DOES_NOT_FIT = "DoesNotFit"


@frozen
class Wishes:
    selection: Selection | None = None
    deadline: int | None = None  # seconds that the pod would like to have, as its activeDeadlineSeconds
    usual_time: int | None = None  # and those that it gets without that


def yielding(general: Flags, selection: Selection | None) -> Flags:
    """The settings' flags, less a partition or a constraint that rules out every node that the pod selects."""
    if selection is None:
        return general
    kinds = [kind for each in selection.kinds.values() for kind in each]
    holds = {
        "partition": not selection.kinds.keys().isdisjoint((general.get("partition") or "").split(",")),
        "constraint": any(has_features(kind, general.get("constraint")) for kind in kinds),
    }
    return {name: value for name, value in general.items() if holds.get(name, True)}


def place(flags: Flags, forms: Forms, site: Site, wishes: Wishes) -> tuple[Flags, Route]:
    """A job that fits nowhere is still Slurm's to judge, since a site's filter may know a place for it.

    Raises RefusedError where Slurm would run the job without what the pod needs.
    """
    selection = wishes.selection
    narrow = selection.narrow(site) if selection else site
    if selection:
        flags = _within(flags, site, narrow)
    found = route(flags, forms, narrow, wishes.usual_time)
    # A label that names the partition is as good as --partition, so Slurm judges whether the user may use it.
    if found.misfit and selection and selection.by_partition and len(narrow.partitions) == 1:
        flags = {"partition": narrow.partitions[0].name} | flags
        found = route(flags, forms, narrow)
    if wishes.deadline and "time" not in flags:
        longer = route(flags | {"time": f"{wishes.deadline}s"}, forms, narrow)
        found = found if longer.misfit else longer
    if found.misfit and (selection or not route(site_flags(flags, forms, site), forms, site).misfit):
        raise RefusedError(DOES_NOT_FIT, misfit_message(found))
    if found.partition and not narrow.chosen(None):
        for default in site.chosen(None):
            problem = fit(flags, forms, site, default).problem or "has no node that the pod selects"
            found = replace(found, reason=f"the default partition {default.name} {problem}")
    if found.partition:
        flags = flags | {"partition": found.partition}
    return _on_selected_nodes(flags, forms, site, selection) if selection else flags, found


def misfit_message(found: Route) -> str:
    return found.misfit and f"the pod does not fit: {found.misfit}"


def keep_away(flags: Flags, forms: Forms, site: Site, hosts: frozenset[str]) -> Flags:
    """Raises NoNodeError if too few nodes are left. The job does not move to a more special partition for that."""
    kept = excluding(flags, hosts)
    chosen = site.chosen(flags.get("partition"))
    before, after = (any(not fit(each, forms, site, one).problem for one in chosen) for each in (flags, kept))
    if hosts & sizes.named_hosts(flags, "nodelist") or (before and not after):
        raise NoNodeError("no compute node that can hold the pod matches pod anti-affinity rules")
    return kept


def _within(flags: Flags, site: Site, narrow: Site) -> Flags:
    """Keeps the partitions that the flags name to those with a selected node."""
    if not narrow.partitions:
        raise RefusedError(DOES_NOT_FIT, "no compute node has what the pod's selectors and limits ask for")
    if names := flags.get("partition"):
        if kept := narrow.chosen(names):
            return flags | {"partition": ",".join(each.name for each in kept)}
        if site.chosen(names):
            raise RefusedError(DOES_NOT_FIT, f"partition {names} has no node that the pod selects")
    # `route` leaves a job with a reservation where it is, which would be the default partition.
    elif flags.get("reservation") and not narrow.chosen(None):
        return flags | {"partition": ",".join(each.name for each in narrow.partitions)}
    return flags


def _on_selected_nodes(flags: Flags, forms: Forms, site: Site, selection: Selection) -> Flags:
    """Says as much as it can with features and a type of GPU, and excludes by name the nodes that those let through."""

    def fitting(within: Site) -> list[NodeKind]:
        chosen = within.chosen(flags.get("partition"))
        return [kind for each in chosen for kind in fit(flags, forms, site, each).kinds]

    kinds = fitting(selection.narrow(site))
    given = flags.get("constraint") or ""
    if (features := [name for name in selection.features if name not in given.split("&")]) and "[" not in given:
        flags = flags | {"constraint": "&".join(filter(None, (given, *features)))}
    types = sorted({name for kind in kinds for name in kind.gpus}, key=lambda name: (mig_profile(name), name))
    if selection.wants_type and types and types[0] and "" in sizes.gpus_by_type(flags):
        hosts = hosts_of(kinds)
        mixed = any(kind.gpus.keys() - types and hosts & hosts_of([kind]) for kind in fitting(site))
        if mixed or len(types) == 1:
            flags = with_gpu_type(flags, types[0])
    wanted = hosts_of(kinds)
    others = hosts_of(fitting(site)) - wanted
    if sizes.named_hosts(flags, "nodelist") - wanted:
        raise RefusedError(DOES_NOT_FIT, f"--nodelist={flags['nodelist']} names a node that the pod does not select")
    if others and len(wanted) == 1:
        return flags | {"nodelist": min(wanted)}
    return excluding(flags, others)


def with_gpu_type(flags: Flags, gpu_type: str, at_least: int = 0) -> Flags:
    """The GPUs that the flags ask for, of that type and for each node."""
    gpus = max(sizes.share_of(flags, *sizes.shape(flags)).gpus, at_least)
    return merge_flags(flags, {"gres": ":".join(filter(None, ("gpu", gpu_type, str(gpus))))})
