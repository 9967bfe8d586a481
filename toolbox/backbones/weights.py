"""Filling a network with pretrained weights, by name."""

import re
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

from configurator import UserError
from toolbox.messages import say

_REVISIONS = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}  # what the shipped weights saw


def _fetch(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = _REVISIONS.get(name)
    known = try_to_load_from_cache(name, "model.safetensors", revision=revision)  # asks no server
    if isinstance(known, str):
        return Path(known)
    say(f"downloading {name}; on a machine without a network, HF_HUB_OFFLINE=1 makes this fail at once")
    return Path(hf_hub_download(name, "model.safetensors", revision=revision))


def read_pretrained(name: str) -> dict[str, Tensor]:
    """The tensors of a Hugging Face model, or of a local .safetensors file or its folder."""
    from safetensors.torch import load_file

    path = Path(name)
    try:
        if path.is_dir():
            path = path / "model.safetensors"
        elif not path.exists() and path.suffix != ".safetensors":
            path = _fetch(name)
        return load_file(path)
    except Exception as error:  # the hub client and the file reader raise many kinds
        raise UserError(
            f"{name}: cannot load these weights ({type(error).__name__}); without a network, copy the model's "
            "model.safetensors from huggingface.co and give its path as --weights"
        ) from error


def load_pretrained(module: nn.Module, name: str, rename: Callable[[str], str] = str, skip: tuple = ()) -> None:
    """Fill all of `module` but `skip` with pretrained weights. `rename` turns their keys into ours."""
    weights = {rename(key): value for key, value in read_pretrained(name).items()}
    for key, value in module.state_dict().items():
        if key in skip:
            continue
        if key not in weights or weights[key].shape != value.shape:
            raise UserError(f"{name}: these weights do not fit the model, at {key}")
        value.copy_(weights[key])


def rename_by(patterns: tuple[tuple[str, str], ...], key: str) -> str:
    for pattern, replacement in patterns:
        if re.search(pattern, key):
            return re.sub(pattern, replacement, key, count=1)
    return key
