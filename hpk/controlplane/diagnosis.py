"""Finds the line of a component's log that says why it failed, and what a user can do about that."""

import json
import re

from hpk.state.layout import ClusterFolder

# The supervisor begins the lines that it adds to a component's log with this.
SUPERVISOR = "hpk supervisor: "
_HEADLINE = re.compile(
    r"""(?:panic|fatal\ error|runtime/cgo|Error|error):\ .*    # Go, and the command lines of Kubernetes' programs
    | [EF]\d{4}\ [\d:.]+\ +\d+\ \S+\]\ (?P<klog>.*)           # klog
    | [\d-]+\ [\d:,]+\ (?:ERROR|CRITICAL)\ \S+\ (?P<python>.*)  # hpk's own log
    | [\ |]*(?P<exception>[\w.]+Error\b.*)                     # the end of a Python traceback
    | (?:Listen|plugin/\w+):\ .* | .*error\ while\ loading\ shared.*  # CoreDNS; the dynamic loader
    """,
    re.VERBOSE,
)
_LIMITS = "Raise that limit, or run the control plane in a job, with `hpk up --as-job`."
_FLAGS = "Check cluster.apiserver_flags and cluster.controller_manager_flags."
_PROGRAM = "Its program is damaged or may not run there. Remove the tools folder, and run `hpk tools install`."
_ADVICE = {
    "no space left|quota exceeded": "Make room on that filesystem; `hpk status` shows what hpk uses.",
    "new (os )?thread|pthread_create|temporarily unavailable": f"You are out of tasks (`ulimit -u`). {_LIMITS}",
    "memory|SIGKILL": f"Memory is limited (`ulimit -v`, or a cgroup). {_LIMITS}",
    "SIGXCPU": f"CPU time is limited (`ulimit -t`). {_LIMITS}",
    "too many open files": f"You are out of open files (`ulimit -n`). {_LIMITS}",
    "address already in use": "Another program has taken its port. Run `hpk down --keep-running` and `hpk up`.",
    'flag|invalid argument "|feature gate|admission': _FLAGS,
    "could not be started|shared librar": _PROGRAM,
}
_ETCD_DAMAGE = "Its data may be damaged. `hpk restore` brings back the newest backup."


def diagnose(folder: ClusterFolder, component: str) -> str:
    """The cause and the cure, on a line each."""
    try:
        cause = cause_in(folder.log(component).read_text(errors="replace"))
    except FileNotFoundError:
        cause = ""
    advice = next((text for pattern, text in _ADVICE.items() if re.search(pattern, cause, re.IGNORECASE)), "")
    advice = advice or (_ETCD_DAMAGE if component == "etcd" and cause and "hpk restore" not in cause else "")
    return "\n".join(filter(None, (cause, f"{advice} `hpk logs {component}` has the rest.".strip())))


def cause_in(log: str) -> str:
    """The last line of the latest run that is an error's headline, and not part of the stack that follows it."""
    lines = [line for line in log.splitlines() if line.strip()]
    ending = lines.pop().removeprefix(SUPERVISOR) if lines and lines[-1].startswith(SUPERVISOR) else ""
    earlier = max((place for place, line in enumerate(lines) if line.startswith(SUPERVISOR)), default=-1)
    lines = lines[earlier + 1 :]
    if "signal SIGKILL" in ending or "signal SIGXCPU" in ending:  # The process had no say, so its errors are unrelated.
        return ending
    for place in reversed(range(len(lines))):
        if headline := _headline(lines[place]):
            # Go's runtime gives the details first, and etcd logs an error before it panics with less.
            before = [line for line in lines[max(place - 2, 0) : place] if line.startswith(("runtime: ", '{"level"'))]
            details = [_headline(line) or line for line in before if headline.startswith(("fatal error", "panic"))]
            return "; ".join([*details, headline])[:500]
    return (lines[-1] if lines else ending)[:500]


def _headline(line: str) -> str:
    if line.startswith('{"level"'):  # etcd's
        try:
            entry = json.loads(line)
        except ValueError:
            return ""
        return ": ".join(str(entry[key]) for key in ("msg", "error") if key in entry)
    match = _HEADLINE.fullmatch(line)
    return match[match.lastgroup or 0] if match else ""
