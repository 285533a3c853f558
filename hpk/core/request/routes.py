"""The setting slurm.routes: which rule a job meets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import field

from hpk.base.frozen import frozen
from hpk.config.settings import RouteRule
from hpk.core.request import sizes
from hpk.core.request.selectors import same_gpu
from hpk.model.flags import Flags, parse_flags


@frozen
class Traits:
    """What rules can ask of a pod, besides its size. A pool has none of it."""

    gpu_types: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    priority_class: str = ""
    flavor: str = ""


def rule_flags(rules: Sequence[RouteRule], flags: Flags, time: int | None, traits: Traits) -> Flags:
    """Those of the first rule that a job with these flags meets. Rules for its flavor come before the others."""
    share = sizes.share_of(flags, *sizes.shape(flags))
    gpu_types = [name for name in (*sizes.gpus_by_type(flags), *traits.gpu_types) if name]
    for rule in sorted(rules, key=lambda rule: not rule.flavor):
        if (
            share.gpus >= rule.min_gpus
            and share.cpus >= rule.min_cpus
            and share.memory >= (rule.min_memory or 0)
            and (time or math.inf) >= (rule.min_time or 0)
            and (not rule.gpu_type or any(same_gpu(rule.gpu_type, name) for name in gpu_types))
            and rule.labels.items() <= traits.labels.items()
            and rule.priority_class in ("", traits.priority_class)
            and rule.flavor.lower() in ("", traits.flavor.lower())
        ):
            return parse_flags(rule.flags)
    return {}
