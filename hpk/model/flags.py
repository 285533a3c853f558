"""sbatch flags, read as sbatch reads them. No shell ever sees them."""

import shlex
from collections.abc import Iterable, Iterator

from hpk.base.errors import HpkError

Flags = dict[str, str | None]  # by full long name; None for a flag without a value

MAX_LENGTH = 8192
# sbatch's options from Slurm 22.05 to 26.05, as in src/common/slurm_opt.c. Others, such as a plugin's, pass as written.
_VALUED = frozenset(
    """account acctg-freq array autocomplete batch bb bbf begin chdir cluster cluster-constraint clusters comment
    constraint container container-id context core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline
    delay-boot dependency distribution error exclude export export-file extra extra-node-info gid gpu-bind gpu-freq gpus
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input job-name kill-on-invalid-dep licenses
    mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus network nodefile nodelist
    nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres open-mode output
    partition power prefer priority profile qos reservation resources runtime segment signal sockets-per-node switches
    tasks-per-node thread-spec threads-per-core time time-min tmp tres-bind tres-per-task uid wait-all-nodes wckey
    wrap""".split()  # noqa: SIM905
)
_OTHERS = frozenset(
    """consolidate-segments contiguous exclusive external get-user-env help hold ignore-pbs nice no-kill no-requeue
    oom-kill-step overcommit oversubscribe parsable propagate quiet reboot requeue resv-ports spread-job spread-segments
    stepmgr test-only usage use-min-nodes verbose version wait""".split()  # noqa: SIM905
)
_SHORT = dict(
    pair.split(":")
    for pair in """A:account a:array b:begin B:extra-node-info c:cpus-per-task C:constraint d:dependency D:chdir e:error
    F:nodefile G:gpus h:help H:hold i:input J:job-name k:no-kill L:licenses m:distribution M:clusters n:ntasks N:nodes
    o:output O:overcommit p:partition q:qos Q:quiet s:oversubscribe S:core-spec t:time v:verbose V:version w:nodelist
    W:wait x:exclude""".split()  # noqa: SIM905
)
_REFUSED = {
    name: reason
    for names, reason in {
        "wrap": "hpk writes the job's script",
        "array": "a pod is one job; use an Indexed Job",
        "output error input open-mode": "hpk keeps the job's output; use kubectl logs",
        "comment": "hpk knows its jobs by their comments",
        "signal": "hpk needs the early warning of the time limit itself",
        "requeue": "Slurm would start the pod over; use the annotation slurm-job.hpk.io/continue",
        "cluster clusters": "hpk would not see a job on another cluster",
        "uid gid": "jobs run as you",
        "container container-id runtime": "hpk starts the containers itself",
        "wait quiet": "hpk needs the job's id at once",
        "test-only help usage version autocomplete external": "no job would run",
    }.items()
    for name in names.split()
}
# A flag displaces the others of its group in the layers below, since sbatch would refuse the two or add them up.
_RIVALS = (
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"},
    {"exclusive", "oversubscribe"},
)
_CPU_FLAGS, _GPU_FLAGS = _RIVALS[1], _RIVALS[2]


class FlagError(HpkError):
    """The flags cannot be used. The message names the one at fault."""


def parse_flags(text: str) -> Flags:
    if len(text) > MAX_LENGTH:
        raise FlagError(f"the flags are longer than {MAX_LENGTH} characters")
    try:
        words = shlex.split(text.lstrip("\ufeff").replace("\r\n", "\n").replace("\\\n", "").replace("\xa0", " "))
    except ValueError as error:
        raise FlagError(f"the flags cannot be split into words: {str(error).lower()}") from None
    return read_words(words)


def read_words(words: Iterable[str]) -> Flags:
    flags: Flags = {}
    rest = iter(words)
    for word in rest:
        if word.startswith("--") and len(word) > 2:
            found = [_long(word, rest)]
        elif word.startswith("-") and word.strip("-"):
            found = list(_short(word, rest))
        else:
            raise FlagError(f"{word!r} is not a flag, and sbatch would take it for a script; write --flag=value")
        for name, value in found:
            if not f"{name}{value}".isprintable():
                raise FlagError(f"{'--' + name!r} holds a control character")
            flags["ntasks-per-node" if name == "tasks-per-node" else name] = value
    return flags


def _long(word: str, rest: Iterator[str]) -> tuple[str, str | None]:
    name, equals, value = word[2:].partition("=")
    if name not in _VALUED and name not in _OTHERS:
        matches = sorted(known for known in _VALUED | _OTHERS if known.startswith(name))
        if len(matches) > 1:
            raise FlagError(f"--{name} is ambiguous: it may be --{' or --'.join(matches[:4])}")
        name = matches[0] if matches else name
    _allow(name)
    return name, value if equals else _next_value(name, rest)


def _short(word: str, rest: Iterator[str]) -> Iterator[tuple[str, str | None]]:
    for end, letter in enumerate(word[1:], start=2):
        if letter not in _SHORT:
            raise FlagError(f"-{letter} is not a flag of sbatch")
        name = _SHORT[letter]
        _allow(name, f"-{letter} ")
        if name in _VALUED or name == "no-kill":
            yield name, word[end:] or _next_value(name, rest)
            return
        yield name, None


def _allow(name: str, short: str = "") -> None:
    if name in _REFUSED:
        raise FlagError(f"{short}{f'(--{name})' if short else f'--{name}'} cannot be used: {_REFUSED[name]}")


def _next_value(name: str, rest: Iterator[str]) -> str | None:
    if name not in _VALUED:
        return None
    value = next(rest, "-")
    if value.startswith("-"):
        raise FlagError(f"--{name} needs a value")
    return value


def merge_flags(*layers: Flags) -> Flags:
    """Later layers win."""
    merged: Flags = {}
    for layer in layers:
        named = set(layer)
        if "cpu" in (layer.get("tres-per-task") or ""):
            named |= _CPU_FLAGS
        if asks_for_gpus(layer):
            named |= _GPU_FLAGS
        for name in {name for group in _RIVALS if group & named for name in group}:
            merged.pop(name, None)
        # --gres is a list, so a layer that names some other resource leaves the GPUs alone.
        replaced = set(_gres(layer)) | ({"gpu"} if named & _GPU_FLAGS else set())
        gres = {name: item for name, item in _gres(merged).items() if name not in replaced}
        merged.pop("gres", None)
        merged.update(layer)
        if gres and (layer.get("gres") or "").lower() != "none":
            merged["gres"] = ",".join(filter(None, [*gres.values(), layer.get("gres")]))
    return merged


def _gres(flags: Flags) -> dict[str, str]:
    items = (flags.get("gres") or "").split(",")
    return {item.removeprefix("gres/").removeprefix("gres:").split(":")[0]: item for item in items if item}


def asks_for_gpus(flags: Flags) -> bool:
    return "gpu" in _gres(flags) or "gpu" in (flags.get("tres-per-task") or "") or not _GPU_FLAGS.isdisjoint(flags)


def flag_words(flags: Flags) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in flags.items()]


def join_flags(flags: Flags) -> str:
    return shlex.join(flag_words(flags))
