"""Settings from presets and flags: script.py [config/preset.py ...] [--key=value ...]. Later ones win."""

import codecs
import difflib
import inspect
import math
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

Count = Annotated[int, 1, math.inf]  # plain int and float settings run from 0 up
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


def convert(value: Any, kind: Any) -> Any:
    """A flag's text or a preset's value, as the field's type. ValueError says what was expected."""
    options = get_args(kind)
    if get_origin(kind) is tuple:
        if not isinstance(value, (tuple, list)):
            value = [part.strip() for part in str(value).strip("()[]").split(",") if part.strip()]
        if options[-1] is not ... and len(value) != len(options):
            raise ValueError(f"{len(options)} values with commas between")
        return tuple(convert(part, options[0]) for part in value)
    if kind is bool or get_origin(kind) is Literal:
        choices = BOOLEANS if kind is bool else {str(option): option for option in options}
        if str(value).lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return choices[str(value).lower()]
    if kind is str:
        text = "" if value is None else str(value)
        return os.path.expanduser(text) if text.startswith("~/") else text  # shells leave --data=~/x alone
    kind, low, high = options or (kind, 0, math.inf)
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high and number == kind(number)):
        raise ValueError(f"a {'whole ' * (kind is int)}number from {low} {'up' if high == math.inf else f'to {high}'}")
    return kind(value) if str(value).isdecimal() else kind(number)


def read_preset(name: str) -> dict[str, Any]:
    path = Path(name) if Path(name).exists() else Path(__file__).parent / name  # installed presets lie beside us
    if not path.is_file():
        raise UserError(f"{name}: no such preset (settings are written --key=value)")
    values: dict[str, Any] = {}
    try:
        exec(compile(read_text(path), name, "exec"), {}, values)
    except Exception as error:
        raise UserError(f"{name}: {type(error).__name__}: {error}") from error
    return {key: value for key, value in values.items() if not key.startswith("_") and not inspect.ismodule(value)}


def parse(config: type, argv: list[str]) -> dict[str, Any]:
    """The settings that `argv` gives, converted by the field types of the dataclass `config`."""
    if "--help" in argv or "-h" in argv:
        fields = re.sub(r"(?m)^    (\w+): .*? = ", r"    --\1=", inspect.getsource(config).split("\n", 2)[2])
        print(sys.modules[config.__module__].__doc__, fields, sep="\n")
        sys.exit()
    kinds, settings = get_type_hints(config, include_extras=True), {}
    words = [word for word in argv if word != "--"]
    while words:
        word = words.pop(0)
        if word.startswith("--"):
            key, equals, text = word[2:].partition("=")
            key, following = key.replace("-", "_"), words[0] if words else "--"
            if not equals and kinds.get(key) is bool:
                text = words.pop(0) if following.lower() in BOOLEANS else "true"
            elif not equals and key in kinds:
                if following.startswith("--"):
                    raise UserError(f"{word} needs a value")
                text = words.pop(0)
        for name, value in ({key: text} if word.startswith("--") else read_preset(word)).items():
            if name not in kinds:
                nearest = difflib.get_close_matches(name, kinds, n=1, cutoff=0)[0]
                raise UserError(f"{word}: unknown setting '{name}'; did you mean '{nearest}'?")
            try:
                settings[name] = convert(value, kinds[name])
            except ValueError as error:
                raise UserError(f"{word}: {name} must be {error}, not {value!r}") from error
    return settings
