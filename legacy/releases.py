"""How an earlier release's programs, presets and checkpoints are recognised, and where its names have gone.

Only `configurator.ask_legacy` calls into this file. A change that earlier releases must not see goes to one of four
places:

    a default, or a new setting    DEFAULTS["<last release>"] in legacy/<task>.py gets the old behaviour
    a preset                       its old text goes to config/<last release>/
    shipped weights                the old file goes to weights/<last release>/
    a name                         it is found in any file of toolbox/, predict/ or legacy/, or through RENAMED
"""

import functools
import importlib
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

from configurator import ROOT, read_text

RELEASES = ("0.1", "0.2")
SKELETON_MARKS = {  # functions that only that release's scripts define
    "0.2": ("lock_and_train", "settings_to_train"),
    "0.1": ("open_run", "start_records", "write_checkpoint"),
}
RUN_SETTINGS = {"mode", "ckpt", "debug", "input", "output", "device", "compile", "log_every", "keep_every", "seed"}
RENAMED = {
    "data": {
        "describe": "describe_folder",
        "project": "to_pixels",
        "splat": "spread_over_pixels",
        "PIECE": "PIECE_FRAMES",
    },
    "models": {
        "describe": "cells_in_view",
        "resize": "resize_maps",
        "survey": "assess_motion",
        "Survey": "Assessment",
        "PIECE": "PIECE_SIDE",
    },
    "train_harmonizer": {"ssim": "box_ssim"},
}
_SEARCH_CONSTANTS = {  # of models.py: now the fields of its SEARCH, in lower case
    *("STAGES", "MOST_LINKS", "FEWEST", "CHECKED_SIDE", "FINE_SIDE", "MANY_LINKS", "WHOLE_SIDE", "TILE", "BOX"),
    *("TILES", "FINER", "ALIKE", "DOUBTFUL", "PLAUSIBLE", "HOPELESS", "BLANK", "SURE", "LEAST_OVERLAP"),
}
_originals: dict[tuple[str, str], object] = {}  # of the moved names that have been assigned to

# ---- Which release


def release_of_script(script: ModuleType) -> str:
    """Empty for any program that is no copy of a released script."""
    for release, marks in SKELETON_MARKS.items():
        if all(mark in vars(script) for mark in marks):
            return release
    return ""


def release_of_checkpoint(state: dict) -> str:
    """Of one that names none. Release 0.2 noted whether 0.1 had begun the run."""
    return "0.1" if state.get("former_defaults", True) else "0.2"


def release_of_presets(argv: list[str]) -> str:
    """The first release, if a preset is a run's config.py without today's heading. It lacks only newer settings."""
    for path in map(Path, argv):
        if path.suffix == ".py" and path.is_file():
            text = read_text(path)
            if set(re.findall(r"(?m)^(\w+) = ", text)) >= RUN_SETTINGS and "a run of nanovision" not in text:
                return RELEASES[0]
    return ""


def _since(release: str | bool) -> tuple[str, ...]:
    release = RELEASES[0] if release is True else release
    return RELEASES[RELEASES.index(release) :] if release in RELEASES else ()


def as_released(path: Path, release: str | bool) -> Path:
    """A preset or shipped checkpoint as that release had it. Each is kept beside the last release that had it so."""
    kept = [path.parent / later / path.name for later in _since(release)]
    return next(filter(Path.is_file, kept), path)


def defaults_of(task: str, release: str) -> dict:
    """The settings whose default was another in that release, or which it lacked, with the behaviour that it had."""
    defaults: dict = {}
    if _since(release) and (ROOT / f"legacy/{task}.py").exists():
        for later in reversed(_since(release)):
            defaults |= importlib.import_module(f"legacy.{task}").DEFAULTS[later]
    return defaults


# ---- Moved names


@functools.cache
def _homes(task: str) -> tuple[str, ...]:
    """The modules that may hold a name, the likeliest first. A name that changed its behaviour is kept in legacy/."""
    paths = [path for folder in ("legacy", "toolbox", "predict") for path in sorted(ROOT.glob(f"{folder}/[a-z]*.py"))]
    names = [f"{path.parent.name}.{path.stem}" for path in paths if path.stem != "releases"]
    if not task:
        return (*names, "data", "models")
    own = [name for name in (f"legacy.{task}", f"predict.{task}") if name in names]
    return (*own, *names, "data", "models")


def _locate(namespace: dict, name: str) -> tuple[dict, str] | None:
    """The globals that hold a module's moved name, and the name that it has there."""
    if name.startswith("_"):
        return None
    if namespace["__name__"] == "models" and name in _SEARCH_CONSTANTS:
        return vars(namespace["SEARCH"]), name.lower()
    name = RENAMED.get(namespace["__name__"], {}).get(name, name)
    for module in _homes(namespace.get("TASK", "")):
        home = vars(importlib.import_module(module))
        if name in home:
            return home, name
    return None


def _public_names(namespace: dict) -> list[str]:
    """For `from data import *`."""
    homes = [vars(importlib.import_module(module)) for module in _homes(namespace.get("TASK", ""))]
    names = {name for home in [namespace, *homes] for name in home if not name.startswith("_")}
    if namespace["__name__"] == "models":
        names |= _SEARCH_CONSTANTS
    return sorted(names | RENAMED.get(namespace["__name__"], {}).keys())


def look_up(namespace: dict, name: str) -> list:
    """The value of a name that a module no longer holds, in a list. Empty if it is unknown."""
    if name == "__all__":
        return [_public_names(namespace)]
    if name.startswith("_"):
        return []
    script = SimpleNamespace(**namespace)
    constants = importlib.import_module("legacy.skeleton").SCRIPT_CONSTANTS
    if "TASK" in namespace and name in constants:
        return [constants[name](script)]
    place = _locate(namespace, name)
    if not place:
        return []
    home, name = place
    value = home[name]
    if inspect.isfunction(value) and value.__code__.co_varnames[:1] == ("script",):
        return [functools.partial(value, script)]
    return [value]


def _replace_everywhere(name: str, old: object, new: object) -> None:
    """Files import by name, so each has a reference of its own."""
    for module in _homes(""):
        namespace = vars(sys.modules[module]) if module in sys.modules else {}
        if name in namespace and namespace[name] is old:
            namespace[name] = new


def assign(namespace: dict, name: str, value: object) -> bool:
    """Make `module.name = value` do what it did when one file held it all. Returns whether the name had moved."""
    if name in namespace:
        if "TASK" not in namespace and not name.startswith("_"):
            _replace_everywhere(name, namespace[name], value)
        return False
    place = _locate(namespace, name)
    is_constant = name in importlib.import_module("legacy.skeleton").SCRIPT_CONSTANTS
    if "TASK" in namespace and (is_constant or (place and place[0]["__name__"] == "legacy.skeleton")):
        print(f"{namespace['__name__']}.{name} is no longer read by the script; see docs/upgrading.md", file=sys.stderr)
        return False
    if not place:
        return False
    home, new_name = place
    _originals.setdefault((namespace["__name__"], name), home[new_name])
    _replace_everywhere(new_name, home[new_name], value)
    home[new_name] = value
    return True


def unassign(namespace: dict, name: str) -> bool:
    """`del` undoes that, as unittest.mock expects."""
    key = (namespace["__name__"], name)
    return key in _originals and assign(namespace, name, _originals[key])
