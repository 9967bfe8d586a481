"""The ViT-Adapter (Chen et al., 2023): a trained pyramid of maps that trades features with a frozen DINOv2.

Layers have the names that SPINO's weight files give them. `sizes` are the (rows, columns) of the levels in some tokens.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolbox.backbones.dino import Dino
from toolbox.tensors import constant, pixel_grid, resize_maps, sample, zeroed

_Sizes = list[tuple[int, ...]]
_layer_norm = functools.partial(nn.LayerNorm, eps=1e-6)


def conv_norm_relu(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _to_maps(tokens: Tensor, sizes: _Sizes) -> list[Tensor]:
    """[B, N, width] to a map [B, width, rows, columns] for each level."""
    levels = tokens.split([math.prod(size) for size in sizes], 1)
    return [level.mT.unflatten(2, size) for level, size in zip(levels, sizes)]


def _to_tokens(maps: list[Tensor]) -> Tensor:
    return torch.cat([level.flatten(2).mT for level in maps], 1)


def _cell_centres(sizes: _Sizes, like: Tensor) -> Tensor:
    """[N, 2]: where each token lies, as (x, y) in 0..1."""
    places = []
    for rows, columns in sizes:
        centres = pixel_grid(rows, columns, like).flatten(0, 1) + 0.5
        places.append(centres / constant([columns, rows], like))
    return torch.cat(places)


def _linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = zeroed(nn.Linear(inputs, outputs))
    nn.init.normal_(layer.weight, std=std)
    return layer


class _DeformableAttention(nn.Module):
    """Each head of a query reads a few points of each level of the source, near the query's own place."""

    POINTS = 4

    def __init__(self, width: int, levels: int) -> None:
        super().__init__()
        self.heads = math.gcd(width, 6)  # 6, but for the tiny DINOv2
        self.sampling_offsets = _linear(width, self.heads * levels * self.POINTS * 2, std=0)
        self.attention_weights = _linear(width, self.heads * levels * self.POINTS, std=0)
        self.value_proj = _linear(width, width, std=width**-0.5)  # Xavier's
        self.output_proj = _linear(width, width, std=width**-0.5)
        # Each head starts with its points in a row, in a direction of its own.
        angles = 2 * math.pi * torch.arange(self.heads) / self.heads
        directions = torch.stack([angles.cos(), angles.sin()], 1)  # [heads, 2]
        directions = F.normalize(directions, p=math.inf)
        distances = torch.arange(1, self.POINTS + 1)[:, None]
        rows = directions[:, None, None] * distances  # [heads, 1, points, 2]
        self.sampling_offsets.bias = nn.Parameter(rows.repeat(1, levels, 1, 1).flatten())

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2).flatten(0, 1)  # [B * heads, N, channels / heads]

    def forward(self, query: Tensor, places: Tensor, source: Tensor, sizes: _Sizes) -> Tensor:
        by_level = (len(sizes), self.POINTS)
        offsets = self.by_head(self.sampling_offsets(query))
        offsets = offsets.unflatten(2, (*by_level, 2))  # in cells
        weights = self.by_head(self.attention_weights(query))
        weights = weights.softmax(2).unflatten(2, by_level)
        source = self.by_head(self.value_proj(source))
        reads = []
        for level, values in enumerate(_to_maps(source, sizes)):
            own_place = places * constant(sizes[level][::-1], places) - 0.5  # [N, 2], in this level's cells
            points = own_place[:, None] + offsets[:, :, level]
            read = sample(values, points, "zeros")  # [B * heads, C, N, points]
            reads.append((read * weights[:, None, :, level]).sum(3))
        total = functools.reduce(torch.add, reads).unflatten(0, (-1, self.heads))  # [B, heads, C, N]
        return self.output_proj(total.flatten(1, 2).mT)


class _Exchange(nn.Module):
    """What the queries read from a source: the part that an injector and an extractor share."""

    def __init__(self, width: int, levels: int) -> None:
        super().__init__()
        self.query_norm = _layer_norm(width)
        self.feat_norm = _layer_norm(width)
        self.attn = _DeformableAttention(width, levels)

    def read(self, query: Tensor, query_sizes: _Sizes, source: Tensor, source_sizes: _Sizes) -> Tensor:
        places = _cell_centres(query_sizes, self.query_norm.weight)  # never in half precision
        return self.attn(self.query_norm(query), places, self.feat_norm(source), source_sizes)


class _Injector(_Exchange):
    """Adds the pyramid to the ViT's patches. It starts as no change."""

    def __init__(self, width: int) -> None:
        super().__init__(width, levels=3)
        self.gamma = nn.Parameter(torch.zeros(width))

    def forward(self, patches: Tensor, grid: _Sizes, pyramid: Tensor, sizes: _Sizes) -> Tensor:
        return patches + self.gamma * self.read(patches, grid, pyramid, sizes)


class _Extractor(_Exchange):
    """Adds the ViT's patches to the pyramid, and then mixes each token with its neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__(width, levels=1)
        hidden = width // 4
        depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.ffn_norm = _layer_norm(width)
        self.ffn = nn.ModuleDict()
        self.ffn["fc1"] = _linear(width, hidden)
        self.ffn["dwconv"] = nn.ModuleDict({"dwconv": depthwise})
        self.ffn["fc2"] = _linear(hidden, width)

    def forward(self, pyramid: Tensor, sizes: _Sizes, patches: Tensor, grid: _Sizes) -> Tensor:
        pyramid = pyramid + self.read(pyramid, sizes, patches, grid)
        hidden = self.ffn["fc1"](self.ffn_norm(pyramid))
        depthwise = self.ffn.get_submodule("dwconv.dwconv")
        mixed = _to_tokens([depthwise(level) for level in _to_maps(hidden, sizes)])
        return pyramid + self.ffn["fc2"](F.gelu(mixed))


class _Round(nn.Module):
    """Inject, run some of the ViT's blocks, and extract."""

    def __init__(self, width: int, extras: int) -> None:
        super().__init__()
        self.injector = _Injector(width)
        self.extractor = _Extractor(width)
        self.extra_extractors = nn.ModuleList(_Extractor(width) for _ in range(extras))

    def forward(self, blocks: nn.Module, tokens: Tensor, grid: _Sizes, pyramid: Tensor, sizes: _Sizes) -> tuple:
        patches = self.injector(tokens[:, 1:], grid, pyramid, sizes)
        tokens = blocks(torch.cat([tokens[:, :1], patches], 1))  # only the blocks see the class token
        for extractor in (self.extractor, *self.extra_extractors):
            pyramid = extractor(pyramid, sizes, tokens[:, 1:], grid)
        return tokens, pyramid


class ViTAdapter(nn.Module):
    """A `Dino` and a normalised image [B, 3, H, W] to four maps of its width, at strides 4, 8, 16 and 32.

    As published for sides that are multiples of 224. Any other image is resized, for the pyramid and the ViT apart.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        stem = conv_norm_relu(3, 64, stride=2)
        stem += conv_norm_relu(64, 64)
        stem += conv_norm_relu(64, 64)
        stem.append(nn.MaxPool2d(3, stride=2, padding=1))
        self.spm = nn.ModuleDict({"stem": stem})  # the spatial prior
        widths = (64, 128, 256, 256)
        for n, own in enumerate(widths, 1):
            if n > 1:
                self.spm[f"conv{n}"] = conv_norm_relu(widths[n - 2], own, stride=2)
            self.spm[f"fc{n}"] = nn.Conv2d(own, width, 1)
            self.add_module(f"norm{n}", nn.BatchNorm2d(width))
        self.level_embed = nn.Parameter(torch.randn(3, width))
        self.interactions = nn.ModuleList(_Round(width, extras) for extras in (0, 0, 0, 2))
        self.up = nn.ConvTranspose2d(width, width, 2, stride=2)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                fan_out = math.prod(layer.kernel_size) * layer.out_channels / layer.groups
                nn.init.normal_(zeroed(layer).weight, std=math.sqrt(2 / fan_out))

    def forward(self, dino: Dino, image: Tensor) -> list[Tensor]:
        # At least two cells a side at stride 32: BatchNorm cannot train on one value.
        cells = [max(round(side / 32), 2) for side in image.shape[2:]]
        x = resize_maps(image, (32 * cells[0], 32 * cells[1]))
        maps = []
        for n, name in enumerate(("stem", "conv2", "conv3", "conv4"), 1):
            x = self.spm[name](x)
            maps.append(self.spm[f"fc{n}"](x))
        finest, *maps = maps
        sizes = [level.shape[2:] for level in maps]
        marks = self.level_embed[..., None, None]
        pyramid = _to_tokens([level + mark for level, mark in zip(maps, marks)])

        grid = tuple(max(round(side / dino.PATCH), 1) for side in image.shape[2:])
        image = resize_maps(image, tuple(dino.PATCH * side for side in grid))
        tokens = dino.embed(image, by_size=True)
        depth = len(dino.layer)
        for n, interaction in enumerate(self.interactions):
            blocks = dino.layer[n * depth // 4 : (n + 1) * depth // 4]
            tokens, pyramid = interaction(blocks, tokens, [grid], pyramid, sizes)

        maps = _to_maps(pyramid, sizes)
        maps.insert(0, finest + self.up(maps[0]))
        return [getattr(self, f"norm{n}")(level) for n, level in enumerate(maps, 1)]
