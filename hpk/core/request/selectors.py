"""A pod's node selector and required node affinity, read against Slurm's compute nodes.

The one Node stands for them all. Each has labels of its own: its name, its partition, its features and its GPUs. The
scheduler binds a pod if some compute node matches, and the kubelet then keeps the pod's job to those that do.
"""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError, Json, loads
from hpk.config.settings import Settings
from hpk.core.request.partitions import hides_gpus, mentions_gpus
from hpk.model.selectors import meets
from hpk.model.site import AMD, MIG, NVIDIA, NodeKind, Partition, Site, gpu_resources, host_set, join_hosts, mig_profile

HOSTNAME = "kubernetes.io/hostname"
FEATURE, PARTITION = "feature.slurm.hpk.io/", "partition.slurm.hpk.io/"
PRODUCT = f"{NVIDIA}.product"
ANNOTATION = "slurm.hpk.io/compute-nodes"  # of the Node; it holds `ComputeNodes` for the scheduler
_PRESENT = {
    NVIDIA: (f"{NVIDIA}.present", "feature.node.kubernetes.io/pci-10de.present"),
    AMD: (f"{AMD}.present", "feature.node.kubernetes.io/amd-gpu"),
}
_GPU_KEYS = (PRODUCT, *_PRESENT[NVIDIA], *_PRESENT[AMD])
_BRANDS = {"nvidia", "tesla", "geforce", "quadro", "amd", "instinct", "gpu"}

Term = list[Json]  # requirements that must all be met


@frozen
class ComputeNodes:
    partitions: dict[str, tuple[NodeKind, ...]]
    fixed: tuple[str, ...] = ()  # labels that the setting node.labels gives, and that so hold for every compute node
    hostname: str = ""  # the Node's own label, if that setting gives it


@frozen
class Selection:
    """The compute nodes that a pod's selectors match."""

    kinds: dict[str, tuple[NodeKind, ...]]  # by partition, and cut down to the nodes and the GPUs that match
    features: tuple[str, ...] = ()  # those that it asks for by their labels
    wants_gpu: bool = False
    wants_type: bool = False  # of GPU
    by_partition: bool = False  # Then the right node is not enough.

    def narrow(self, site: Site) -> Site:
        kept = (replace(each, kinds=self.kinds[each.name]) for each in site.partitions if each.name in self.kinds)
        return replace(site, partitions=tuple(kept))


def compute_nodes(site: Site, settings: Settings) -> ComputeNodes:
    def kinds(partition: Partition) -> tuple[NodeKind, ...]:
        guess = hides_gpus(settings.slurm, site) and mentions_gpus(partition)
        return tuple(replace(kind, gpus={"": 1}) for kind in partition.kinds) if guess else partition.kinds

    nodes = ComputeNodes({each.name: kinds(each) for each in site.partitions})
    own = summary_labels(nodes) if settings.node.labels else {}
    fixed = tuple(key for key, value in settings.node.labels.items() if own.get(key) != value)
    return replace(nodes, fixed=fixed, hostname=settings.node.labels.get(HOSTNAME, ""))


def posted_compute_nodes(node: Json) -> ComputeNodes:
    return _read(node["metadata"].get("annotations", {}).get(ANNOTATION, ""))


@functools.lru_cache(maxsize=8)
def _read(text: str) -> ComputeNodes:
    try:
        return loads(ComputeNodes, text.encode())
    except BadRecordError:
        return ComputeNodes({})


def summary_labels(nodes: ComputeNodes) -> dict[str, str]:
    """The Node has each label that some compute node has, except where they have different values."""
    values: dict[str, set[str]] = {}
    for partition, kind, gpu_type in _offers(nodes):
        for key, value in _labels(partition, kind, gpu_type).items():
            values.setdefault(key, set()).add(value)
    return {key: min(found) for key, found in values.items() if len(found) == 1 and not key.startswith(MIG)}


def node_terms(spec: Json) -> list[Term]:
    """The selector and the affinity together, as terms of which one must be met."""
    common = [{"key": key, "operator": "In", "values": [value]} for key, value in spec.get("nodeSelector", {}).items()]
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    if required is None:
        return [common]
    terms = (term for term in required.get("nodeSelectorTerms") or () if any(term.values()))  # Empty ones match none.
    return [[*common, *term.get("matchExpressions", ()), *term.get("matchFields", ())] for term in terms]


def select(terms: list[Term], nodes: ComputeNodes, name: str, labels: Mapping[str, str] | None) -> Selection | None:
    """None if every compute node will do. Without the Node's `labels`, what is asked of them counts as met."""
    # Most charts select only on such labels as kubernetes.io/os, and a large site has thousands of its own.
    is_asked = any(entry["key"].startswith((FEATURE, PARTITION, *_GPU_KEYS)) for term in terms for entry in term)
    keys = {key for offer in _offers(nodes) for key in _labels(*offer)} if is_asked else set()
    keys |= {PRODUCT} if _PRESENT[NVIDIA][0] in keys else set()
    own = {**(labels or {}), "metadata.name": name}
    names = {name, own.get(HOSTNAME, nodes.hostname or name)}

    def is_for_compute_nodes(entry: Json) -> bool:
        if entry["key"] in (HOSTNAME, "metadata.name"):
            is_list = entry["operator"] in ("In", "NotIn")
            return bool(nodes.partitions) and is_list and names.isdisjoint(entry.get("values", ()))
        return entry["key"] not in nodes.fixed and (entry["key"] in keys or entry["key"].startswith(MIG))

    open_terms = [
        [entry for entry in term if is_for_compute_nodes(entry)]
        for term in terms
        if labels is None or all(meets(entry, own) for entry in term if not is_for_compute_nodes(entry))
    ]
    if not all(open_terms):
        return None
    kinds: dict[str, list[NodeKind]] = {}
    for partition, offered in nodes.partitions.items():
        for kind in offered:
            if matching := _matching(open_terms, partition, kind):
                kinds.setdefault(partition, []).append(matching)
    wanted = [{entry["key"] for entry in term if not meets(entry, {})} for term in open_terms] or [set()]
    features = {name for each in kinds.values() for kind in each for name in kind.features}
    return Selection(
        {name: tuple(each) for name, each in kinds.items()},
        tuple(sorted(name for name in features if all(FEATURE + _label(name) in each for each in wanted))),
        wants_gpu=wants_gpu(open_terms),
        by_partition=any(entry["key"].startswith(PARTITION) for term in open_terms for entry in term),
        wants_type=any(e["key"] == PRODUCT or e["key"].startswith(MIG) for term in open_terms for e in term),
    )


def wants_gpu(terms: list[Term]) -> bool:
    """Whether only a node with a GPU can meet them."""
    return bool(terms) and all(any(each["key"] in _GPU_KEYS and not meets(each, {}) for each in term) for term in terms)


def has_both_makers(site: Site) -> bool:
    makers = [gpu_resources(name) for each in site.partitions for kind in each.kinds for name in kind.gpus]
    return (AMD,) in makers and (NVIDIA,) in makers


def products(terms: list[Term]) -> list[str]:
    """The GPU products that the terms ask for."""
    entries = (entry for term in terms for entry in term if entry["key"] == PRODUCT and entry["operator"] == "In")
    return [value for entry in entries for value in entry.get("values", ())]


def same_gpu(one: str, other: str) -> bool:
    """Whether two names mean one model, as a100_80gb and NVIDIA-A100-SXM4-80GB do. a10 is another."""
    return one.lower() == other.lower() or _is_part(one, other) or _is_part(other, one)


def _is_part(short: str, long: str) -> bool:
    words = _words(long)
    runs = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
    return bool(_words(short)) and runs.issuperset(_words(short))


def _words(name: str) -> list[str]:
    words = re.findall(r"[a-z0-9]+", name.lower()[:100])
    return [re.sub(r"(?<=\d)gb?$", "", word) for word in words if word not in _BRANDS]


def _matching(terms: list[Term], partition: str, kind: NodeKind) -> NodeKind | None:
    hosts: set[str] = set()
    gpus: dict[str, int] = {}
    for gpu_type in _types(kind):
        labels = _labels(partition, kind, gpu_type)
        for term in terms:
            left = host_set(kind.hosts)
            for entry in term:
                if entry["key"] in (HOSTNAME, "metadata.name"):
                    named = frozenset(entry.get("values", ()))
                    left = left & named if entry["operator"] == "In" else left - named
                elif entry["key"] == PRODUCT and entry["operator"] in ("In", "NotIn"):
                    is_it = _PRESENT[NVIDIA][0] in labels and _is_product(entry["values"], partition, kind, gpu_type)
                    left = left if is_it == (entry["operator"] == "In") else frozenset()
                elif not meets(entry, labels):
                    left = frozenset()
            hosts |= left
            if left and gpu_type is not None:
                gpus[gpu_type] = kind.gpus[gpu_type]
    if not hosts:
        return None
    return replace(kind, hosts=kind.hosts if hosts == host_set(kind.hosts) else join_hosts(hosts), gpus=gpus)


def _is_product(values: Collection[str], partition: str, kind: NodeKind, gpu_type: str | None) -> bool:
    """Where Slurm's type does not name the model, sites put it in a feature or in the partition's name."""
    own = (gpu_type or "").lower()
    model = own.replace(mig_profile(own), "").strip("_-")
    hints = [] if re.search(r"\d", model) else [*kind.features, *re.split(r"[-_]", partition)]
    models = [hint for hint in hints if re.search(r"[a-z]\d|\dti", hint.lower())]
    return any(
        value.lower() == _label(own) or same_gpu(model, value) or any(_is_part(hint, value) for hint in models)
        for value in filter(None, values)
    )


def _types(kind: NodeKind) -> list[str | None]:
    """Whole GPUs come first. None stands for a node without any."""
    return [*sorted(kind.gpus, key=mig_profile)] or [None]


def _offers(nodes: ComputeNodes) -> Iterator[tuple[str, NodeKind, str | None]]:
    return ((name, kind, each) for name, kinds in nodes.partitions.items() for kind in kinds for each in _types(kind))


def _labels(partition: str, kind: NodeKind, gpu_type: str | None) -> dict[str, str]:
    names = ((PARTITION, partition), *((FEATURE, name) for name in kind.features))
    labels = {prefix + _label(name): "true" for prefix, name in names if _label(name)}
    for resource in () if gpu_type is None else gpu_resources(gpu_type):
        labels |= dict.fromkeys(_PRESENT.get(resource, (resource,)), "true")
        if resource == NVIDIA and gpu_type and _label(gpu_type):
            labels[PRODUCT] = _label(gpu_type)
    return labels


@functools.lru_cache(maxsize=4096)
def _label(name: str) -> str:
    """Slurm's name as a label's name or value."""
    return re.sub(r"[^-_.A-Za-z0-9]", "_", name)[:63].strip("-_.")
