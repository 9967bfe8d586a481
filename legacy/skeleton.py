"""The skeleton of release 0.2: what its copies call, and the helpers that a script no longer has.

A function whose first parameter is `script` is bound to the script that it is asked of.
"""

import hashlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from configurator import ROOT, UserError
from legacy.releases import as_released, defaults_of
from toolbox.coco import write_panoptic_summaries
from toolbox.files import write_bytes
from toolbox.images import decode_upright, open_header
from toolbox.messages import is_first_rank, say
from toolbox.provenance import collect_sources, fingerprint_files
from toolbox.records import save_scores
from toolbox.runs import WEIGHTS, check_same_run
from toolbox.weights import adopt_weights

# ---- What data.py and models.py had


def read_sources(*names: str) -> dict[str, bytes]:
    return {Path(name).name: Path(name).read_bytes() for name in names}


def run_folder(runs: Path, cfg: Any, identity: list[str], sources: dict[str, bytes]) -> Path:
    """cfg.out_dir, or else <changed settings>-<hash of settings and source> under `runs`."""
    if cfg.out_dir:
        out = Path(cfg.out_dir, "debug" if cfg.debug else "")
    else:
        settings = {key: getattr(cfg, key) for key in identity}
        defaults = asdict(type(cfg)())
        changed = [f"{key}={Path(str(value)).name}" for key, value in settings.items() if value != defaults[key]]
        label = re.sub(r"[^\w=,.-]", "", ",".join(changed) or "defaults", flags=re.ASCII)
        digest = hashlib.sha256(repr((settings, list(sources.values()))).encode()).hexdigest()
        out = runs / f"{label[:80]}-{digest[:8]}"
    used = any((out / name).exists() for name in ("best.pt", "config.py", "metrics.jsonl", "source"))
    if used and not (out / "last.pt").exists():
        raise UserError(f"{out}: holds a run's files but no last.pt; choose another --out_dir")
    return out


def take_stock(cfg: Any, state: dict) -> dict:
    """The number of the data's files, and a hash of their names and sizes. Says so if a checkpoint saw others."""
    if not is_first_rank():
        return {}
    stock, _ = fingerprint_files(cfg, ["data", "val_data"])
    earlier = state.get("files", stock)
    if earlier != stock:
        say(
            f"the data has changed since step {state['step']} ({earlier['count']} files then, {stock['count']} now), "
            "so samples and scores will differ; another --out_dir starts afresh"
        )
    return stock


def checkpoint_path(name: str | Path, task: str) -> Path:
    """A released script cannot build a later network, so `pretrained` stays the checkpoint that came with it."""
    return as_released(WEIGHTS / f"{task}.pt", "0.2") if name == "pretrained" else Path(name)


def choose_checkpoint(runs: Path, cfg: Any, task: str) -> Path:
    """cfg.ckpt, or else the newest best.pt, or else the shipped checkpoint."""
    if cfg.ckpt:
        return checkpoint_path(cfg.ckpt, task)
    found = list(Path(cfg.out_dir).glob("best.pt") if cfg.out_dir else runs.glob("*/best.pt"))
    if found:
        return max(found, key=os.path.getmtime)
    shipped = checkpoint_path("pretrained", task)
    if cfg.out_dir or not shipped.exists():
        raise UserError(f"no best.pt in {cfg.out_dir or runs}; train first, or give --ckpt")
    return shipped


def announce_checkpoint(path: Path, state: dict, given: dict) -> None:
    shipped = checkpoint_path("pretrained", state["task"])
    if path == shipped:
        say(f"using the pretrained {path}")
        return
    say(f"using {path}, step {state['step']}")
    saw_only_built_in = not (state["config"].get("data") or state["config"].get("init_from"))
    if saw_only_built_in and shipped.exists() and not given.get("ckpt"):
        say("that run saw only built-in data; for real pictures, try --ckpt=pretrained")


def write_scores(folder: Path, items: list, rows: list[dict], facts: dict) -> None:
    save_scores(folder, items, rows, facts)
    if "segments_info" in rows[0]:  # a panoptic evaluation also leaves what predict does
        if (folder / "panoptic.json").exists():
            say(f"replacing the earlier {folder / 'panoptic.json'} and segments.csv")
        write_panoptic_summaries(folder, facts["categories"], rows)


def refuse_stray_parameters(objective: nn.Module, model: nn.Module) -> None:
    """Only the model is optimised and saved, so a trainable parameter elsewhere in the objective would be lost."""
    owned = set(model.parameters())
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad and parameter not in owned:
            raise UserError(f"Objective.{name} would not be trained or saved; add it to the model, or freeze it")


def open_image(path: Path) -> Any:
    """Decoded by Pillow, upright, and otherwise as stored."""
    with open_header(path) as image:
        return decode_upright(image)


def code_version(source: str) -> str:
    """A hash of the code that a function in the file `source` can reach."""
    return hashlib.sha256(repr(collect_sources(Path(source))).encode()).hexdigest()


def leaves(value: object) -> Iterator[object]:
    """What nested tuples and lists hold. Their lengths come too, so that (1, (2, 3)) differs from ((1, 2), 3)."""
    if isinstance(value, (tuple, list)):
        yield len(value)
        for part in value:
            yield from leaves(part)
    else:
        yield value


# ---- What a script had

SCRIPT_CONSTANTS: dict[str, Callable[[Any], object]] = {
    "RUNS": lambda script: script.run.runs,
    "SOURCES": lambda script: (
        script.__file__,
        *(str(ROOT / f"{name}.py") for name in ("models", "data", "configurator")),
    ),
    "SETTINGS": lambda script: list(asdict(script.Config())),
    "IDENTITY": lambda script: script.run.identity,
    "FORMER_DEFAULTS": lambda script: defaults_of(script.TASK, "0.1"),
}


def best_row(script: Any, history: list[dict]) -> dict:
    return script.run.best_row(history)


def read_share(script: Any, items: list, cfg: Any, facts: dict) -> Iterator[tuple]:
    return script.run.read_share(script.read_item, items, cfg, facts)


def check_validation(script: Any, items: list, cfg: Any, facts: dict) -> None:
    script.run.check_validation(script.read_item, items, cfg, facts)


def open_run(script: Any, cfg: Any, sources: dict[str, bytes]) -> tuple[Path, dict]:
    out = run_folder(script.run.runs, cfg, script.run.identity, sources)
    state = script.read_checkpoint(out / "last.pt") if (out / "last.pt").exists() else {}
    if state:
        check_same_run(out, cfg, script.run.identity, state)
    return out, state


def write_checkpoint(state: dict, paths: list[Path]) -> None:
    content = io.BytesIO()
    torch.save(state, content)
    for path in paths:
        write_bytes(path, content.getvalue())


def save(script: Any, state: dict, path: Path) -> None:
    script.gather(lambda: write_checkpoint(state, [path]) if script.RANK == 0 else None)


def rescue(script: Any, state: dict, out: Path, device: torch.device) -> None:
    if script.RANK == 0 or device.type == "cuda":
        write_checkpoint(state, [out / f"rank{script.RANK}.pt"])
        os.replace(out / f"rank{script.RANK}.pt", out / "last.pt")


def start_from(script: Any, model: nn.Module, path: Path) -> None:
    adopt_weights(model, script.read_checkpoint(path), path)


def settings_to_train(script: Any, given: dict) -> Any:
    return script.run.settings_to_train(given, sys.argv[1:])


def lock_and_train(script: Any, cfg: Any, device: torch.device) -> dict:
    return script.train(cfg, device)
