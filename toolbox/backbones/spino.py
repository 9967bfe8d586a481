"""The parts of SPINO's student (Kaeppeler et al., 2024): the ViT-Adapter (Chen et al., 2023) and two decoders.

Layers have the names that SPINO's weight files give them. `sizes` are the (rows, columns) of the levels in some tokens.
A decoder reads the adapter's four maps, the finest first, or DINOv2's one. It has its published size at a width of 16.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolbox.backbones.pretrained import Dino

_Sizes = list[tuple[int, ...]]
_bilinear = functools.partial(F.interpolate, mode="bilinear")


def _conv_norm_relu(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _to_maps(tokens: Tensor, sizes: _Sizes) -> list[Tensor]:
    """[B, N, width] to a map [B, width, rows, columns] for each level."""
    levels = tokens.split([math.prod(size) for size in sizes], 1)
    return [level.mT.unflatten(2, size) for level, size in zip(levels, sizes)]


def _to_tokens(maps: list[Tensor]) -> Tensor:
    return torch.cat([level.flatten(2).mT for level in maps], 1)


def _cell_centres(sizes: _Sizes, device: torch.device) -> Tensor:
    """[N, 2]: where each token lies, as (x, y) in 0..1."""
    levels = []
    for size in sizes:
        ys, xs = ((torch.arange(side, device=device) + 0.5) / side for side in size)
        levels.append(torch.cartesian_prod(ys, xs).flip(1))
    return torch.cat(levels)


def _linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.bias)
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
        x = x.unflatten(2, (self.heads, -1))  # [B, N, heads, channels / heads]
        return x.transpose(1, 2).flatten(0, 1)  # [B * heads, N, channels / heads]

    def forward(self, query: Tensor, places: Tensor, source: Tensor, sizes: _Sizes) -> Tensor:
        by_level = (len(sizes), self.POINTS)
        offsets = self.by_head(self.sampling_offsets(query))
        offsets = offsets.unflatten(2, (*by_level, 2))  # in cells
        weights = self.by_head(self.attention_weights(query))
        weights = weights.softmax(2).unflatten(2, by_level)
        source = self.by_head(self.value_proj(source))
        reads = []
        for level, values in enumerate(_to_maps(source, sizes)):
            rows, columns = sizes[level]
            dx, dy = offsets[:, :, level].float().unbind(3)  # each [B * heads, N, points]
            points = places[:, None] + torch.stack([dx / columns, dy / rows], 3)
            read = F.grid_sample(values.float(), 2 * points.nan_to_num() - 1, align_corners=False)  # 0 outside
            reads.append((read * weights[:, None, :, level]).sum(3))  # [B * heads, C, N]
        total = torch.stack(reads).sum(0).unflatten(0, (-1, self.heads))
        return self.output_proj(total.flatten(1, 2).mT)


class _Exchange(nn.Module):
    """What the queries read from a source: the part that an injector and an extractor share."""

    def __init__(self, width: int, levels: int) -> None:
        super().__init__()
        self.query_norm = nn.LayerNorm(width, eps=1e-6)
        self.feat_norm = nn.LayerNorm(width, eps=1e-6)
        self.attn = _DeformableAttention(width, levels)

    def read(self, query: Tensor, query_sizes: _Sizes, source: Tensor, source_sizes: _Sizes) -> Tensor:
        places = _cell_centres(query_sizes, query.device)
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
        self.ffn_norm = nn.LayerNorm(width, eps=1e-6)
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


class ViTAdapter(nn.Module):
    """A `Dino` and a normalised image [B, 3, H, W] to four maps of its width, at strides 4, 8, 16 and 32.

    As published for sides that are multiples of 224. Any other image is resized, for the pyramid and the ViT apart.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        stem = _conv_norm_relu(3, 64, stride=2)
        stem += _conv_norm_relu(64, 64)
        stem += _conv_norm_relu(64, 64)
        stem.append(nn.MaxPool2d(3, stride=2, padding=1))
        self.spm = nn.ModuleDict({"stem": stem})  # the spatial prior
        widths = (64, 128, 256, 256)
        for n, own in enumerate(widths, 1):
            if n > 1:
                self.spm[f"conv{n}"] = _conv_norm_relu(widths[n - 2], own, stride=2)
            self.spm[f"fc{n}"] = nn.Conv2d(own, width, 1)
            self.add_module(f"norm{n}", nn.BatchNorm2d(width))
        self.level_embed = nn.Parameter(torch.randn(3, width))
        self.interactions: Any = nn.ModuleList()
        for extras in (0, 0, 0, 2):
            parts = nn.ModuleDict({"injector": _Injector(width), "extractor": _Extractor(width)})
            parts["extra_extractors"] = nn.ModuleList(_Extractor(width) for _ in range(extras))
            self.interactions.append(parts)
        self.up = nn.ConvTranspose2d(width, width, 2, stride=2)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                fan_out = math.prod(layer.kernel_size) * layer.out_channels / layer.groups
                nn.init.normal_(layer.weight, std=math.sqrt(2 / fan_out))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, dino: Dino, image: Tensor) -> list[Tensor]:
        # At least two cells a side at stride 32: BatchNorm cannot train on one value.
        cells = [max(round(side / 32), 2) for side in image.shape[2:]]
        x = _bilinear(image, (32 * cells[0], 32 * cells[1]))
        maps = []
        for n, name in enumerate(("stem", "conv2", "conv3", "conv4"), 1):
            x = self.spm[name](x)
            maps.append(self.spm[f"fc{n}"](x))
        finest, *maps = maps
        sizes = [level.shape[2:] for level in maps]
        marks = self.level_embed[..., None, None]
        pyramid = _to_tokens([level + mark for level, mark in zip(maps, marks)])

        grid = tuple(max(round(side / dino.PATCH), 1) for side in image.shape[2:])
        tokens = dino.embed(_bilinear(image, [dino.PATCH * side for side in grid]), by_size=True)
        depth = len(dino.layer)
        for n, parts in enumerate(self.interactions):  # inject, run a quarter of the ViT's blocks, and extract
            patches = parts.injector(tokens[:, 1:], [grid], pyramid, sizes)
            blocks = dino.layer[n * depth // 4 : (n + 1) * depth // 4]
            tokens = blocks(torch.cat([tokens[:, :1], patches], 1))  # only the blocks see the class token
            for extractor in (parts.extractor, *parts.extra_extractors):
                pyramid = extractor(pyramid, sizes, tokens[:, 1:], [grid])

        maps = _to_maps(pyramid, sizes)
        maps.insert(0, finest + self.up(maps[0]))
        return [getattr(self, f"norm{n}")(level) for n, level in enumerate(maps, 1)]


def _conv_elu(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ELU(inplace=True))


def _separable(inputs: int, outputs: int) -> nn.Sequential:
    return _conv_norm_relu(inputs, inputs, 5, groups=inputs) + _conv_norm_relu(inputs, outputs, 1)


class SemanticDecoder(nn.Module):
    """Class logits at 16 times the size of the coarsest map. Stage 4 is the first, and stage 0 the last."""

    def __init__(self, features: int, classes: int, width: int, skips: bool) -> None:
        super().__init__()
        widths = [width * 2**stage for stage in range(5)]
        self.upconvs_0 = nn.ModuleList()
        self.upconvs_1 = nn.ModuleList()
        for stage, (own, below) in enumerate(zip(widths, [*widths[1:], features])):
            self.upconvs_0.append(_conv_elu(below, own))
            self.upconvs_1.append(_conv_elu(own + (features if skips and stage else 0), own))
        self.semconv_guda = nn.Conv2d(sum(widths[:4]), classes, 3, padding=1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = maps[-1]
        outputs = []
        for stage in reversed(range(5)):
            x = self.upconvs_0[stage](x)
            if stage < 4:
                x = F.interpolate(x, scale_factor=2)
            if len(maps) > 1 and stage:
                x = torch.cat([x, maps[stage - 1]], 1)
            x = self.upconvs_1[stage](x)
            outputs.append(x)
        last_four = [_bilinear(output, x.shape[2:]) for output in outputs[1:]]
        return self.semconv_guda(torch.cat(last_four, 1))


class InstanceDecoder(nn.Module):
    """Panoptic-DeepLab's: the heat map of centres, and the offsets (dy, dx) to them in the image's pixels."""

    def __init__(self, features: int, width: int, skips: bool) -> None:
        super().__init__()
        widths = (20 * width, 20 * width, 8 * width, 8 * width)
        self.decoder = nn.ModuleDict()
        self.decoder["conv"] = nn.Sequential(nn.Conv2d(features, widths[0], 1, bias=False))
        for stage, skip in enumerate((4 * width, 2 * width, width)):
            if skips:
                self.decoder[f"project_{stage}"] = _conv_norm_relu(features, skip, 1)
            self.decoder[f"fuse_{stage}"] = _separable(widths[stage] + (skip if skips else 0), widths[stage + 1])
        self.center_head = self.head(width, outputs=1)
        self.offset_head = self.head(width, outputs=2)

    @staticmethod
    def head(width: int, outputs: int) -> nn.Sequential:
        layers = nn.Sequential()
        layers.add_module("first_up", nn.UpsamplingBilinear2d(scale_factor=2))  # with corners aligned
        layers.add_module("depth_conv", _separable(8 * width, 2 * width))
        layers.add_module("second_up", nn.UpsamplingBilinear2d(scale_factor=2))
        layers.add_module("conv", nn.Conv2d(2 * width, outputs, 1))
        return layers

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        x = self.decoder["conv"](maps[-1])
        for stage in range(3):
            if len(maps) > 1 or stage:
                x = _bilinear(x, scale_factor=2)
            if len(maps) > 1:
                x = torch.cat([x, self.decoder[f"project_{stage}"](maps[2 - stage])], 1)
            x = self.decoder[f"fuse_{stage}"](x)
        return [self.center_head(x), self.offset_head(x)]
