"""Published weights by name, and DINOv2 (Oquab et al., 2023), of which timm's form gives other features."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from configurator import UserError
from toolbox.formats.messages import warn_on_rank_0

_REVISIONS = {  # so that a change on the hub changes no result
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet34.tv_in1k": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}


def _fetch(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = _REVISIONS.get(name)
    known = try_to_load_from_cache(name, "model.safetensors", revision=revision)  # asks no server
    if isinstance(known, str):
        return Path(known)
    warn_on_rank_0(f"downloading {name}; on a machine without a network, HF_HUB_OFFLINE=1 makes this fail at once")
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


def load_pretrained(module: nn.Module, name: str, rename: Callable[[str], str] = str) -> None:
    """Fill all of `module` with pretrained weights. `rename` turns their keys into ours."""
    weights = {rename(key): value for key, value in read_pretrained(name).items()}
    for key, value in module.state_dict().items():
        if key not in weights or weights[key].shape != value.shape:
            raise UserError(f"{name}: these weights do not fit the model, at {key}")
        value.copy_(weights[key])


class DinoBlock(nn.Module):
    """A transformer block with a learned scale on each branch. Tokens [B, N, width] in and out."""

    HEAD_WIDTH = 64

    def __init__(self, width: int) -> None:
        super().__init__()
        # attention
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.dense = nn.Linear(width, width)
        # MLP
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        # how much of each branch is added
        self.scale1 = nn.Parameter(torch.ones(width))
        self.scale2 = nn.Parameter(torch.ones(width))

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.HEAD_WIDTH)).transpose(1, 2)  # [B, heads, N, HEAD_WIDTH]

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        query = self.split_heads(self.query(normed))
        key = self.split_heads(self.key(normed))
        value = self.split_heads(self.value(normed))
        attended = F.scaled_dot_product_attention(query, key, value)
        attended = attended.transpose(1, 2).flatten(2)  # [B, N, width]
        x = x + self.scale1 * self.dense(attended)

        hidden = F.gelu(self.fc1(self.norm2(x)))
        return x + self.scale2 * self.fc2(hidden)


class Dino(nn.Module):
    """DINOv2, frozen: an image [B, 3, H, W] to what each of its patches shows, [B, width, H / 14, W / 14].

    `tiny` is random, for tests and for trying things without a download.
    """

    SIZES = {"tiny": (64, 1), "small": (384, 12), "base": (768, 12)}  # width, blocks
    PATCH = 14  # pixels
    GRID = 37  # patches along a side of the learned position embeddings

    def __init__(self, size: str, weights: str = "") -> None:
        super().__init__()
        self.width, depth = self.SIZES[size]
        self.projection = nn.Conv2d(3, self.width, self.PATCH, stride=self.PATCH)
        self.layernorm = nn.LayerNorm(self.width, eps=1e-6)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, self.width))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + self.GRID**2, self.width))
        self.layer = nn.Sequential(*(DinoBlock(self.width) for _ in range(depth)))
        mean = torch.tensor([0.485, 0.456, 0.406])  # ImageNet's
        deviation = torch.tensor([0.229, 0.224, 0.225])
        self.mean = nn.Buffer(mean.view(3, 1, 1), persistent=False)
        self.deviation = nn.Buffer(deviation.view(3, 1, 1), persistent=False)
        self.requires_grad_(False)
        if weights:
            load_pretrained(self, weights, self.rename)

    @staticmethod
    def rename(key: str) -> str:
        """Our keys are Hugging Face's without their wrappers."""
        wrappers = r"^embeddings\.|patch_embeddings\.|encoder\.|attention\.|output\.|mlp\.|layer_|\.lambda1"
        return re.sub(wrappers, "", key)

    def embed(self, x: Tensor, by_size: bool = False) -> Tensor:
        """The first block's input. DINOv2 resizes its positions by a factor, and the ViT-Adapter `by_size`."""
        patches = self.projection(x)  # [B, width, rows, columns]
        positions = self.position_embeddings[:, 1:].mT.unflatten(2, (self.GRID, self.GRID))
        if by_size:
            positions = F.interpolate(positions, patches.shape[2:], mode="bicubic")
        elif patches.shape[2:] != positions.shape[2:]:
            scale = [(side + 0.1) / self.GRID for side in patches.shape[2:]]  # the 0.1 is DINOv2's own
            positions = F.interpolate(positions, scale_factor=scale, mode="bicubic")
        first = self.cls_token + self.position_embeddings[:, :1]
        rest = (patches + positions).flatten(2).mT  # [B, patches, width]
        return torch.cat([first.expand(len(x), -1, -1), rest], 1)

    def tokens(self, x: Tensor, normed: bool = True) -> Tensor:
        """[B, 1 + patches, width], the class token first. x is normalised, and its sides are multiples of 14."""
        tokens = self.layer(self.embed(x))
        return self.layernorm(tokens) if normed else tokens

    def forward(self, image: Tensor, normed: bool = True) -> Tensor:
        """With normed=False, the features are taken before the last LayerNorm."""
        rows = max(round(image.shape[2] / self.PATCH), 1)
        columns = max(round(image.shape[3] / self.PATCH), 1)
        image = F.interpolate(image, (self.PATCH * rows, self.PATCH * columns), mode="bilinear")
        tokens = self.tokens((image - self.mean) / self.deviation, normed)
        return tokens[:, 1:].mT.unflatten(2, (rows, columns))


@functools.cache
def frozen_dino(weights: str, device: torch.device) -> Dino:
    """One for each process. It is no part of any model, so no checkpoint holds it."""
    with torch.random.fork_rng(devices=[]):  # building it must not change what a run draws
        return Dino("small", weights).to(device)
