"""`hpk doctor --fix`: finds the settings with which Slurm takes a default pod, and then a GPU pod.

hpk/core/fitting.py orders the tries. This says what may be varied, and what only the user can choose.
"""

import asyncio
import collections
import json
import math
import os
import pwd
import re
from collections.abc import Callable, Iterable, Sequence

from hpk.base.units import format_duration
from hpk.commands.doctor.finding import FaultError
from hpk.commands.doctor.requests import TOPIC, Requests
from hpk.commands.home import Home
from hpk.config.settings import Settings
from hpk.core.fitting import Choice, Option, first_taken, longest_taken
from hpk.core.request.partitions import ranked
from hpk.model.flags import Flags, join_flags, merge_flags, parse_flags
from hpk.model.site import NodeKind, host_set

Changes = dict[str, str]  # values as after --set, by their keys under slurm
Ask = Callable[[str, Sequence[str]], str]  # gets a setting's name and its known values; "" if nobody answers

_NAMED = ("account", "partition", "qos", "reservation", "constraint", "time")  # both flags and settings
_SHORT = 5  # minutes, which any site allows
_POD_TRIES, _GPU_TRIES, _VALUES = 24, 12, 6
_WORDS = {
    "account": r"account|project|\bassoc|(?<!\S)-A\b",
    "qos": r"qos",
    "constraint": r"constraint|feature|architecture|(?<!\S)-C\b",
    "partition": r"partition|queue",
    "memory_form": r"\bmem",
    "time": r"time|wall|duration|hour|minute",
    "gpu_form": r"gres|--gpus",
    "gpu_type": r"\btype|model",
}
_NO_GPU_FLAGS = re.compile(r"--gres|--gpus|\bgres .*not ", re.IGNORECASE)
_COSTS = {"time": 0.2, "memory_form": 0.3, "gpu_form": 0.3, "account": 1, "gpu_type": 1, "constraint": 1, "qos": 2}
_PARTITION_COST = 3  # Another partition often hides a rule instead of meeting it.


def assignments(changes: Changes) -> list[str]:
    return [f"slurm.{key}={value}" for key, value in changes.items()]


def flags_as_changes(flags: Flags, settings: Settings) -> Changes:
    changes = {name: value for name, value in flags.items() if name in _NAMED and value}
    if rest := {name: value for name, value in flags.items() if name not in changes}:
        changes["flags"] = join_flags(merge_flags(parse_flags(settings.slurm.flags), rest))
    return changes


class Fixer:
    def __init__(self, home: Home, requests: Requests, ask: Ask) -> None:
        self._home, self._requests, self._ask = home, requests, ask

    def find(self, given: Changes) -> Changes:
        """Raises FaultError if Slurm takes no default pod."""
        changes = self._for_default_pod(given)
        return changes | self._for_gpu_pod(changes)

    def _settings(self, changes: Changes) -> Settings:
        return self._home.settings(assignments(changes))

    def _refusal(self, changes: Changes) -> str:
        return self._requests.refusal(self._settings(changes))

    def _for_default_pod(self, given: Changes) -> Changes:
        if not (first := self._refusal(given)):
            return given
        settings, site = self._settings(given), self._requests.site
        slurm, flags = settings.slurm, self._requests.flags(settings)
        accounts, qos = self._associations(slurm.cluster)
        kinds = [kind for each in site.partitions for kind in each.kinds]
        unplaced = {name: value for name, value in flags.items() if name not in ("partition", "time")}
        values: dict[str, list[str]] = {
            "memory_form": [slurm.memory_form, "mem", "mem-per-cpu", "none"],
            "account": [slurm.account, *accounts],
            "constraint": [slurm.constraint, *_features(kind for kind in kinds if not kind.gpus), *_features(kinds)],
            "qos": [slurm.qos, *qos],
            "partition": [slurm.partition, *(each.name for each in ranked(unplaced, slurm, site, slurm.time))],
        }
        fixed = parse_flags(slurm.flags)  # These would win over any setting.
        options = _options({key: each for key, each in values.items() if key not in fixed})
        short = given | ({} if "time" in fixed else {"time": f"{min(_SHORT * 60, slurm.time)}s"})
        choice, last = _search(options, lambda choice: self._refusal(short | choice), _POD_TRIES)
        if choice is None:
            if not re.search(_WORDS["account"], last, re.IGNORECASE) or "account" in given:
                advice = "No setting that hpk tried helps. Set what the site's guide asks for, with slurm.flags."
                raise FaultError(TOPIC, f"Slurm refuses it: {last if 'account' in given else first}", advice)
            return self._for_default_pod(given | self._answer("account", accounts, last))
        changes = _changed(options, choice)
        # An account or a QOS decides who pays and how much. And what the user has chosen is not replaced unasked.
        for key in ("account", "qos", "partition", "constraint"):
            if key in changes and (key in ("account", "qos") or getattr(slurm, key)):
                known = list(dict.fromkeys(filter(None, values[key])))
                refused = [each for each in known[:_VALUES] if self._refusal(short | choice | {key: each})]
                if len(taken := [each for each in known if each not in refused]) > 1 or getattr(slurm, key):
                    answer = self._answer(key, taken, self._refusal(short | choice | {key: getattr(slurm, key)}))
                    return self._for_default_pod(given | answer)
        changes = given | changes
        if self._refusal(changes):
            minutes = self._longest(slurm.time, lambda minutes: not self._refusal(changes | {"time": str(minutes)}))
            changes["time"] = format_duration(60 * minutes)
        return changes

    def _for_gpu_pod(self, given: Changes) -> Changes:
        """What GPU pods alone need goes into a route. If nothing helps, nothing is changed."""
        requests, settings = self._requests, self._settings(given)
        slurm, site = settings.slurm, requests.site
        whole = requests.gives_whole_nodes(settings)
        if not (requests.may_have_gpus or whole or not site.partitions) or not requests.gpu_refusal(settings):
            return {}
        holders = [each for each in site.partitions if any(kind.gpus for kind in each.kinds)]
        kinds = [kind for each in holders for kind in each.kinds if kind.gpus]
        types = {name for kind in kinds for name in kind.gpus if name}
        values = {
            "gpu_form": [slurm.gpu_form, "gres", "gpus"],
            "gpu_type": [slurm.gpu_type, *(types if len(types) == 1 and not slurm.gpu_type else ())],
            "constraint": ["", *_features(kinds)],
            "qos": ["", *(name for name in self._associations(slurm.cluster)[1] if "gpu" in name.lower())],
            "partition": ["", *(each.name for each in holders if slurm.partition)],
            "time": ["", *([str(_SHORT)] if kinds else [])],
        }

        def changes(choice: Choice) -> Changes:
            found = {key: value for key, value in choice.items() if key not in _NAMED and value != getattr(slurm, key)}
            if flags := join_flags({key: value for key, value in choice.items() if key in _NAMED and value}):
                routes = [route.model_dump(mode="json", exclude_defaults=True) for route in slurm.routes]
                found["routes"] = json.dumps([*routes, {"min_gpus": 1, "flags": flags}])
            return found

        def refusal(choice: Choice) -> str:
            return requests.gpu_refusal(self._settings(given | changes(choice)))

        choice, _ = _search(_options(values), refusal, _GPU_TRIES)
        # Slurm takes a job that names no GPU anywhere, so that proves nothing unless the site objects to the flags.
        if choice is None and (
            (whole and requests.may_have_gpus)
            or all(_NO_GPU_FLAGS.search(refusal({"gpu_form": form})) for form in ("gres", "gpus"))
        ):
            choice, _ = _search(_options(values | {"gpu_form": ["none"]}), refusal, _GPU_TRIES // 2)
        if choice and choice.get("time"):
            short = choice
            choice = choice | {
                "time": str(self._longest(slurm.time, lambda time: not refusal(short | {"time": str(time)})))
            }
        return changes(choice or {})

    @staticmethod
    def _longest(seconds: int, is_taken: Callable[[int], bool]) -> int:
        return longest_taken(_SHORT, math.ceil(seconds / 60), is_taken)

    def _answer(self, key: str, known: Sequence[str], refusal: str) -> Changes:
        if answer := self._ask(f"slurm.{key}", known).strip():
            return {key: answer}
        text = f"slurm.{key} must be chosen" + (f" from: {', '.join(known)}" if known else "")
        raise FaultError(TOPIC, f"{text} (Slurm says: {refusal})", f"Run `hpk doctor --fix --set slurm.{key}=NAME`.")

    def _associations(self, cluster: str) -> tuple[list[str], list[str]]:
        """The user's accounts and QOS. sshare knows the accounts too, where only slurmctld may reach the database."""
        user, call = pwd.getpwuid(os.getuid()).pw_name, self._requests.slurm.call
        where = [f"user={user}", *([f"cluster={cluster}"] if cluster else [])]
        for argv in (
            ["sacctmgr", "--noheader", "--parsable2", "show", "assoc", *where, "format=Account,QOS"],
            ["sshare", "--noheader", "--parsable2", "--Users", "--format=Account"],
        ):
            result = asyncio.run(call(argv))
            if result.ok and (rows := re.findall(r"^ *(\w[-\w.@+]*)(?:\|(\S*))?$", result.out, re.MULTILINE)):
                names = (name for _, qos in rows for name in re.findall(r"\w[-\w.]*", qos))
                return list(dict.fromkeys(account for account, _ in rows)), list(dict.fromkeys(names))
        return [], []


class _OutOfTriesError(Exception):
    pass


def _search(options: Sequence[Option], refusal: Callable[[Choice], str], tries: int) -> tuple[Choice | None, str]:
    """The choice, if one was found in that many tries, and the refusal that stands in the way."""
    answers: list[str] = []

    def counted(choice: Choice) -> str:
        if len(answers) >= tries and all(answers):
            raise _OutOfTriesError
        answers.append(refusal(choice))
        return answers[-1]

    try:
        choice = first_taken(options, counted)
    except _OutOfTriesError:
        choice = None
    # A rule that was met is heard of no more, so it is the commonest.
    return choice, collections.Counter(answers).most_common(1)[0][0]


def _options(values: dict[str, list[str]]) -> list[Option]:
    distinct = {key: tuple(dict.fromkeys(each))[: _VALUES + 1] for key, each in values.items()}
    return [Option(key, each, _WORDS[key], _COSTS.get(key, _PARTITION_COST)) for key, each in distinct.items()]


def _changed(options: Sequence[Option], choice: Choice) -> Changes:
    return {option.name: choice[option.name] for option in options if choice[option.name] != option.values[0]}


def _features(kinds: Iterable[NodeKind]) -> list[str]:
    """The commonest first, since it leaves jobs the most nodes."""
    hosts = collections.defaultdict[str, set[str]](set)
    for kind in kinds:
        for feature in kind.features:
            hosts[feature] |= host_set(kind.hosts)
    return sorted(hosts, key=lambda feature: -len(hosts[feature]))
