"""Prints a bundle, which `hpk.base.bundle` describes. It imports all that a compute node may, and packs what it got."""

import importlib
import marshal
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from types import CodeType

import hpk.base.bundle
from hpk.base.python import PACKAGE

# The standard library imports these only when it first needs them.
_LATE = ("concurrent.futures.thread", "encodings.ascii", "encodings.idna", "shutil")


def main() -> None:
    waiting = [*_node_modules(), *_LATE]
    compiled: dict[str, CodeType] = {}
    while waiting:
        for name in waiting:
            importlib.import_module(name)
        found = dict(_compile_imported(but=compiled))
        compiled |= found
        waiting = [name for module, code in found.items() if module.startswith("hpk.") for name in _named_in(code)]
    loader = marshal.dumps(compiled.pop(hpk.base.bundle.__name__))
    modules = {name: (code.co_filename, marshal.dumps(code)) for name, code in compiled.items()}
    for name, module in sys.modules.items():
        if isinstance(extension := getattr(module, "__loader__", None), ExtensionFileLoader) and extension.name == name:
            modules[name] = extension.path, b""
    sys.stdout.buffer.write(marshal.dumps((sys.implementation.cache_tag, loader, sys.version, modules)))


def _node_modules() -> Iterator[str]:
    for path in (PACKAGE / "agent").rglob("[!_.]*.py"):
        yield str(path.relative_to(PACKAGE.parent).with_suffix("")).replace(os.sep, ".")


def _compile_imported(but: dict[str, CodeType]) -> Iterator[tuple[str, CodeType]]:
    for name, module in list(sys.modules.items()):
        loader = getattr(module, "__loader__", None)
        if isinstance(loader, SourceFileLoader) and loader.name == name and name not in but:
            code = loader.get_code(name)
            assert code
            yield name, code


def _named_in(code: CodeType) -> Iterator[str]:
    """The modules of hpk that some code imports, also inside functions, or starts as processes."""
    yield from (name for name in code.co_names if name.startswith("hpk."))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_in(constant)
        elif "python_command" in code.co_names and isinstance(constant, str) and constant.startswith("hpk."):
            yield constant
