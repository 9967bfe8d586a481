"""Settings from presets and flags: script.py [config/preset.py ...] [--key=value ...]. Later ones win."""

import codecs
import difflib
import functools
import importlib
import inspect
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

ROOT = Path(__file__).resolve().parent
RELEASE = "0.3"
Count = Annotated[int, 1, math.inf]  # a type with its lowest and highest value; a plain int or float has no bounds
Whole = Annotated[int, 0, math.inf]
Amount = Annotated[float, 0, math.inf]
Share = Annotated[float, 0, 1]
Beta = Annotated[float, 0, 0.99999]
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class UserError(Exception):
    """A problem that the user can mend. It is shown as one line, without a traceback."""


def read_text(path: Path) -> str:
    """Text as editors and spreadsheets save it: UTF-8 or UTF-16 with any line ending, or Windows-1252."""
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


def convert(value: object, kind: Any) -> Any:
    """A flag's text or a preset's value, as the field's type. ValueError says what was expected."""
    if NoneType in get_args(kind):  # such as float | None
        is_none = str(value).lower() in ("none", "")
        return None if is_none else convert(value, next(part for part in get_args(kind) if part is not NoneType))
    if get_origin(kind) is tuple:
        return to_tuple(value, get_args(kind))
    if get_origin(kind) is Literal:
        return to_choice(value, {str(option): option for option in get_args(kind)})
    if kind is bool:
        return to_choice(value, BOOLEANS)
    if kind is str:
        text = "" if value is None else str(value)
        return os.path.expanduser(text) if text.startswith("~/") else text  # shells leave --data=~/x alone
    if get_origin(kind) is Annotated:
        return to_number(value, *get_args(kind))
    return to_number(value, kind, -math.inf, math.inf)


def to_tuple(value: object, kinds: tuple) -> tuple:
    if not isinstance(value, (tuple, list)):
        parts = str(value).strip("()[]").split(",")
        value = [part.strip() for part in parts if part.strip()]
    if kinds[-1] is not ... and len(value) != len(kinds):
        raise ValueError(f"{len(kinds)} values with commas between")
    return tuple(convert(part, kinds[0]) for part in value)


def to_choice(value: object, choices: dict) -> object:
    """The exact spelling comes first; failing that, case does not matter."""
    if str(value) in choices:
        return choices[str(value)]
    for name, choice in choices.items():
        if name.lower() == str(value).lower():
            return choice
    raise ValueError("one of " + ", ".join(choices))


def to_number(value: object, kind: type, low: float, high: float) -> float:
    text = str(value)
    try:
        number = float(text)  # so that 1e3 is a whole number too
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high and number == kind(number)):
        noun = "a whole number" if kind is int else "a number"
        limit = "up" if high == math.inf else f"to {high}"
        raise ValueError(noun if low == -math.inf else f"{noun} from {low} {limit}")
    return kind(text) if text.isdecimal() else kind(number)  # a float would round a long integer


def read_preset(name: str, former: bool | str = False) -> dict[str, Any]:
    """`former` names an earlier release. A preset that has changed since is read as it was then."""
    path = Path(name)
    if not path.exists():
        path = ROOT / name  # installed presets lie beside us
    if former:
        path = ask_legacy("as_released", path, former) or path
    if not path.is_file():
        raise UserError(f"{name}: no such preset (settings are written --key=value)")
    values: dict[str, Any] = {}
    try:
        exec(compile(read_text(path), name, "exec"), {}, values)
    except Exception as error:
        raise UserError(f"{name}: {type(error).__name__}: {error}") from error
    return {key: value for key, value in values.items() if not key.startswith("_") and not inspect.ismodule(value)}


def read_flag(flag: str, rest: list[str], kinds: dict) -> dict[str, str]:
    """--key=value, a bare --switch, or --key value, which takes its value off the front of `rest`."""
    key, equals, text = flag.removeprefix("--").partition("=")
    key = key.replace("-", "_")
    if equals or key not in kinds:
        return {key: text}
    following = rest[0] if rest else "--"
    if kinds[key] is bool and following.lower() not in BOOLEANS:
        return {key: "true"}
    if following.startswith("--"):
        raise UserError(f"{flag} needs a value")
    return {key: rest.pop(0)}


def show_help(config: type) -> None:
    """The script's docstring, and the fields of its dataclass written as flags."""
    _decorator, _heading, fields = inspect.getsource(config).split("\n", 2)
    fields, _, _methods = fields.partition("\n    def ")
    print(sys.modules[config.__module__].__doc__)
    print(re.sub(r"(?m)^    (\w+): .*? = ", r"    --\1=", fields))


def parse(config: type, argv: list[str], former: bool | str = False) -> dict[str, Any]:
    """The settings that `argv` gives, converted by the field types of the dataclass `config`."""
    if "--help" in argv or "-h" in argv:
        show_help(config)
        sys.exit()
    kinds = get_type_hints(config, include_extras=True)
    former = former or ask_legacy("release_of_script", sys.modules[config.__module__])
    words = [word for word in argv if word != "--"]
    settings = {}
    while words:
        word = words.pop(0)
        values = read_flag(word, words, kinds) if word.startswith("--") else read_preset(word, former)
        for name, value in values.items():
            if name not in kinds:
                nearest = difflib.get_close_matches(name, kinds, n=1, cutoff=0)[0]
                raise UserError(f"{word}: unknown setting '{name}'; did you mean '{nearest}'?")
            try:
                settings[name] = convert(value, kinds[name])
            except ValueError as error:
                raise UserError(f"{word}: {name} must be {error}, not {value!r}") from error
    return settings


# ---- The one door to legacy/


def ask_legacy(question: str, *args: object) -> Any:
    """What that function of legacy/releases.py answers. None if the folder has been deleted."""
    if not (ROOT / "legacy/releases.py").exists():
        return None
    return getattr(importlib.import_module("legacy.releases"), question)(*args)


class _Forwarding(ModuleType):
    """Assigning to a name reaches the file that now holds it."""

    def __setattr__(self, name: str, value: object) -> None:
        if not ask_legacy("assign", vars(self), name, value):
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if not ask_legacy("unassign", vars(self), name):
            super().__delattr__(name)


def _look_up(namespace: dict, name: str) -> Any:
    found = ask_legacy("look_up", namespace, name)
    if not found:
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
    return found[0]


def moved_names(namespace: dict) -> Callable[[str], Any]:
    """The `__getattr__` of the module with these globals. It finds the names that now live in other files."""
    module = sys.modules.get(namespace["__name__"])
    if module and vars(module) is namespace:
        module.__class__ = _Forwarding
    return functools.partial(_look_up, namespace)
