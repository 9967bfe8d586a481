"""Other people's general networks: ResNet, U-Net, DINOv2, VGG-16 and EfficientNet's blocks."""

import functools
import itertools
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolbox.tensors import double, halve, imagenet_normalize, resize_maps
from toolbox.weights import load_pretrained


class Residual(nn.Sequential):
    """Its layers, added to their input."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class BasicBlock(nn.Module):
    """ResNet's block: two convolutions, added to their input."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()  # empty, it is the identity
        if stride > 1 or inputs != outputs:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        change = F.relu(self.bn1(self.conv1(x)))
        change = self.bn2(self.conv2(change))
        return F.relu(change + self.downsample(x))


class ResNet(nn.Module):
    """ResNet-18 or -34 through its first `stages`: [B, inputs, H, W] to [B, width, H / s, W / s], s = 2^(stages + 1).

    With other than 3 input channels, the stem stays random when the weights are loaded.
    """

    BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}  # in each stage

    def __init__(self, depth: int = 18, inputs: int = 3, stages: int = 4, weights: str = "") -> None:
        super().__init__()
        self.width = 64  # of the output
        self.conv1 = nn.Conv2d(inputs, self.width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(self.width)
        self.layers = nn.Sequential()
        for stage, count in enumerate(self.BLOCKS[depth][:stages]):
            width = 64 * 2**stage
            blocks = nn.Sequential(BasicBlock(self.width, width, stride=2 if stage else 1))
            for _ in range(count - 1):
                blocks.append(BasicBlock(width, width))
            self.layers.append(blocks)
            self.width = width
        if weights:
            load_pretrained(self, weights, self.rename, skip=() if inputs == 3 else ("conv1.weight",))

    @staticmethod
    def rename(key: str) -> str:
        """timm's layer1.0.conv1.weight is our layers.0.0.conv1.weight."""
        part, _, rest = key.partition(".")
        if not part.startswith("layer"):
            return key
        stage = int(part.removeprefix("layer")) - 1
        return f"layers.{stage}.{rest}"

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        x = F.relu(self.bn1(self.conv1(x)))
        x = F.max_pool2d(x, 3, stride=2, padding=1)
        return self.layers(x)


def convolutions(*widths: int, norm: bool) -> nn.Sequential:
    """3x3 convolutions through these widths, each followed by a leaky ReLU."""
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1))
        if norm:
            layers.append(nn.BatchNorm2d(outputs))
        layers.append(nn.LeakyReLU(0.1, inplace=True))
    return layers


def conv_norm_relu(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    """RRIN's U-Net: [B, inputs, H, W] to [B, outputs, H, W], for any size.

    Each of `depth` levels has half the size and twice the width of the one above. On the way back up, each joins
    its own features again. `context` channels from another network may join at the bottom.
    """

    def __init__(self, inputs: int, outputs: int, depth: int, width: int, norm: bool = False, context: int = 0) -> None:
        super().__init__()
        widths = [min(width * 2**level, 512) for level in range(depth)]
        self.down = nn.ModuleList()
        for above, level in itertools.pairwise([inputs, *widths]):
            self.down.append(convolutions(above, level, level, norm=norm))
        self.bottom = convolutions(widths[-1] + context, widths[-1], norm=norm)
        self.narrow = nn.ModuleList()
        for level, below in itertools.pairwise(widths):
            self.narrow.append(nn.Conv2d(below, level, 3, padding=1))
        self.up = nn.ModuleList()
        for level in widths[:-1]:
            self.up.append(convolutions(2 * level, level, level, norm=norm))
        self.last = nn.Conv2d(width, outputs, 3, padding=1)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        skips = []
        for level, block in enumerate(self.down):
            x = block(halve(x) if level else x)
            skips.append(x)
        if context is not None:
            x = torch.cat([x, resize_maps(context, x.shape[2:])], 1)
        x = self.bottom(x)
        for level in reversed(range(len(self.up))):
            x = self.narrow[level](double(x, skips[level]))
            x = self.up[level](torch.cat([x, skips[level]], 1))
        return self.last(x)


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
        image = resize_maps(image, (self.PATCH * rows, self.PATCH * columns))
        tokens = self.tokens(imagenet_normalize(image), normed)
        return tokens[:, 1:].mT.unflatten(2, (rows, columns))


@functools.cache
def frozen_dino(weights: str, device: torch.device) -> Dino:
    """One for each process. It is no part of any model, so no checkpoint holds it."""
    with torch.random.fork_rng(devices=[]):  # building it must not change what a run draws
        return Dino("small", weights).to(device)


@functools.cache
def frozen_vgg(weights: str, device: torch.device) -> nn.Module:
    """VGG-16 up to conv4_3, before its ReLU. Like `frozen_dino`, it is in no checkpoint. Random without `weights`."""
    layers = nn.Sequential()
    widths = (3, 64, 64, 128, 128, 256, 256, 256, 512, 512, 512)
    with torch.random.fork_rng(devices=[]):
        for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            if index in (2, 4, 7):
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            layers.append(nn.Conv2d(inputs, outputs, 3, padding=1))
            layers.append(nn.ReLU(inplace=True))
    layers = layers[:-1].requires_grad_(False)
    if weights:
        load_pretrained(layers, weights, lambda key: key.removeprefix("features."))
    return layers.to(device)


class ConvNorm(nn.Module):
    """A convolution with TensorFlow's "same" padding, and BatchNorm with TensorFlow's constants."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> None:
        super().__init__()
        before = (kernel - stride) // 2
        self.padding = (before, kernel - stride - before) * 2  # a stride of 2 pads more at the far side
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.01)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(F.pad(x, self.padding) if any(self.padding) else x))


class MobileBlock(nn.Module):
    """EfficientNet's block: widen, filter each channel by itself, weigh the channels, and narrow again."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, expansion: int, drop_rate: float) -> None:
        super().__init__()
        wide = inputs * expansion
        self.expand = ConvNorm(inputs, wide) if expansion > 1 else None
        self.depthwise = ConvNorm(wide, wide, kernel, stride, groups=wide)
        self.squeeze = nn.Conv2d(wide, inputs // 4, 1)
        self.excite = nn.Conv2d(inputs // 4, wide, 1)
        self.project = ConvNorm(wide, outputs)
        self.has_skip = stride == 1 and inputs == outputs
        self.drop_rate = drop_rate

    def forward(self, x: Tensor) -> Tensor:
        branch = F.silu(self.expand(x)) if self.expand else x
        branch = F.silu(self.depthwise(branch))
        summary = F.silu(self.squeeze(branch.mean((2, 3), keepdim=True)))
        branch = self.project(branch * self.excite(summary).sigmoid())
        if not self.has_skip:
            return branch
        kept = F.dropout(x.new_ones(len(x), 1, 1, 1), self.drop_rate, self.training)  # the whole branch, by sample
        return x + kept * branch
