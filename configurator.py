"""Settings from presets and flags: script.py [config/preset.py ...] [--key=value ...]. Later ones win."""

import difflib
import inspect
import math
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

Count = Annotated[int, 1, math.inf]  # a type with its lowest and highest value; a plain int or float has no bounds
Whole = Annotated[int, 0, math.inf]
Amount = Annotated[float, 0, math.inf]
Share = Annotated[float, 0, 1]
Beta = Annotated[float, 0, 0.99999]
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class UserError(Exception):
    """A problem that the user can mend. It is shown as one line, without a traceback."""


def read_text(path: Path) -> str:
    """Text as editors and spreadsheets save it, with any line ending."""
    from charset_normalizer import from_bytes

    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise UserError(f"{path}: cannot be read as text; save it as UTF-8")
    return re.sub(r"\r+\n?", "\n", str(text))


def convert(text: str, kind: Any) -> Any:
    """The text as a value of that type, or else a ValueError."""
    parts = get_args(kind)
    if type(None) in parts:
        return None if text.lower() == "none" else convert(text, parts[0])
    if get_origin(kind) is tuple:
        words = re.findall(r"[^][(),' ]+", text)
        if ... not in parts and len(words) != len(parts):
            raise ValueError(f"expected {len(parts)} values with commas between")
        return tuple(convert(word, parts[0]) for word in words)
    if kind is bool or get_origin(kind) is Literal:
        choices = {str(choice).lower(): choice for choice in parts} or BOOLEANS
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return choices[text.lower()]
    if kind is str:
        return os.path.expanduser(text) if text.startswith("~/") else text  # shells leave --data=~/x alone
    kind, low, high = parts or (kind, -math.inf, math.inf)
    number = int(text) if text.isdecimal() else float(text)  # 1e3 is a whole number too
    if not low <= number <= high or number != kind(number):
        raise ValueError(f"expected {kind.__name__} from {low} to {high}")
    return kind(number)


def read_preset(name: str) -> dict[str, Any]:
    path = Path(name) if os.path.exists(name) else Path(__file__).parent / name  # installed presets lie beside us
    if not path.is_file():
        raise UserError(f"{name}: no such preset (settings are written --key=value)")
    values: dict[str, Any] = {}
    try:
        exec(read_text(path), {}, values)
    except Exception as error:  # it is Python, so it may raise anything
        raise UserError(f"{name}: {type(error).__name__}: {error}") from error
    return {key: value for key, value in values.items() if key[0] != "_" and not inspect.ismodule(value)}


def read_flag(flag: str, rest: list[str], kinds: dict) -> dict[str, str]:
    """--key=value, a bare --switch, or --key value, which takes its value off the front of `rest`."""
    key, equals, text = flag[2:].partition("=")
    key = key.replace("-", "_")
    following = rest[0] if rest else "--"
    if equals or key not in kinds:
        return {key: text}
    if kinds[key] is bool and following.lower() not in BOOLEANS:
        return {key: "true"}
    if following.startswith("--"):
        raise UserError(f"{flag} needs a value")
    return {key: rest.pop(0)}


def parse(config: type, argv: list[str]) -> dict[str, Any]:
    """The settings that `argv` gives, converted to the field types of the dataclass `config`."""
    if "--help" in argv or "-h" in argv:
        fields = re.findall(r"(?m)^    (?:#|\w+: ).*", inspect.getsource(config))
        print(sys.modules[config.__module__].__doc__, *fields, sep="\n")
        sys.exit()
    kinds = get_type_hints(config, include_extras=True)
    words = [word for word in argv if word != "--"]
    settings = {}
    while words:
        word = words.pop(0)
        values = read_flag(word, words, kinds) if word.startswith("--") else read_preset(word)
        for key, value in values.items():
            if key not in kinds:
                nearest = difflib.get_close_matches(key, kinds, n=1, cutoff=0)[0]
                raise UserError(f"{word}: unknown setting '{key}'; did you mean '{nearest}'?")
            try:
                settings[key] = convert(str(value), kinds[key])
            except (ValueError, OverflowError) as error:
                raise UserError(f"{word}: {key} cannot be {value!r}: {error}") from error
    return settings
