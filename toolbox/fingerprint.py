"""A hash of the loaded code that a function can reach, and of the values that this code names.

It follows what is in memory, so a replaced function counts, and a comment or an edit after the start does not.
"""

import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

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


def _is_ours(value: object) -> bool:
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
            self._hash.update(np.asarray(value.detach().cpu() if hasattr(value, "detach") else value).tobytes())
        elif not (callable(value) or isinstance(value, dict) or hasattr(value, "__dict__")):
            self._note(value)
        elif id(value) not in self._seen:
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
            self._add([value.__bases__, getattr(value, "_field_defaults", None)])
            self._follow(own, [name for name in own if callable(own[name]) or not name.startswith("_")])
        elif inspect.isclass(value) or inspect.isroutine(value):  # a library's
            self._note(value.__qualname__, _library_version(getattr(value, "__module__", None) or "builtins"))
            self._add(own.get("__wrapped__"))
        else:
            self._add([type(value), dict(own), value.fget if isinstance(value, property) else None])

    def _add_code(self, code: CodeType, namespace: dict) -> None:
        namespaces = [namespace]
        loaded = None  # what the instruction before has loaded, if that is a global
        for instruction in dis.get_instructions(code):
            is_constant = instruction.opcode in dis.hasconst
            argument = code.co_consts[instruction.arg or 0] if is_constant else instruction.argval
            if isinstance(argument, CodeType):
                self._add_code(argument, namespace)
                continue
            self._note(instruction.opname)
            if is_constant:
                self._add(argument)
            else:
                self._note(argument)
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and _is_ours(loaded):
                self._add(getattr(loaded, argument, None))  # a moved name is not among the module's globals
            loaded = namespace.get(argument) if instruction.opname == "LOAD_GLOBAL" else None
            if instruction.opname == "IMPORT_NAME" and argument:
                self._note(_library_version(argument))
                if not _library_version(argument):
                    namespaces.append(vars(importlib.import_module(argument)))
        for scope in namespaces:  # the list grows: in data.read_image, the name is one of data's
            self._follow(scope, [name for name in code.co_names if name in scope and name != "__getattr__"])
            for value in map(scope.get, code.co_names):
                if _is_ours(value) and not any(vars(value) is known for known in namespaces):
                    namespaces.append(vars(value))

    def _follow(self, namespace: Any, names: list[str]) -> None:
        for name in names:
            self._bindings.append((namespace, name, namespace[name]))
            self._add(namespace[name])
