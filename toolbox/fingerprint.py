"""A hash of the loaded code that a function can reach, and of the values that this code names.

It follows what is in memory, so a replaced function counts, and a comment or an edit after the start does not.
"""

import contextlib
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import logging
import os
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeGuard

import numpy as np

from toolbox.messages import warn_once
from toolbox.provenance import is_library

_NO_EFFECT = ("toolbox.messages", "toolbox.cache")  # their state changes as a run goes on, and shapes no result


def file_version(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return f"{path} is missing"  # whoever reads it will say so
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def text_version(text: str) -> str:
    """A string may name a file, or a folder of weights."""
    for name in (text, f"{text}/model.safetensors"):
        if os.path.isfile(name):
            return file_version(Path(name))
    return repr(text)


@functools.cache
def _library_version(module: str) -> str:
    """Empty if the module is ours or the user's."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return sys.version
    if package in ("configurator", "data", "models", "toolbox", "legacy") or package.startswith(("train_", "__")):
        return ""  # even where they are installed as a package
    spec = sys.modules[package].__spec__ if package in sys.modules else importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return "" if package in sys.modules else "absent"
    return file_version(Path(spec.origin)) if is_library(Path(spec.origin)) else ""


def _is_ours(value: object) -> TypeGuard[ModuleType]:
    return isinstance(value, ModuleType) and not _library_version(value.__name__)


class Fingerprint:
    def __init__(self, root: object) -> None:
        self._hash = hashlib.sha256()
        self._seen: dict[int, object] = {}
        self._bindings: list[tuple[Any, str, object]] = []  # a namespace, a name, and what it stood for
        self._add(root)
        self.digest = self._hash.hexdigest()[:16]

    def is_current(self) -> bool:
        """False once a name that it followed has been assigned to."""
        return all(namespace.get(name) is value for namespace, name, value in self._bindings)

    def _note(self, *facts: object) -> None:
        self._hash.update(ascii(facts).encode())

    def _add(self, value: Any) -> None:
        if isinstance(value, (str, Path)):
            self._note(file_version(value) if isinstance(value, Path) else text_version(value))
        elif isinstance(value, (tuple, list, set, frozenset)):
            self._note(len(value))
            for part in sorted(value, key=repr) if isinstance(value, (set, frozenset)) else value:
                self._add(part)
        elif hasattr(type(value), "__array__"):  # its repr would leave out the middle
            array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
            self._note(array.shape, array.dtype)
            self._hash.update(array.tobytes())
        elif isinstance(value, (property, functools.cached_property)):
            self._add(value.fget if isinstance(value, property) else value.func)
        elif not (callable(value) or isinstance(value, dict) or hasattr(value, "__dict__")):
            self._note(value)
            if " at 0x" in repr(value).lower():
                warn_once(
                    f"the cache cannot look into a {type(value).__name__}, so no later run will reuse its samples"
                )
        elif id(value) not in self._seen and not isinstance(value, logging.Logger):
            self._seen[id(value)] = value
            self._add_object(value)

    def _add_object(self, value: Any) -> None:
        own = getattr(value, "__dict__", {})
        if isinstance(value, dict):
            self._add(list(value.items()))
        elif isinstance(value, ModuleType):
            self._note(value.__name__, _library_version(value.__name__))
        elif inspect.isfunction(value) and value.__globals__.get("__name__") in _NO_EFFECT:
            self._add(own.get("__wrapped__"))
        elif "__wrapped__" in own and not inspect.isfunction(value):  # functools.cache
            self._add(own["__wrapped__"])
        elif inspect.isfunction(value) and not _library_version(value.__globals__.get("__name__", "__")):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self._add([value.__defaults__, value.__kwdefaults__, cells])
            self._add_code(value.__code__, value.__globals__)
        elif isinstance(value, (staticmethod, classmethod)) or inspect.ismethod(value):
            self._add([value.__func__, getattr(value, "__self__", None)])
        elif isinstance(value, functools.partial):
            self._add([value.func, value.args, value.keywords])
        elif inspect.isclass(value) and not _library_version(value.__module__):
            self._add(value.__bases__)
            names = [name for name in own if callable(own[name]) or not name.endswith("__")]
            self._follow(own, [name for name in names if not name.startswith(("__annotate", "_abc_"))])
        elif inspect.isclass(value) or inspect.isroutine(value):  # a library's
            module = getattr(value, "__module__", None) or "builtins"
            self._note(getattr(value, "__qualname__", ""), _library_version(module))
            self._add(own.get("__wrapped__"))
        else:
            self._add([type(value), dict(own)])

    def _add_code(self, code: CodeType, namespace: dict) -> None:
        named = []  # the values of its globals, and the modules that it imports
        loaded = None  # by the instruction before, if that is a global
        for instruction in dis.get_instructions(code):
            operation = instruction.opname
            argument = instruction.argval
            self._note(operation)
            if instruction.opcode not in dis.hasconst:
                self._note(argument)
            elif isinstance(constant := code.co_consts[instruction.arg or 0], CodeType):
                self._add_code(constant, namespace)
            else:
                self._add(constant)

            if operation in ("LOAD_ATTR", "LOAD_METHOD") and _is_ours(loaded):
                self._add(getattr(loaded, argument, None))  # a moved name is not among the module's globals
            loaded = None
            if operation in ("LOAD_GLOBAL", "LOAD_NAME") and argument in namespace and argument != "__getattr__":
                self._follow(namespace, [argument])
                loaded = namespace[argument]
                named.append(loaded)
            if operation == "IMPORT_NAME":
                version = _library_version(argument) if argument else "absent"
                self._note(version)
                if not version:
                    named.append(importlib.import_module(argument))
                elif version == "absent" and namespace.get("__package__"):  # from .ops import blur
                    with contextlib.suppress(ImportError):
                        named.append(importlib.import_module(f".{argument}", namespace["__package__"]))

        modules = list(dict.fromkeys(filter(_is_ours, named)))
        for module in modules:  # the list grows: in nets.ops.blur, ops is one of nets' names
            names = [name for name in code.co_names if name in vars(module)]
            self._follow(vars(module), names)
            modules += [part for part in map(vars(module).get, names) if _is_ours(part) and part not in modules]

    def _follow(self, namespace: Any, names: list[str]) -> None:
        for name in names:
            self._bindings.append((namespace, name, namespace[name]))
            self._add(namespace[name])
