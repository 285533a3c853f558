"""The two things that hpk reads from a Dockerfile: the images that it names, and the lines of each step.

Buildah does all the rest, and reports any error in the file.
"""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from hpk.base.frozen import frozen

_ESCAPE = re.compile(r"\A(?:#[ \t]*\w+[ \t]*=.*\n)*?#[ \t]*escape[ \t]*=[ \t]*`", re.IGNORECASE)
_QUOTED_OR_HEREDOC = re.compile(r""""[^"]*"|'[^']*'|(?<!\S)\d*<<-?[ \t]*["']?([A-Za-z_][\w.-]*)""")
_ASSIGNMENT = re.compile(r"""(\w+)(=)?((?:"[^"]*"|'[^']*'|\S)*)""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+?]|##?|%%?|//?)([^{}]*))?\})")
_FROM_FLAG = re.compile(r"(?:^--|[=,])from=([^,]+)")


@frozen
class Step:
    line: int
    last_line: int
    keyword: str
    rest: str

    def __str__(self) -> str:
        return f"{self.keyword} {self.rest}"


def stages(text: str) -> list[list[Step]]:
    """Each stage's steps, from its FROM on."""
    found: list[list[Step]] = []
    for step in _steps(text):
        if step.keyword == "FROM":
            found.append([])
        if found:
            found[-1].append(step)
    return found


@frozen
class Use:
    """A step that names an image, in FROM or in --from."""

    step: Step
    image: str


def uses(text: str, arguments: Mapping[str, str], architecture: str, target: str = "") -> list[Use]:
    """Those that the target stage needs, which by default is the last."""
    values = {"TARGETOS": "linux", "TARGETARCH": architecture, "TARGETPLATFORM": f"linux/{architecture}"}
    values |= {name.replace("TARGET", "BUILD"): value for name, value in values.items()}
    named: dict[str, dict[Use, None]] = {"scratch": {}}  # what each stage needs, by its name and by its number
    needs: dict[Use, None] = {}
    outer, number = values, 0
    for step in _steps(text):
        words = step.rest.split()
        plain = [word for word in words if not word.startswith("--")]
        if step.keyword == "ARG":
            for name, assigned, default in _ASSIGNMENT.findall(step.rest):
                values[name] = arguments.get(name, _expand(default, values) if assigned else outer.get(name, ""))
        elif step.keyword == "FROM" and plain:
            base, values = _expand(plain[0], outer), dict(outer)
            needs = dict(named.get(base.lower(), {Use(step, base): None}))
            named |= {name.lower(): needs for name in (str(number), *plain[2:3])}
            number += 1
        elif step.keyword in ("COPY", "RUN"):
            flags = words[: words.index(plain[0])] if plain else words
            for source in (_expand(source, values) for flag in flags for source in _FROM_FLAG.findall(flag)):
                needs |= named.get(source.lower(), {Use(step, source): None})
    return [use for use in named.get(target.lower(), needs) if use.image]


def with_bases(text: str, bases: Mapping[Step, str]) -> str:
    """Has each of these FROM steps name another image. Every line keeps its number."""
    lines = text.split("\n")
    for step, image in bases.items():
        stage = [word for word in step.rest.split() if not word.startswith("--")][1:]
        lines[step.line - 1 : step.last_line] = [" ".join(("FROM", image, *stage))] + [""] * (
            step.last_line - step.line
        )
    return "\n".join(lines)


def _expand(text: str, values: Mapping[str, str]) -> str:
    def value_of(variable: re.Match[str]) -> str:
        value = values.get(variable[1] or variable[2], "")
        if variable[3] in ("#", "##", "%", "%%", "/", "//"):
            return _edit(value, variable[3], variable[4])
        return {"-": value or variable[4], "+": value and variable[4]}.get(variable[3], value)

    for _ in range(3):  # A default may hold a variable.
        text = _VARIABLE.sub(value_of, text)[:1024]
    return text.replace('"', "").replace("'", "")


def _edit(value: str, operator: str, pattern: str) -> str:
    """As a shell does in ${VERSION%.*} and its like."""
    if operator[0] == "/":
        old, _, new = pattern.partition("/")
        return value.replace(old, new, 1 if operator == "/" else -1) if old else value
    splits = [(value[:n], value[n:]) for n in range(len(value) + 1)]
    rests = [rest for cut, rest in (s if operator[0] == "#" else s[::-1] for s in splits) if fnmatchcase(cut, pattern)]
    return (max if len(operator) == 1 else min)(rests, key=len, default=value)


def _steps(text: str) -> Iterator[Step]:
    escape = "`" if _ESCAPE.match(text) else "\\"
    lines = enumerate(map(str.rstrip, text.split("\n")), 1)
    code = ((number, line) for number, line in lines if line and not line.lstrip().startswith("#"))
    for number, line in code:
        last = number
        while line.endswith(escape):
            last, more = next(code, (last, ""))
            line = line[:-1] + more
        keyword, *rest = line.split(None, 1) or [""]
        step = Step(number, last, keyword.upper(), " ".join("".join(rest).split()))
        yield step
        if step.keyword in ("RUN", "COPY", "ADD"):
            for end in filter(None, _QUOTED_OR_HEREDOC.findall(step.rest)):
                next((line for _, line in lines if line.strip() == end), None)
