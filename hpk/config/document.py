"""Reads settings as people type them, in config.yaml or after --set, and changes that file without losing comments."""

import contextlib
import difflib
import io
import os
import re
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from hpk.base.errors import HpkError
from hpk.config.settings import Settings

Key = tuple[str, ...]
_SWITCHES = {"true": "on", "yes": "on", "false": "off", "no": "off"}
Change = tuple[Key, Any]  # a value of None removes the key
_INVISIBLE = {"\t": "indent with spaces, not tabs", "\xa0": "replace the no-break spaces with plain ones"}


class _TextLoader(yaml.SafeLoader):
    """Scalars stay text, for their fields to read. YAML 1.1 would turn 1:30:00, 010, 1.10 and no into other things."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Aliases can make a loop, or a small file that expands without end. Only those of plain values are taken."""
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias and isinstance(node, yaml.CollectionNode):
            raise yaml.MarkedYAMLError(problem="aliases of maps and lists are not supported")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_settings(text: str, base: Path, changes: Iterable[Change] = (), below: Iterable[Change] = ()) -> Settings:
    """Relative paths in the text start at `base`. What the text and the changes leave unset comes from `below`."""
    try:
        return Settings.model_validate(_merged(_tree(below), _tree([*read_changes(text, base), *changes])))
    except ValidationError as error:
        raise HpkError("; ".join(_explain(problem) for problem in error.errors())) from error


def read_changes(text: str, base: Path) -> list[Change]:
    return list(flatten((), Settings, _load(text), base))


def _merged(lower: Any, upper: Any) -> Any:
    """Maps are merged key by key. A list is one value."""
    if isinstance(lower, dict) and isinstance(upper, dict):
        return {key: value for key, value in lower.items() if key not in upper} | {
            key: _merged(lower.get(key), value) for key, value in upper.items()
        }
    return upper


def _tree(changes: Iterable[Change]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*parents, name), value in changes:
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
            if not isinstance(branch, dict):
                raise HpkError(f"{'.'.join(parents)} should be a map, not {branch!r}")
        if value is None:
            branch.pop(name, None)
        else:
            branch[name] = dict(value) if isinstance(value, dict) else value
    return tree


def parse_assignment(assignment: str, base: Path) -> list[Change]:
    """What `--set KEY=VALUE` asks for."""
    dotted, equals, text = assignment.partition("=")
    if not equals:
        raise HpkError(f"--set takes KEY=VALUE, not {assignment!r}")
    path, annotation = resolve(dotted)
    text = text.strip()
    value: Any = text
    if set(choices(annotation)) - {types.NoneType} not in ({str}, {Path}):
        try:
            value = _load(text)
        except HpkError as error:
            raise HpkError(f"{'.'.join(path)}: {error}") from error
    elif text in ("", "null") or text[0] in "'\"|>":  # other text is meant as typed, with its colons, hashes and lines
        with contextlib.suppress(HpkError):
            value = _load(text)
    return list(flatten(path, annotation, value, base))


def rewrite(text: str, changes: Iterable[Change]) -> str:
    from ruamel.yaml import YAML  # slow to import, and few runs need it

    editor = YAML()
    editor.preserve_quotes, editor.width = True, 4096
    document = editor.load(text)
    output = io.StringIO()
    if document is None:  # the editor drops the comments of an empty document
        document = {}
        output.writelines(f"{line}\n" for line in text.splitlines() if line.lstrip().startswith("#"))
    for path, value in changes:
        _place(document, path, _unquoted(value), Settings)
    editor.dump(document, output)
    return output.getvalue()


def _place(mapping: dict[Any, Any], path: Key, value: Any, annotation: Any) -> None:
    """Write under the user's own spelling of the key, if the file has one."""
    spellings = {key: resolve(str(key), annotation) for key in mapping}
    for key, (parts, _) in spellings.items():
        if len(parts) > len(path) and parts[: len(path)] == path:
            del mapping[key]  # an entry of a map that is being replaced
    matches = [key for key, (parts, _) in spellings.items() if parts == path[: len(parts)]]
    key = matches[-1] if matches else path[0]
    parts, kind = spellings.get(key) or resolve(key, annotation)
    if parts != path:
        mapping[key] = mapping.get(key) or {}
        _place(mapping[key], path[len(parts) :], value, kind)
    elif value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _unquoted(value: Any) -> Any:
    """Spare numbers and booleans the quotes that text would get."""
    if value in ("true", "false"):
        return value == "true"
    return int(value) if isinstance(value, str) and re.fullmatch(r"0|[1-9][0-9]{0,17}", value) else value


def _load(text: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cures = "".join(f"; {cure}" for letter, cure in _INVISIBLE.items() if letter in text)
        raise HpkError(f"not valid YAML{line}: {error.problem}{cures}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise HpkError(f"not valid YAML: {error}") from error


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if not re.search(r"\w\[", str(part)))
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    hint = {"tuple_type": "a list, like [a, b]", "list_type": "a list, like [a, b]", "dict_type": "a map, like {a: b}"}
    message = f"should be {hint[problem['type']]}" if problem["type"] in hint else problem["msg"].removeprefix("Input ")
    return f"{key}: {message} (found {problem['input']!r:.80})"


def all_fields(model: type[BaseModel] = Settings, prefix: Key = ()) -> Iterator[tuple[Key, FieldInfo]]:
    for name, field in model.model_fields.items():
        if section := model_of(field.annotation):
            yield from all_fields(section, (*prefix, name))
        else:
            yield (*prefix, name), field


def choices(annotation: Any) -> list[Any]:
    """The types that a value may have, with unions and annotations taken apart."""
    if get_origin(annotation) is Annotated:
        return choices(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [choice for argument in get_args(annotation) for choice in choices(argument)]
    return [annotation]


def model_of(annotation: Any) -> type[BaseModel] | None:
    return next((kind for kind in choices(annotation) if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def resolve(dotted: str, annotation: Any = Settings, prefix: Key = ()) -> tuple[Key, Any]:
    """The path and the type of a key. All that follows the name of a map is one key of that map, dots and all."""
    if model := model_of(annotation):
        word, dot, rest = dotted.partition(".")
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        for name, field in fields.items():
            if _fold(name) == _fold(word):
                path = (*prefix, name)
                return resolve(rest, field.annotation, path) if dot else (path, field.annotation)
        raise _unknown(prefix, dotted, list(fields))
    if (entry := _entry_type(annotation)) and dotted.strip():
        return (*prefix, dotted.strip()), entry
    raise _unknown(prefix, dotted, [])


def flatten(path: Key, annotation: Any, value: Any, base: Path) -> Iterator[tuple[Key, Any]]:
    """Each single setting in a value. Relative paths start at `base`."""
    if not model_of(annotation):
        yield path, _clean(path, annotation, value, base)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(*resolve(str(key), annotation, path), item, base)
    elif value is not None:
        example = ".".join(next(all_fields(model_of(annotation) or Settings, path))[0])
        raise HpkError(f"{'.'.join(path) or 'the top level'} holds keys such as {example}, not the value {value!r}")


def _clean(path: Key, annotation: Any, value: Any, base: Path) -> Any:
    kinds = choices(annotation)
    if isinstance(value, dict) and model_of(annotation):
        fields = [(resolve(str(key), annotation, path), item) for key, item in value.items()]
        return {key[-1]: _clean(key, kind, item, base) for (key, kind), item in fields}
    if isinstance(value, dict) and _entry_type(annotation) is Path:
        return {str(key).strip(): _clean((*path, str(key)), Path, item, base) for key, item in value.items()}
    if isinstance(value, dict):
        return {str(key).strip(): "" if item is None else item for key, item in value.items()}
    if isinstance(value, list):
        item_type = next((get_args(kind)[0] for kind in kinds if get_origin(kind) in (tuple, list)), Any)
        return [_clean(path, item_type, item, base) for item in value]
    if not isinstance(value, str):
        return value
    value = value.strip()
    for word in (word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)):
        if str(word).lower() in (value.lower(), _SWITCHES.get(value.lower())):
            return word
    if Path in kinds and str not in kinds:
        return _absolute(path, value, base) if value else None
    return value


def _absolute(path: Key, text: str, base: Path) -> str:
    expanded = os.path.expandvars(os.path.expanduser(text))
    if unset := re.search(r"^~[^/]*|\$\{?\w+\}?", expanded):
        raise HpkError(f"{'.'.join(path)}: {unset[0]} in {text!r} has no value here")
    return os.path.normpath(base / expanded)


def _entry_type(annotation: Any) -> Any:
    return next((get_args(kind)[1] for kind in choices(annotation) if get_origin(kind) is dict), None)


def _fold(word: str) -> str:
    return re.sub(r"[-_\s]", "", word).lower()


def _unknown(prefix: Key, dotted: str, siblings: list[str]) -> HpkError:
    typed = ".".join((*prefix, dotted.strip()))
    known = [".".join(key) for key, _ in all_fields()]
    if "." not in dotted:
        known += [".".join((*prefix, name)) for name in siblings]

    def likeness(key: str) -> float:
        pairs = (key, typed), (key.rpartition(".")[2], typed.rpartition(".")[2])  # a right name in a wrong section
        return sum(difflib.SequenceMatcher(None, _fold(one), _fold(other[:200])).ratio() for one, other in pairs)

    return HpkError(f"unknown setting {typed!r}; the nearest known one is {max(known, key=likeness)}")
