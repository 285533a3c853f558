"""Imports modules from a bundle: the compiled code of all that runs on a compute node, in one file.

Each file that a process opens costs a shared filesystem several operations, and the agent has some 200 modules. A zip
file would not help, since Python opens it again for each of them. `hpk.agent.bundler` makes a bundle, with this module
at its head, and the command from `python.python_command` calls `install`. A module keeps its usual `__file__` and
`__path__`, so the files beside it are found, and so is any module that the bundle lacks.

This runs before anything can be imported cheaply, so it uses only what is built into the interpreter.
"""

import marshal
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import SourceFileLoader, spec_from_file_location

TYPE_CHECKING = False  # as in `typing`
if TYPE_CHECKING:
    from types import CodeType

Modules = dict[str, tuple[str, bytes]]  # for each name, its file's path and its code; an extension module has no code


class _Loader(SourceFileLoader):
    def __init__(self, name: str, bundle: str, modules: Modules) -> None:
        super().__init__(name, modules[name][0])
        self.bundle = bundle
        self._modules = modules

    def get_code(self, fullname: str) -> "CodeType | None":
        entry = self._modules.pop(fullname, None)  # It is needed once, and would otherwise stay in memory.
        return marshal.loads(entry[1]) if entry else super().get_code(fullname)


class _Finder:
    def __init__(self, bundle: str, modules: Modules) -> None:
        self._bundle, self._modules = bundle, modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file, code = self._modules[name]
        if not code:  # Knowing its path saves the search, which costs NFS an operation for each module.
            return spec_from_file_location(name, file)
        loader = _Loader(name, self._bundle, self._modules)
        return spec_from_file_location(name, file, loader=loader)


def install(bundle: str, version: str, modules: Modules) -> None:
    """`version` is that of the Python that made the bundle. A node with another build keeps its own library."""
    if version != sys.version:
        for name in [name for name in modules if name.partition(".")[0] != "hpk"]:
            del modules[name]
    sys.meta_path.insert(0, _Finder(bundle, modules))
