"""Every network, what runs it on a picture of any size, and the loading of pretrained weights.

Images are float RGB [B, 3, H, W] in 0..1. Contents, each under a `# ----` banner:

    Shared blocks            conversions, resampling, the Muon optimiser, pretrained weights, ResNet, U-Net, DINOv2
    Harmonization            the colour filters, and the networks that give their arguments
    Homography               geometry, the matcher and its search, the published estimators
    Interpolation            warps and optical flow, the backbones, tiling
    Panoptic segmentation    teacher, student, and the step from their maps to instances
    Shape                    curves, and the networks that regress them or vote for them
"""

import functools
import heapq
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from configurator import UserError

T = TypeVar("T")
AnyModule = TypeVar("AnyModule", bound=nn.Module)


# ---- Shared blocks


def to_tensor(image: np.ndarray, device: torch.device) -> Tensor:
    """uint8 [H, W, C] to float [1, C, H, W]."""
    pixels = torch.tensor(np.ascontiguousarray(image), device=device)
    return to_float(pixels[None])


def to_float(images: Tensor) -> Tensor:
    """uint8 [..., H, W, C] to float [..., C, H, W]."""
    return images.movedim(-1, -3).contiguous() / 255


def to_image(image: Tensor) -> np.ndarray:
    """Float [1, 3 or 1, H, W] to uint8 [H, W, 3]."""
    levels = (image[0].detach().clamp(0, 1) * 255).round().byte()
    planes = levels.expand(3, -1, -1).cpu().numpy()
    return np.stack(list(planes), 2)  # plane by plane: a permuted copy is several times slower


def widen(value: object) -> object:
    """A half-precision tensor as float32. Anything else passes through."""
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value


def full_precision(function: Callable[..., T]) -> Callable[..., T]:
    """Keep geometry and colour arithmetic out of autocast: half precision costs pixels there, or gives NaN."""

    @functools.wraps(function)
    def wrapped(*args: object, **options: object) -> T:
        device = next(arg.device for arg in args if isinstance(arg, Tensor))
        widened = [widen(arg) for arg in args]
        with torch.autocast(device.type, enabled=False):
            return function(*widened, **options)

    return wrapped


def constant(values: float | Sequence | np.ndarray | Tensor, like: Tensor) -> Tensor:
    """Numbers as a tensor beside `like`, without waiting for its device."""
    return torch.as_tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """[B, C, H, W] to `size` (height, width), bilinearly and without antialiasing."""
    if x.shape[-2:] == size:
        return x
    return F.interpolate(x, size, mode="bilinear")


def halve(x: Tensor) -> Tensor:
    """The mean of each 2x2 block. An odd side is rounded up."""
    height, width = x.shape[2:]
    if height % 2 == 0 and width % 2 == 0 and not x.requires_grad:  # on a CPU, many times faster than pooling
        rows = x[..., ::2, :] + x[..., 1::2, :]
        return (rows[..., ::2] + rows[..., 1::2]) / 4
    if min(height, width) == 1:  # too thin to pool
        return resize(x, [math.ceil(height / 2), math.ceil(width / 2)])
    return F.avg_pool2d(x, 2, ceil_mode=True)


def double(x: Tensor, like: Tensor) -> Tensor:
    """The way back from `halve`, to the size of `like`."""
    height, width = like.shape[2:]
    return F.interpolate(x, scale_factor=2, mode="bilinear")[..., :height, :width]


@full_precision
def sample(image: Tensor, points: Tensor, padding: str = "border", mode: str = "bilinear") -> Tensor:
    """image [B, C, H, W] at points [B, h, w, 2], given as (x, y) with pixel centres on the integers."""
    height, width = image.shape[2:]
    grid = (2 * points.to(image.dtype) + 1) / constant([width, height], image) - 1  # -1..1 from edge to edge
    return F.grid_sample(image, grid.nan_to_num(), mode, padding, align_corners=False)


def jitter_colours(image: Tensor, amounts: Tensor) -> Tensor:
    """amounts [B, 4]: relative changes of brightness, contrast and saturation, and a turn of the hue."""
    brightness, contrast, saturation, hue = amounts.T[..., None, None, None]  # each [B, 1, 1, 1]
    grey = image.mean(1, keepdim=True)
    level = grey.mean((2, 3), keepdim=True)

    # The hue is a rotation of the colour about the grey axis.
    angle = 2 * math.pi * hue
    across = image.roll(1, 1) - image.roll(-1, 1)  # the cross product with (1, 1, 1)
    colour = angle.cos() * (image - grey) + angle.sin() * across / math.sqrt(3)

    deviation = grey - level + (1 + saturation) * colour
    image = level + (1 + contrast) * deviation
    return ((1 + brightness) * image).clamp(0, 1)


def imagenet_normalize(image: Tensor) -> Tensor:
    mean = constant([0.485, 0.456, 0.406], image).view(3, 1, 1)
    deviation = constant([0.229, 0.224, 0.225], image).view(3, 1, 1)
    return (image - mean) / deviation


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers through these widths, with ReLUs between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Linear(inputs, outputs))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers[:-1])


def zeroed(layer: AnyModule) -> AnyModule:
    """A last layer that starts as no correction."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def refuse_stray_parameters(objective: nn.Module, model: nn.Module) -> None:
    """Only the model is optimised and saved, so a trainable parameter elsewhere in the objective would be lost."""
    owned = set(model.parameters())
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad and parameter not in owned:
            raise UserError(f"Objective.{name} would not be trained or saved; add it to the model, or freeze it")


def copy_buffers(model: nn.Module) -> list[Tensor]:
    return [buffer.clone() for buffer in model.buffers()]


def restore_buffers(model: nn.Module, copies: list[Tensor]) -> None:
    """Undo what a failed step did to BatchNorm's statistics, which would never recover from a NaN."""
    for buffer, copy in zip(model.buffers(), copies):
        buffer.copy_(copy)


def newton_schulz(matrix: Tensor, rounds: int) -> Tensor:
    """A matrix with the same directions, and all its singular values near 1."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(rounds):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix  # Muon's published coefficients
    return matrix


class Muon(torch.optim.AdamW):
    """AdamW, but the last group steps along its orthogonalised momentum (Muon, by Jordan et al., 2024).

    Faint cues are then learnt about as soon as strong ones, so a small network needs far fewer steps. That group may
    set "rounds" of Newton-Schulz iteration, and "like_adamw", which makes its steps as long as AdamW's at one rate.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[-1]
        beta = group["betas"][0]
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))  # AdamW's loader wants a step
            state["step"] += 1
            state["momentum"].lerp_(weight.grad, 1 - beta)
            ahead = weight.grad.lerp(state["momentum"], beta).flatten(1)  # Nesterov's
            direction = newton_schulz(ahead, group.get("rounds", 5)).view_as(weight)
            scale = 0.2 * math.sqrt(max(ahead.shape)) if group.get("like_adamw") else 1
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(direction, alpha=scale * group["lr"])
            weight.grad = None  # so AdamW passes over it
        super().step()


def from_authors(loaded: dict) -> dict:
    """A published network's weight file as a checkpoint of ours. Anything else passes through."""
    return harmonizer_from_authors(loaded) or cain_from_authors(loaded) or loaded


def read_pretrained(name: str) -> dict[str, Tensor]:
    """The tensors of a Hugging Face model, or of a local .safetensors file or its folder."""
    from safetensors.torch import load_file

    path = Path(name)
    try:
        if path.is_dir():
            path = path / "model.safetensors"
        elif not path.exists() and path.suffix != ".safetensors":
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            known = try_to_load_from_cache(name, "model.safetensors")  # asks no server
            path = Path(known if isinstance(known, str) else hf_hub_download(name, "model.safetensors"))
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
            x = torch.cat([x, resize(context, x.shape[2:])], 1)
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

    def tokens(self, x: Tensor, normed: bool = True) -> Tensor:
        """[B, 1 + patches, width], the class token first. x is normalised, and its sides are multiples of 14."""
        patches = self.projection(x)  # [B, width, rows, columns]
        positions = self.position_embeddings[:, 1:].mT.unflatten(2, (self.GRID, self.GRID))
        if patches.shape[2:] != positions.shape[2:]:
            scale = [(side + 0.1) / self.GRID for side in patches.shape[2:]]  # the 0.1 is DINOv2's own
            positions = F.interpolate(positions, scale_factor=scale, mode="bicubic")
        first = self.cls_token + self.position_embeddings[:, :1]
        rest = (patches + positions).flatten(2).mT  # [B, patches, width]
        tokens = self.layer(torch.cat([first.expand(len(x), -1, -1), rest], 1))
        return self.layernorm(tokens) if normed else tokens

    def forward(self, image: Tensor, normed: bool = True) -> Tensor:
        """With normed=False, the features are taken before the last LayerNorm."""
        rows = max(round(image.shape[2] / self.PATCH), 1)
        columns = max(round(image.shape[3] / self.PATCH), 1)
        image = resize(image, (self.PATCH * rows, self.PATCH * columns))
        tokens = self.tokens(imagenet_normalize(image), normed)
        return tokens[:, 1:].mT.unflatten(2, (rows, columns))


# ---- Harmonization: white-box filters, and networks that read their arguments off a composite

FILTERS = ("temperature", "brightness", "contrast", "saturation", "highlight", "shadow")  # the published six
ALL_FILTERS = ("tint", *FILTERS)  # in the order in which they act
EPS = 1e-6


def filter_names(arguments: Tensor) -> tuple[str, ...]:
    """What the columns of arguments [B, 6 or 7] stand for. The published networks have no tint."""
    return ALL_FILTERS[-arguments.shape[1] :]


def temperature_gains(x: Tensor, mean: Tensor) -> Tensor:
    """The gain of each channel [B, 3, 1, 1] that warms (x > 0) or cools a frame whose colour is `mean`."""
    cool = torch.where(x < 0, -x, 0)  # unlike abs or relu, this pair has a slope at 0
    warm = torch.where(x < 0, 0, x)
    shifted = mean + torch.cat([cool, (cool + warm) / 2, warm], 1)
    to_grey_after = shifted.mean(1, keepdim=True) / (shifted + EPS)
    to_grey_before = mean.mean(1, keepdim=True) / (mean + EPS)
    return (1 + to_grey_after - to_grey_before).clamp(min=0.1)  # a strong tint would make a gain negative


def saturate(image: Tensor, x: Tensor) -> Tensor:
    """Move each pixel away from its own grey (x > 0), at most to full saturation, or towards it."""
    high = image.amax(1, keepdim=True)
    low = image.amin(1, keepdim=True)
    light = (high + low) / 2
    saturation = (high - low) / (2 * torch.minimum(light, 1 - light) + EPS)  # as in HSL
    gain = torch.where(x < 0, 1 + x, 1 / (torch.maximum(saturation, 1 - x) + EPS))
    return torch.lerp(light, image, gain)


def raise_to(image: Tensor, exponent: Tensor) -> Tensor:
    return ((image + 1e-9).log() * exponent).exp()  # faster than pow


@full_precision
def apply_filter(name: str, image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """One filter. x [B, 1, 1, 1] is in -1..1; mean [B, 3, 1, 1] is the colour of the whole frame that it acts on."""
    if name == "tint":  # towards magenta (x > 0) or green
        out = image * torch.cat([x / 4, -x / 2, x / 4], 1).exp()
    elif name == "temperature":
        out = image * temperature_gains(x, mean)
    elif name == "brightness":
        out = image * torch.where(x < 0, 1 + x, 1 / (1 - x + EPS))
    elif name == "contrast":
        gain = torch.where(x < 0, 1 + x, 1 / (1 - x * 254 / 255))
        pivot = mean.mean(1, keepdim=True)
        out = torch.addcmul((1 - gain) * pivot, image, gain)  # pivot + gain * (image - pivot)
    elif name == "saturation":
        out = saturate(image, x)
    elif name == "highlight":
        out = 1 - raise_to(1 - image, 1 + x)
    else:  # shadow
        out = raise_to(image, 1 - x)
    return out.clamp(0, 1)


def filter_stages(
    image: Tensor, arguments: Tensor, order: tuple[str, ...] | None = None, weight: Tensor | None = None
) -> list[Tensor]:
    """The whole frame before the first filter and after each one. arguments: [B, 6 or 7].

    Where `image` is a sample of the frame's pixels, `weight` [B, 1, H, W] is the share that each stands for.
    """
    names = filter_names(arguments)
    stages = [image]
    for name in order or names:
        x = arguments[:, names.index(name), None, None, None]
        mean = image.mean((2, 3), keepdim=True) if weight is None else (image * weight).sum((2, 3), keepdim=True)
        image = apply_filter(name, image, x, mean)
        stages.append(image)
    return stages


def colour_map(image: np.ndarray, arguments: Tensor) -> Callable[[Tensor], Tensor]:
    """The filters as one map from colour to colour, with their statistics frozen from `image`."""
    stride = max(min(image.shape[:2]) // 256, 1)  # a thumbnail's means are within a level of the image's
    thumbnail = to_tensor(image[stride // 2 :: stride, stride // 2 :: stride], arguments.device)
    means = [stage.mean((2, 3), keepdim=True) for stage in filter_stages(thumbnail, arguments)]

    def apply(colours: Tensor) -> Tensor:
        for name, x, mean in zip(filter_names(arguments), arguments.view(-1, 1, 1, 1, 1), means):
            colours = apply_filter(name, colours, x, mean)
        return colours

    return apply


def colour_cube(image: np.ndarray, arguments: Tensor, side: int = 33) -> np.ndarray:
    """That map on a lattice: [side, side, side, 3], indexed blue, green, red."""
    axis = torch.linspace(0, 1, side, device=arguments.device)
    blue, green, red = torch.meshgrid(axis, axis, axis, indexing="ij")
    lattice = torch.stack([red, green, blue])  # [3, side, side, side]
    apply = colour_map(image, arguments)
    colours = apply(lattice.view(1, 3, side, -1)).view_as(lattice)
    return colours.permute(1, 2, 3, 0).cpu().numpy()


def recolour(
    image: np.ndarray, mask: np.ndarray, apply: Callable[[Tensor], Tensor], device: torch.device
) -> np.ndarray:
    """Map the colours of an image of any size under its mask, in strips that fit the processor's cache."""
    result = image.copy()
    strip_pixels = 2**22 if device.type == "cuda" else 2**17
    rows = max(strip_pixels // image.shape[1], 1)
    for top in range(0, len(image), rows):
        columns = np.flatnonzero(mask[top : top + rows].any(0))
        if len(columns) == 0:
            continue
        strip = np.s_[top : top + rows, columns[0] : columns[-1] + 1]
        pixels = to_tensor(image[strip], device)
        alpha = to_tensor(mask[strip][..., None], device)
        result[strip] = to_image(torch.lerp(pixels, apply(pixels), alpha))
    return result


def harmonize(image: np.ndarray, mask: np.ndarray, arguments: Tensor) -> np.ndarray:
    """Filter an image of any size under its mask."""
    return recolour(image, mask, colour_map(image, arguments), arguments.device)


# What makes a composite of a photo: another camera, or another object's colours.
RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
GAMMA = 2.2  # pixel values are about light ** (1 / GAMMA)
CAMERA_SPREADS = {  # how far two cameras' pictures of one thing lie apart, as standard deviations
    "exposure": 0.7,  # stops
    "warmth": 0.22,  # log gain of red light, and of blue the other way; tungsten to daylight is about 0.45
    "green": 0.1,  # log gain of green light
    "gamma": 0.17,  # log of the tone curve's exponent
    "contrast": 0.3,  # of an S-curve
    "black": 0.02,  # flare, or crushed shadows
    "saturation": 0.15,  # log factor
}
CHANNEL_SPREAD = 0.25  # each channel's gamma and black level stray by this share of those spreads


def draw_camera(rng: np.random.Generator, severity: float) -> np.ndarray:
    """The settings [7, 3] of `change_camera`, for each channel."""
    settings = rng.standard_normal((len(CAMERA_SPREADS), 1)).repeat(3, 1)
    for name in ("gamma", "black"):
        settings[list(CAMERA_SPREADS).index(name)] += CHANNEL_SPREAD * rng.standard_normal(3)
    spreads = np.array(list(CAMERA_SPREADS.values()))[:, None]
    return (severity * spreads * settings).astype(np.float32)


def change_camera(image: Tensor, settings: Tensor) -> Tensor:
    """Colours [B, 3, H, W] as a camera with other settings [B, 7, 3] would have recorded them."""
    exposure, warmth, green, gamma, contrast, black, saturation = settings[..., None, None].unbind(1)
    red_to_blue, green_to_magenta = constant([[1, 0, -1], [-0.5, 1, -0.5]], image)[..., None, None]
    log_gain = math.log(2) * exposure + warmth * red_to_blue + green * green_to_magenta
    image = (image * (log_gain / GAMMA).exp()).clamp(max=1)
    image = raise_to(image, gamma.exp())
    image = image + contrast * image * (1 - image) * (2 * image - 1)
    image = image + black * (1 - image)
    return torch.lerp(image.mean(1, keepdim=True), image, saturation.exp()).clamp(0, 1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """[B, C, H, W] to [B, C, 1, 1]."""
    total = (values * mask).sum((2, 3), keepdim=True)
    area = mask.sum((2, 3), keepdim=True)
    return total / (area + 1e-6)


def colour_moments(image: Tensor, mask: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the deviation [B, 3, 1] of the colours under a mask, along the axes of basis [B, 3, 3]."""
    channels = (basis @ image.flatten(2)).view_as(image)
    mean = masked_mean(channels, mask)
    variance = masked_mean((channels - mean) ** 2, mask)
    return mean[..., 0], (variance[..., 0] + 1e-4).sqrt()


def transfer_colours(real: Tensor, mask: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Give the foreground the mean and deviation of the donor's, channel by channel, in RGB or YCbCr.

    `batch` holds donor and donor_mask (uint8), in_ycbcr, and a limit on the root mean square change.
    """
    in_ycbcr = batch["in_ycbcr"][:, None, None]
    identity = constant(np.eye(3), real)
    into = torch.where(in_ycbcr, constant(RGB_TO_YCBCR, real), identity)  # [B, 3, 3]
    back = torch.where(in_ycbcr, constant(np.linalg.inv(RGB_TO_YCBCR), real), identity)

    some = np.s_[..., ::2, ::2]  # statistics need only a quarter of the pixels
    mean, spread = colour_moments(real[some], mask[some], into)
    donor = to_float(batch["donor"])
    new_mean, new_spread = colour_moments(donor, to_float(batch["donor_mask"]), into)
    gain = (new_spread / spread).clamp(0.4, 2.5)
    matrix = back @ ((gain - 1) * into)  # [B, 3, 3]
    offset = back @ (new_mean - gain * mean)  # [B, 3, 1]
    change = (matrix @ real.flatten(2) + offset).view_as(real)

    size = masked_mean(change[some] ** 2, mask[some]).mean(1, keepdim=True).sqrt()  # [B, 1, 1, 1]
    share = (batch["limit"].view_as(size) / (size + 1e-6)).clamp(max=1)
    return (real + change * share).clamp(0, 1)


@full_precision
def pick_pixels(weight: Tensor, count: int) -> Tensor:
    """`count` pixels [B, count, 1, 2], spread evenly over the mass of `weight` [B, 1, H, W]."""
    mass = (weight.flatten(1).double() + 1e-9).cumsum(1)  # with no weight at all, every pixel counts alike
    steps = (torch.arange(count, device=weight.device) + 0.5) / count
    index = torch.searchsorted(mass, steps * mass[:, -1:])  # [B, count]
    width = weight.shape[3]
    return torch.stack([index % width, index // width], -1)[:, :, None].float()


def edge_lines(mask: Tensor, count: int, offsets: tuple[float, ...]) -> Tensor:
    """Points [B, count, offsets, 2] on short lines across the mask's edge. Positive offsets (pixels) lie inside."""
    padded = F.pad(mask, (1, 1, 1, 1), mode="replicate")
    across = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    down = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    slope = torch.cat([across, down], 1)  # [B, 2, H, W]
    edge = pick_pixels(slope.square().sum(1, keepdim=True), count)  # [B, count, 1, 2]

    around = edge + constant([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], edge)  # five pixels steady the direction
    normal = F.normalize(sample(slope, around).sum(3), dim=1)  # [B, 2, count]
    normal = normal.mT[:, :, None]  # [B, count, 1, 2]
    cover = sample(mask, edge)[:, 0, :, :, None]
    edge = edge + (0.5 - cover) * normal  # onto the mask's half-way line
    return edge + constant(offsets, edge)[:, None] * normal


def region_colours(image: Tensor, region: Tensor, count: int) -> Tensor:
    """Opponent colours [B, count, 3] of pixels spread evenly over a region."""
    pixels = sample(image, pick_pixels(region, count))  # [B, 3, count, 1]
    return SeamNet.opponent(pixels[..., 0])


class SetPool(nn.Module):
    """Describe a set of points [B, N, inputs] by weighted means of learned features [B, width]."""

    def __init__(self, inputs: int, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.points = mlp(inputs, width, width, width + heads)

    def forward(self, points: Tensor) -> Tensor:
        out = self.points(points)
        attention = out[..., : self.heads].softmax(1)  # [B, N, heads]
        values = out[..., self.heads :].unflatten(2, (self.heads, -1))  # [B, N, heads, width / heads]
        return (attention[..., None] * values).sum(1).flatten(1)


# A survey is what SurveyNet sees of a composite: rows of 4 colours from the object, and as many from its background.
# No colour mixes the two, so recolouring a photo's survey gives the survey of the recoloured photo.
LINES = slice(0, 128)  # each row leads away from one point of the mask's edge
SPOTS = slice(128, 192)  # each row is a small patch; together they cover the region evenly
LEVELS = slice(192, 196)  # the 16 quantiles of each channel
LINE_DEPTHS = (0.0, 1.0, 2.5, 6.0)  # pixels from the edge
SPOT_SHAPE = ((0.0, 0.0), (-1.0, -0.6), (1.0, -0.6), (0.0, 1.0))  # (x, y), in 64ths of the frame
QUANTILES = (0, 0.002, 0.01, 0.03, 0.08, 0.16, 0.28, 0.42, 0.58, 0.72, 0.84, 0.92, 0.97, 0.99, 0.998, 1)
DINO_SIZE = 168  # pixels: 12 x 12 patches


def split_layers(image: np.ndarray, mask: np.ndarray, size: int) -> Tensor:
    """The object and the background as RGBA [2, 4, size, size]. A soft edge blends them, so it is in neither."""
    low = int(mask.min())
    top = int(mask.max())
    margin = (top - low) / 10
    layers = []
    for region in (mask >= top - margin, mask < low + margin):  # a uniform mask leaves no background
        layer = data.resize(np.dstack([image, data.hard_mask(region)]), size, size)  # weights colours by their alpha
        layers.append(to_float(torch.tensor(layer * (layer[..., 3:] > 0))))  # no hidden colours
    return torch.stack(layers)


def layer_colours(layers: Tensor, points: Tensor, fallback: Tensor) -> Tensor:
    """The colours [2, 3, h, w] of each layer at its points [2, h, w, 2], or `fallback` where it is transparent."""
    colours, alpha = layers.split(3, 1)
    weighted, weight = sample(torch.cat([colours * alpha, alpha], 1), points).split(3, 1)
    return (weighted + 0.01 * fallback) / (weight + 0.01)


@functools.cache
def frozen_dino(weights: str, device: torch.device) -> Dino:
    """One for each process. It is no part of any model, so no checkpoint holds it."""
    with torch.random.fork_rng(devices=[]):  # building it must not change what a run draws
        return Dino("small", weights).to(device)


def ranked_grey(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Each pixel's rank in brightness (0..1) on its own side of the mask, which recolouring the object barely moves."""
    grey = data.resize(image, DINO_SIZE, DINO_SIZE).sum(2)
    inside = data.resize(mask, DINO_SIZE, DINO_SIZE) > mask.max() / 2
    ranks = np.zeros(grey.shape, np.float32)
    for region in (inside, ~inside):
        ordered = np.sort(grey[region])
        darker = np.searchsorted(ordered, grey[region], "left")
        not_brighter = np.searchsorted(ordered, grey[region], "right")
        ranks[region] = (darker + not_brighter) / (2 * max(len(ordered), 1))
    return ranks


def take_survey(
    image: np.ndarray, mask: np.ndarray, size: int, dino: Dino | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The survey of an image of any size, taken from a size x size copy. Index 0 is the object, and 1 the background.

    Returns uint8 colours [2, rows, 4, 3], the object's share of the frame, and DINOv2's features [2, spots, 384].
    """
    layers = split_layers(image, mask, size)
    rgb, alpha = layers.split(3, 1)
    cover = torch.tensor(data.resize(mask, size, size))[None, None] / max(int(mask.max()), 1)

    pixels = sample(rgb, pick_pixels(alpha**4, 2048)).sort(2).values  # [2, 3, 2048, 1]; faint pixels are noisy
    levels = pixels[:, :, [round(2047 * quantile) for quantile in QUANTILES]].view(2, 3, 4, 4)

    centres = pick_pixels(alpha, SPOTS.stop - SPOTS.start)  # [2, spots, 1, 2]
    spots = layer_colours(layers, centres + torch.tensor(SPOT_SHAPE) * size / 64, sample(rgb, centres))

    # From the far end to the edge, so that a point in a soft edge takes the colour of the next one.
    offsets = (*LINE_DEPTHS, *(-depth for depth in LINE_DEPTHS))
    points = torch.cat(edge_lines(cover, LINES.stop, offsets).chunk(2, 2))  # [2, lines, depths, 2]
    columns = [pixels.mean(2, keepdim=True)]
    for column in reversed(points.split(1, 2)):
        columns.insert(0, layer_colours(layers, column, columns[0]))
    lines = torch.cat(columns[:-1], 3)

    features = None
    if dino:
        grey = torch.tensor(ranked_grey(image, mask), device=dino.cls_token.device)
        grid = dino(grey.expand(1, 3, -1, -1)).cpu().expand(2, -1, -1, -1)  # [2, 384, 12, 12]
        cells = (centres + 0.5) * grid.shape[2] / size - 0.5
        features = sample(grid, cells)[..., 0].mT.half().contiguous().numpy()
    colours = torch.cat([lines, spots, levels], 2).permute(0, 2, 3, 1)
    return (255 * colours).round().byte().contiguous().numpy(), cover.mean().numpy(), features


def cut_edge(survey: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Nothing continues across the edge of a real cut-out. It meets another part of the background, perhaps softly."""
    survey = survey.copy()
    elsewhere = survey[1, LINES] if rng.random() < 0.5 else survey[1, SPOTS].repeat(2, axis=0)
    survey[1, LINES] = np.roll(elsewhere, rng.integers(20, 108), axis=0)
    feathered = rng.choice(4, p=(0.7, 0.1, 0.1, 0.1))  # this many points of a line lie in the soft edge
    survey[:, LINES, :feathered] = survey[:, LINES, feathered, None]
    return survey


def blur_edge(survey: Tensor, amounts: Tensor) -> Tensor:
    """Mix the two sides [B, 2, 3, rows, 4] next to the edge, as resampling and JPEG do. amounts: [B, 2]."""
    of_brightness, of_colour = amounts.T[..., None, None, None, None]
    lines = survey[:, :, :, LINES]
    other_side = (lines.flip(1) - lines) * constant([1, 0.3, 0, 0], lines)  # it fades with depth
    brightness = other_side.mean(2, keepdim=True)
    lines = lines + of_brightness * brightness + of_colour * (other_side - brightness)
    return torch.cat([lines.clamp(0, 1), survey[:, :, :, LINES.stop :]], 3)


class SurveyNet(nn.Module):
    """A survey to unbounded arguments [B, outputs]: colours [B, 2, 3, rows, 4], area [B], and perhaps features.

    Each kind of evidence is pooled by itself: steps in colour across the edge, where a surface or a blur continues;
    the object's patches beside the background's; and the black and white points of both. With DINOv2's features
    it also knows which colour each patch ought to have, such as skin's or grass's, and how sure that is.
    It sees no outline and no layout, so it has little to memorise in a small training set.
    """

    AXES = ((1 / 3, 1.5, -1.2), (1 / 3, 0.0, 2.4), (1 / 3, -1.5, -1.2))  # RGB to brightness, warmth and greenness

    def __init__(self, outputs: int, width: int = 64, features: int = 0) -> None:
        super().__init__()
        stops = 2 * len(LINE_DEPTHS)
        patch = 9  # the darkest, mean and brightest colour
        evidence = 2 * width + 2 * (width // 2) + 4
        self.lines = SetPool(3 * stops + 3 * (stops - 1), width)
        self.inside = SetPool(3 * patch, width)
        self.outside = SetPool(patch, width // 2)
        self.levels = mlp(2 * 6 * len(QUANTILES), width, width // 2)
        self.head = mlp(evidence, 2 * width, 2 * width, outputs)
        zeroed(self.head[-1])
        if features:
            self.expected = zeroed(nn.Linear(features, 3))  # one layer: more would learn the photos by heart
            self.knowledge = mlp(6, width, evidence)
            zeroed(self.knowledge[-1])  # so that a network trained without features can go on with them

    @full_precision
    def opponents(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Colours [..., 3] at about unit spread: as they are, and as logarithms, in which a gain is a shift."""
        axes = constant(self.AXES, rgb)
        return (rgb - 0.45) @ (3.5 * axes), ((rgb + 0.05).log() + 0.9) @ (1.5 * axes)

    def surprise(self, colours: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """How much warmer and greener each patch is than expected [B, 2, spots, 2], and the log of the precision."""
        _, logs = self.opponents(colours[:, :, :, SPOTS].mean(4).mT)
        expected, log_precision = self.expected(features / 8).float().split(2, 3)
        return logs[..., 1:] - expected, log_precision

    def forward(self, colours: Tensor, area: Tensor, features: Tensor | None = None) -> Tensor:
        rows = colours.movedim(2, 4)  # [B, 2, rows, 4, 3]

        across = torch.cat([rows[:, 1, LINES].flip(2), rows[:, 0, LINES]], 2)  # from outside to inside
        plain, logs = self.opponents(across)
        steps = 4 * logs.diff(dim=2)
        steps = steps / (1 + steps.abs()).sqrt()  # the small ones tell the most
        lines = torch.cat([plain.flatten(2), steps.flatten(2)], 2)  # [B, lines, inputs]

        spots = rows[:, :, SPOTS]
        plain, logs = self.opponents(torch.stack([spots.amin(3), spots.mean(3), spots.amax(3)], 3))
        own, around = logs.flatten(3).unbind(1)  # [B, spots, 9] each
        inside = [own, plain[:, 0].flatten(2), around.mean(1, keepdim=True).expand_as(own)]

        levels = torch.cat(self.opponents(rows[:, :, LEVELS]), 4).flatten(1)
        means = spots.mean((2, 3))  # [B, 2, 3]
        _, frame = self.opponents(means[:, 1].lerp(means[:, 0], area[:, None]))  # two filters depend on this colour

        pooled = [
            self.lines(lines),
            self.inside(torch.cat(inside, 2)),
            self.outside(around),
            self.levels(levels),
            frame,
            3 * area[:, None].sqrt() - 1.5,
        ]
        evidence = torch.cat(pooled, 1)
        if features is not None:
            surprise, log_precision = self.surprise(colours, features)
            cast = (log_precision.softmax(2) * surprise).sum(2)  # [B, 2, 2]: on each side, by the surest patches
            evidence = evidence + self.knowledge(torch.cat([2 * cast, log_precision.mean(2)], 2).flatten(1))
        return self.head(evidence) / 2


class SeamNet(nn.Module):
    """A composite [B, 3, H, W] and its mask [B, 1, H, W] to unbounded arguments [B, outputs].

    It reads the colours inside the mask, outside it, and along short lines across its edge.
    Wherever one surface continues across the edge, the step in colour there is the change to undo.
    The network never sees a whole object, so it has little to memorise in a small training set.
    """

    OFFSETS = (-6.0, -3.0, -1.8, -0.7, 0.7, 1.8, 3.0, 6.0)  # pixels along the edge's normal

    def __init__(self, outputs: int, width: int = 64, points: int = 192) -> None:
        super().__init__()
        self.points = points
        moments = 12  # deviation and mean of three channels, inside and outside
        stops = len(self.OFFSETS)
        line = 3 * stops + 3 * (stops - 1) + stops  # colours, the steps between them, and the mask
        self.seam = SetPool(line + moments, width)
        self.inside = SetPool(3, width // 2)
        self.outside = SetPool(3, width // 2)
        self.head = mlp(2 * width + moments, 2 * width, 2 * width, outputs)
        zeroed(self.head[-1])

    @staticmethod
    def opponent(rgb: Tensor) -> Tensor:
        """Brightness and two colour differences, each of about unit spread. [B, 3, ...] to [B, ..., 3]."""
        red, green, blue = rgb.unbind(1)
        brightness = (red + green + blue) * 1.3 - 1.8
        warmth = (red - blue) * 6
        greenness = (2 * green - red - blue) * 6
        return torch.stack([brightness, warmth, greenness], -1)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        inside = region_colours(image, mask, self.points)  # [B, points, 3]
        outside = region_colours(image, 1 - mask, self.points)
        moments = torch.cat([*torch.std_mean(inside, 1), *torch.std_mean(outside, 1)], 1)  # [B, 12]

        lines = edge_lines(mask, self.points, self.OFFSETS)
        colours = self.opponent(sample(image, lines))  # [B, points, offsets, 3]
        steps = 3 * colours.diff(dim=2)
        cover = sample(mask, lines)[:, 0] - 0.5  # [B, points, offsets]
        context = moments[:, None].expand(-1, self.points, -1)
        seam = torch.cat([colours.flatten(2), steps.flatten(2), cover, context], 2)

        pooled = [self.seam(seam), self.inside(inside), self.outside(outside), moments]
        return self.head(torch.cat(pooled, 1))


class CascadeNet(nn.Module):
    """A composite [B, 3, H, W] and its mask [B, 1, H, W] to unbounded arguments [B, outputs].

    ResNet-18, pooled inside and outside the mask, feeds Harmonizer's cascade regressor, in which each argument
    sees the state of the one before.
    """

    def __init__(self, outputs: int, weights: str = "", width: int = 160) -> None:
        super().__init__()
        self.encoder = ResNet(18, weights=weights)
        self.shared = nn.Linear(3 * 512, width)
        self.first = nn.Linear(3 * 512, width)
        self.colours = mlp(24, width, width)  # ImageNet taught the encoder to ignore the very casts that matter here
        self.links = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(outputs))
        self.heads = nn.ModuleList(zeroed(nn.Linear(width, 1)) for _ in range(outputs))

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        features = self.encoder(imagenet_normalize(image))  # [B, 512, H / 32, W / 32]

        # Colour statistics inside, outside, and on both sides of the edge.
        near = F.avg_pool2d(mask, 3, 1, 1, count_include_pad=False)
        moments: list[Tensor] = []
        for region in (mask, 1 - mask, mask * (1 - near), (1 - mask) * near):
            moments += torch.std_mean(region_colours(image, region, 256), 1)
        colours = self.colours(2 * torch.cat(moments, 1))

        cover = F.adaptive_avg_pool2d(mask, features.shape[2:])
        inside = (features * cover).sum((2, 3)) / (cover.sum((2, 3)) + 1e-3)
        outside = (features * (1 - cover)).sum((2, 3)) / ((1 - cover).sum((2, 3)) + 1e-3)
        pooled = torch.cat([inside, outside, inside - outside], 1)  # [B, 3 * 512]

        shared = self.shared(pooled / 4) + 4 * colours  # the factors let the few colours weigh as much as the rest
        state = self.first(pooled / 4)
        arguments = []
        for link, head in zip(self.links, self.heads):
            state = F.silu(link(torch.cat([shared, state], 1)))  # without an activation the cascade is one matrix
            arguments.append(head(state))
        return torch.cat(arguments, 1)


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


class PublishedHarmonizer(nn.Module):
    """Harmonizer's own network. A composite [B, 3, 256, 256] and its mask to six arguments [B, 6], before their clip.

    EfficientNet-B0, with one stem for the object and one for the background, feeds a cascade of linear layers.
    """

    STAGES = (  # blocks, kernel, first stride, expansion, output channels
        (1, 3, 1, 1, 16),
        (2, 3, 2, 6, 24),
        (2, 5, 2, 6, 40),
        (3, 3, 2, 6, 80),
        (3, 5, 1, 6, 112),
        (4, 5, 2, 6, 192),
        (1, 3, 1, 6, 320),
    )
    # Our name for each layer of timm's EfficientNet-B0, and of the authors' file. The first pattern that fits counts.
    TIMM_NAMES = (
        (r"^(blocks\.0\.0)\.bn1", r"\1.depthwise.norm"),  # the first block has no expansion, so its names differ
        (r"^(blocks\.0\.0)\.conv_pw", r"\1.project.conv"),
        (r"^(blocks\.0\.0)\.bn2", r"\1.project.norm"),
        (r"^conv_head", "top.conv"),
        (r"^bn2", "top.norm"),
        (r"conv_pwl", "project.conv"),
        (r"bn3", "project.norm"),
        (r"conv_pw", "expand.conv"),
        (r"bn1", "expand.norm"),
        (r"conv_dw", "depthwise.conv"),
        (r"bn2", "depthwise.norm"),
        (r"se\.conv_reduce", "squeeze"),
        (r"se\.conv_expand", "excite"),
    )
    AUTHORS_NAMES = (
        (r"^_conv_(fg|bg)", r"stem_\1.conv"),
        (r"^_bn_(fg|bg)", r"stem_\1.norm"),
        (r"^_conv_head", "top.conv"),
        (r"^_bn1", "top.norm"),
        (r"_(expand|depthwise|project)_conv", r"\1.conv"),
        (r"_bn0", "expand.norm"),
        (r"_bn1", "depthwise.norm"),
        (r"_bn2", "project.norm"),
        (r"_se_reduce", "squeeze"),
        (r"_se_expand", "excite"),
        (r"^regressor\.f", "shared"),
        (r"^regressor\.g", "first"),
        (r"^regressor\.headers\.(\d)\.0", r"links.\1"),
        (r"^regressor\.headers\.(\d)\.1", r"heads.\1"),
    )

    def __init__(self, weights: str = "") -> None:
        super().__init__()
        self.stem_fg = ConvNorm(4, 16, kernel=3, stride=2)
        self.stem_bg = ConvNorm(4, 16, kernel=3, stride=2)
        self.blocks = nn.Sequential()  # by stage, then by block
        inputs = 32
        built = 0
        for count, kernel, first_stride, expansion, outputs in self.STAGES:
            stage = nn.Sequential()
            for stride in [first_stride] + [1] * (count - 1):
                stage.append(MobileBlock(inputs, outputs, kernel, stride, expansion, drop_rate=0.2 * built / 16))
                inputs = outputs
                built += 1
            self.blocks.append(stage)
        self.top = ConvNorm(inputs, 1280)
        # the cascade: each argument sees the state of the one before
        self.shared = nn.Linear(1280, 160)
        self.first = nn.Linear(1280, 160)
        self.links = nn.ModuleList(nn.Linear(2 * 160, 160) for _ in FILTERS)
        self.heads = nn.ModuleList(nn.Linear(160, 1) for _ in FILTERS)
        if weights:
            fresh = tuple(key for key in self.state_dict() if not key.startswith(("blocks.", "top.")))
            load_pretrained(self, weights, functools.partial(rename_by, self.TIMM_NAMES), skip=fresh)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        foreground = self.stem_fg(torch.cat([image, mask], 1))
        background = self.stem_bg(torch.cat([image, 1 - mask], 1))
        x = F.silu(torch.cat([foreground, background], 1)).contiguous(memory_format=torch.channels_last)
        pooled = F.silu(self.top(self.blocks(x))).mean((2, 3))  # [B, 1280]

        shared = self.shared(pooled)
        state = self.first(pooled)
        arguments = []
        for link, head in zip(self.links, self.heads):
            state = link(torch.cat([shared, state], 1))
            arguments.append(head(state))
        return torch.cat(arguments, 1)


def rename_by(patterns: tuple[tuple[str, str], ...], key: str) -> str:
    for pattern, replacement in patterns:
        if re.search(pattern, key):
            return re.sub(pattern, replacement, key, count=1)
    return key


def harmonizer_from_authors(loaded: dict) -> dict | None:
    """The content of the authors' harmonizer.pth as a checkpoint of ours. None if it is something else."""
    if "backbone._conv_fg.weight" not in loaded:
        return None
    counts = [stage[0] for stage in PublishedHarmonizer.STAGES]
    blocks = [
        f"blocks.{stage}.{i}" for stage, count in enumerate(counts) for i in range(count)
    ]  # they number them 0..15
    weights = {}
    for key, value in loaded.items():
        name = re.sub(r"^_blocks\.(\d+)", lambda match: blocks[int(match[1])], key.removeprefix("backbone."))
        if not name.startswith("_fc."):  # ImageNet's classifier
            weights[rename_by(PublishedHarmonizer.AUTHORS_NAMES, name)] = value
    config = {"model": "efficientnet", "size": 256}
    return {"format": 1, "task": "harmonizer", "step": 0, "config": config, "facts": {}, "model": weights}


def shrink_as_published(image: np.ndarray, size: int) -> np.ndarray:
    """To size x size without antialiasing, which is what the authors' weights have seen."""
    planes = torch.tensor(np.atleast_3d(image))[None].permute(0, 3, 1, 2)
    small = F.interpolate(planes, (size, size), mode="bilinear")[0].permute(1, 2, 0)
    return small.numpy().reshape(size, size, *image.shape[2:])


# ---- Homography. Every estimator maps (fixed, moving) to estimates of H, such that fixed(x) = moving(H x)
# Points are (x, y) with pixel centres on the integers. Sizes are (height, width). Matrices are [B, 3, 3] float64.


def pixel_grid(height: int, width: int, like: Tensor) -> Tensor:
    """[height, width, 2]: each pixel's (x, y)."""
    xs = torch.arange(width, device=like.device, dtype=like.dtype)
    ys = torch.arange(height, device=like.device, dtype=like.dtype)
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


def cell_centres(maps: Tensor, stride: int) -> Tensor:
    """[1, N, 2]: the pixel at the middle of each cell of feature maps [B, C, rows, columns]."""
    return (pixel_grid(maps.shape[2], maps.shape[3], maps).view(1, -1, 2) + 0.5) * stride - 0.5


def within(points: Tensor, size: Sequence[int]) -> Tensor:
    """Which points [..., 2] lie in an image of that size."""
    last_pixel = constant(size[::-1], points) - 1
    return ((points > 0) & (points < last_pixel)).all(-1)


def corners_of(image: Tensor) -> Tensor:
    """[B, 4, 2], clockwise from the top left, at the width and height themselves as the papers have them."""
    height, width = image.shape[2:]
    corners = [[0, 0], [width, 0], [width, height], [0, height]]
    like = image.new_empty(0, dtype=torch.float64)
    return constant(corners, like).expand(len(image), 4, 2)


def project(H: Tensor, points: Tensor) -> Tensor:
    """H [B, 3, 3] applied to points [B or 1, N, 2]. In float64, which autocast and TF32 leave alone."""
    mapped = points.double() @ H[:, :, :2].mT + H[:, None, :, 2]  # [B, N, 3]
    depth = mapped[..., 2:]
    return mapped[..., :2] / torch.where(depth.abs() < 1e-8, 1e-8, depth)


def equations(x: Tensor, y: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """[B, 8, 2N]: each match from (x, y) to (u, v) gives two linear equations in the eight unknowns of H - I."""
    one = torch.ones_like(x)
    zero = torch.zeros_like(x)
    for_u = [x, y, one, zero, zero, zero, -u * x, -u * y]
    for_v = [zero, zero, zero, x, y, one, -v * x, -v * y]
    return torch.cat([torch.stack(for_u, 1), torch.stack(for_v, 1)], 2)


def fit_homography(
    points: Tensor, moved: Tensor, size: float, weight: Tensor | None = None, stiffness: float = 0.0
) -> Tensor:
    """Weighted least squares from points to moved, [B, N, 2] within about 0..size. Degenerate input stays finite.

    `weight` is [B, N], or [B, N, 2, 2] where a match is surer in one direction than in the other.
    `stiffness` holds the perspective back, so that a small cluster of points gives an affine map.
    """
    points, moved = torch.broadcast_tensors(points, moved)
    x, y = (2 * points.double() / size - 1).unbind(-1)  # in -1..1, where the equations are well conditioned
    u, v = (2 * moved.double() / size - 1).unbind(-1)

    rows = equations(x, y, u, v)  # [B, 8, 2N]
    if weight is None:
        weighted = rows
    elif weight.ndim == 2:
        weighted = rows * (weight / (weight.mean(1, keepdim=True) + 1e-12)).repeat(1, 2)[:, None]
    else:
        by_u, by_v = (weight / weight.mean((1, 2, 3), keepdim=True)).permute(2, 0, 3, 1).flatten(2)  # [B, 2N] each
        rows_u, rows_v = (half.repeat(1, 1, 2) for half in rows.chunk(2, 2))
        weighted = rows_u * by_u[:, None] + rows_v * by_v[:, None]
    ridge = constant([1e-9] * 6 + [1e-9 + stiffness] * 2, x).diag()  # pulls towards the identity
    normal_matrix = weighted @ rows.mT + ridge  # [B, 8, 8]
    shifts = torch.cat([u - x, v - y], 1)[..., None]  # [B, 2N, 1]
    solution, _ = torch.linalg.solve_ex(normal_matrix, weighted @ shifts)  # _ex: no wait for the device

    to_unit = constant([[2 / size, 0, -1], [0, 2 / size, -1], [0, 0, 1]], x)
    to_pixels = constant([[size / 2, 0, size / 2], [0, size / 2, size / 2], [0, 0, 1]], x)
    change = F.pad(solution[..., 0], (0, 1)).view(-1, 3, 3)
    return to_pixels @ (change @ to_unit + to_unit)


def warp(image: Tensor, H: Tensor, size: Sequence[int], padding: str = "zeros") -> Tensor:
    """The image of the given size whose pixel x shows image(H x)."""
    height, width = size
    xs = torch.arange(width, device=H.device)
    ys = torch.arange(height, device=H.device)[:, None]
    per_x, per_y, origin = H[..., None, None].unbind(2)
    mapped = per_x * xs + (per_y * ys + origin)  # [B, 3, height, width]: `project`, several times faster on a grid
    depth = mapped[:, 2:]
    points = mapped[:, :2] / torch.where(depth.abs() < 1e-8, 1e-8, depth)
    return sample(image.expand(len(H), -1, -1, -1), points.permute(0, 2, 3, 1), padding)


def standard_grey(image: Tensor) -> Tensor:
    """RGB [B, 3, H, W] to grey [B, 1, H, W], standardised by the mean and deviation that biHomE uses."""
    grey = 0.299 * image[:, :1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:]
    return (grey - 0.443) / 0.129


class Matches(NamedTuple):
    """One round of the matcher, in the frame of the fixed image, after the moving one was warped by `start`."""

    start: Tensor  # [B, 3, 3]
    stride: int  # pixels between cells
    cells: Tensor  # [1, N, 2] centres
    offsets: Tensor  # [B, N, 2] pixels
    log_scales: Tensor  # [B, N]: the offsets' expected error
    logits: Tensor  # [B, N, window * window]
    inside: Tensor  # [B, N]: does the moving image reach this cell?
    features: tuple[Tensor, ...] = ()  # of the fixed and of the warped image, [B, C, rows, columns]


class Estimate(NamedTuple):
    H: Tensor  # [B, 3, 3] float64
    points: Tensor  # [B, N, 2]: where a label supervises it
    moved: Tensor  # [B, N, 2]: where it sends those points
    matches: Matches | None = None


BLOCK = 8  # cells on a side of the blocks that `correlate` multiplies at once


def cut_blocks(maps: Tensor, side: int) -> Tensor:
    """[B, C, H, W] to [B * blocks, side * side, C]: squares of that side, one every BLOCK cells."""
    squares = maps.unfold(2, side, BLOCK).unfold(3, side, BLOCK)  # [B, C, rows, columns, side, side]
    return squares.permute(0, 2, 3, 4, 5, 1).reshape(-1, side * side, maps.shape[1])


def square_indices(side: int, row_length: int, device: torch.device) -> Tensor:
    """[side * side]: the flat indices of the top left square of a wider array."""
    steps = torch.arange(side, device=device)
    return (steps[:, None] * row_length + steps).flatten()


@full_precision
def correlate(fixed: Tensor, moving: Tensor, radius: int) -> Tensor:
    """[B, H, W, window * window] dot products with each shift of `moving`, y outer. A matrix product per block."""
    batch, _, height, width = fixed.shape
    right = -width % BLOCK  # padding to whole blocks
    bottom = -height % BLOCK
    reach = BLOCK + 2 * radius  # side of what a block's cells can see
    around = cut_blocks(F.pad(moving, (radius, radius + right, radius, radius + bottom)), reach)
    blocks = cut_blocks(F.pad(fixed, (0, right, 0, bottom)), BLOCK)
    products = blocks @ around.mT  # [B * blocks, BLOCK * BLOCK, reach * reach]

    # Of all that its block sees, each cell keeps its own window.
    origins = square_indices(BLOCK, reach, fixed.device)
    window = square_indices(2 * radius + 1, reach, fixed.device)
    windows = products.gather(2, (origins[:, None] + window).expand(len(products), -1, -1))
    windows = windows.view(batch, (height + bottom) // BLOCK, (width + right) // BLOCK, BLOCK, BLOCK, -1)
    windows = windows.transpose(2, 3).reshape(batch, height + bottom, width + right, -1)
    return windows[:, :height, :width]


class InstanceNorm(nn.GroupNorm):
    """One group for each channel. On a CPU its backward pass is up to eight times slower with the channels last."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.contiguous() if x.requires_grad else x)


def feature_layer(inputs: int, outputs: int, stride: int = 1, deep: bool = True) -> nn.Sequential:
    kernel = 2 + stride  # 4 at stride 2, so that a cell is centred on its pixels
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False),
        InstanceNorm(outputs) if deep else nn.GroupNorm(outputs, outputs),  # a run of `matcher` keeps its rounding
        nn.ReLU(inplace=True),
    )


def offset_head(radius: int, hidden: int) -> nn.Sequential:
    """Reads a cell's correlations, their expected shift and whether it is seen. Gives a correction and a log scale."""
    return nn.Sequential(
        nn.Conv2d((2 * radius + 1) ** 2 + 3, hidden, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(hidden, hidden, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(hidden, hidden, 3, padding=2, dilation=2),
        nn.ReLU(inplace=True),
        zeroed(nn.Conv2d(hidden, 3, 1)),
    )


def fit_matches(found: Matches, size: int) -> Tensor:
    """The H that explains a round's matches, with two Cauchy reweightings to leave the wrong ones out."""
    moved = found.cells + found.offsets
    variance = (2 * found.log_scales).exp()
    seen = found.inside + 1e-3  # never all zero
    weight = seen / variance
    for _ in range(2):
        with torch.no_grad():
            fitted = project(fit_homography(found.cells, moved, size, weight), found.cells)
            miss = (fitted - moved).square().sum(2)
        weight = seen / (variance + miss / 2)
    return fit_homography(found.cells, moved, size, weight)


class Matcher(nn.Module):
    """Two images [B, 3, H, W] to one estimate of H for each round.

    A round warps the moving image by the H so far, correlates learned features of both within a small window, and fits
    H to the matches by weighted least squares. Only the features, and the trust in each match, are learned.
    """

    RADII = {8: 5, 4: 2}  # cells searched at each stride
    SHARPNESS = 15  # turns cosine similarities into logits

    def __init__(self, width: int = 32, deep: bool = False) -> None:
        super().__init__()
        layer = functools.partial(feature_layer, deep=deep)
        self.to_4 = nn.Sequential(
            layer(3, width // 2, stride=2),
            layer(width // 2, width, stride=2),
            layer(width, width),
        )
        self.to_8 = nn.Sequential(
            layer(width, 2 * width, stride=2),
            layer(2 * width, 2 * width),
        )
        self.context = nn.ModuleList()  # residual; with them a cell sees 78 pixels across, without them 46
        if deep:
            self.context.append(layer(2 * width, 2 * width))
            self.context.append(layer(2 * width, 2 * width))
        self.outputs = nn.ModuleDict()  # by stride
        self.outputs["4"] = nn.Conv2d(width, width, 1)
        self.outputs["8"] = nn.Conv2d(2 * width, 2 * width, 1)
        self.heads = nn.ModuleDict()
        self.heads["4"] = offset_head(self.RADII[4], width)
        self.heads["8"] = offset_head(self.RADII[8], 3 * width // 2)

    def encode(self, image: Tensor, *strides: int) -> dict[int, Tensor]:
        """Unit-length features by stride, blind to the order of the colour channels and to gain and offset."""
        high = image.amax(1)
        low = image.amin(1)
        median = image.sum(1) - high - low
        x = torch.stack([high, median, low], -1)  # [B, H, W, 3]
        x = F.layer_norm(x, x.shape[1:], eps=1e-4)
        maps = {4: self.to_4(x.permute(0, 3, 1, 2))}  # channels last
        if 8 in strides:
            maps[8] = self.to_8(maps[4])
            for layer in self.context:
                maps[8] = maps[8] + layer(maps[8])
        features = {}
        for stride in set(strides):
            raw = self.outputs[str(stride)](maps[stride])
            if self.context:
                raw = raw - raw.mean((2, 3), keepdim=True)  # what all cells share tells none apart
            features[stride] = F.normalize(raw.float(), dim=1)
        return features

    def match(self, fixed: Tensor, warped: Tensor, start: Tensor, limits: Sequence[int], stride: int) -> Matches:
        """Find each cell of the features `fixed` in `warped`: an image of size `limits`, seen through `start`."""
        return self.compare(fixed, self.encode(warped, stride)[stride], start, limits, stride)

    def compare(self, fixed: Tensor, moving: Tensor, start: Tensor, limits: Sequence[int], stride: int) -> Matches:
        """The same, given the features of both."""
        radius = self.RADII[stride]
        height, width = fixed.shape[2:]
        cells = cell_centres(fixed, stride)
        inside = within(project(start, cells), limits).float()
        seen = inside.view(-1, height, width, 1)

        moving = moving * seen.permute(0, 3, 1, 2)
        similarity = correlate(fixed, moving, radius)  # [B, height, width, window * window]
        shifts = pixel_grid(2 * radius + 1, 2 * radius + 1, fixed).view(-1, 2) - radius
        chances = (self.SHARPNESS * similarity).softmax(3)
        expected = full_precision(torch.matmul)(chances, shifts)  # [B, height, width, 2], in cells

        evidence = torch.cat([similarity, expected / radius, seen], 3).permute(0, 3, 1, 2)
        out = self.heads[str(stride)](evidence).float().flatten(2).mT  # [B, N, 3]
        offsets = stride * (expected.flatten(1, 2) + out[..., :2])
        log_scales = 5 * (out[..., 2] / 2).tanh()  # within -5..5
        logits = self.SHARPNESS * similarity.flatten(1, 2)
        return Matches(start, stride, cells, offsets, log_scales, logits, inside, (fixed, moving))

    def iterate(
        self, fixed: Tensor, look: Callable[[Tensor], Tensor], limits: Sequence[int], H: Tensor, strides: tuple
    ) -> list[Estimate]:
        """Improve H once for each stride. look(H) is the moving image, of size `limits`, warped by H."""
        features = self.encode(fixed, *strides)
        size = max(fixed.shape[2:])
        corners = corners_of(fixed)
        estimates = []
        for stride in strides:
            start = H.detach()  # each round learns on its own
            found = self.match(features[stride], look(start), start, limits, stride)
            change = fit_matches(found, size)
            tame = (project(change, corners) - corners).abs().amax((1, 2)) < size  # a wild fit is worse than none
            H = torch.where(tame[:, None, None], start @ change, start)
            estimates.append(Estimate(H, corners, project(H, corners), found))
        return estimates

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        identity = torch.eye(3, dtype=torch.float64, device=fixed.device).expand(len(fixed), 3, 3)
        strides = (8, 8, 4) if self.training else (8, 8, 8, 8, 4, 4, 4, 4)
        look = functools.partial(warp, moving, size=fixed.shape[2:], padding="border")
        return self.iterate(fixed, look, moving.shape[2:], identity, strides)


def stretch(source: Sequence[int], target: Sequence[int], device: torch.device) -> Tensor:
    """[1, 3, 3] from the pixels of a `source` (height, width) to those of a `target` that shows the same."""
    x = target[1] / source[1]
    y = target[0] / source[0]
    return torch.tensor([[[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]]], dtype=torch.float64, device=device)


class Pyramid:
    """An image that can be looked at through any homography, blurred to suit the scale."""

    def __init__(self, image: np.ndarray, device: torch.device) -> None:
        self.image = image  # uint8 [H, W, C]
        self.size = image.shape[:2]
        self.device = device
        self.levels = {0: image}  # made when needed; each has half the pixels of the one before

    def level(self, number: int) -> np.ndarray:
        if number not in self.levels:
            height, width = (math.ceil(side / 2 ** (number / 2)) for side in self.size)
            finer = self.level((number - 1) // 4 * 4)
            self.levels[number] = data.resize(finer, height, width)
        return self.levels[number]

    def look(self, matrices: Tensor, size: tuple[int, int], padding: str = "border") -> Tensor:
        """[B, C, height, width]: views whose pixel x shows image(H x)."""
        height, width = size
        corners = np.array([[0, width, width, 0], [0, 0, height, height], [1, 1, 1, 1]])
        views = []
        for H in matrices.cpu().numpy():
            depths = H[2] @ corners
            area = abs(np.linalg.det(H)) / max(abs(depths.mean()) ** 3, 1e-30)  # of the view's middle pixel
            image = self.level(int(math.log2(np.nan_to_num(area).clip(1, 1e8))))
            H = stretch(self.size, image.shape[:2], torch.device("cpu"))[0].numpy() @ H
            if (depths * depths[0] > 0).all():  # only what the view shows becomes floats: a photo may be huge
                xs, ys = H[:2] @ corners / depths
                left, right = np.clip([xs.min() - 1, xs.max() + 1], 0, image.shape[1] - 1).astype(int)
                top, bottom = np.clip([ys.min() - 1, ys.max() + 1], 0, image.shape[0] - 1).astype(int)
                image = image[top : bottom + 1, left : right + 1]
                H = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]]) @ H
            views.append(warp(to_tensor(image, self.device), constant(H[None], matrices), size, padding))
        return torch.cat(views)


# Whole photos: link, propose, grow, polish.
# The features bear a turn of 25 degrees, a zoom of 1.4 and a tilt of 2, so the search looks at one photo in views that
# lie twice that far apart, and compares every cell of each with every cell of the other photo.


class View(NamedTuple):
    side: int  # pixels: the root of the photo's area in this view
    turn: int = 0  # degrees
    tilt: float = 1.0  # how many times longer one direction becomes than the other
    direction: int = 0  # degrees: that direction


class Cells(NamedTuple):
    """What one view of a photo shows."""

    to_photo: Tensor  # [1, 3, 3] from the view's pixels
    points: Tensor  # [N, 2] in the view
    features: Tensor  # [N, C]


class Links(NamedTuple):
    """Cells of two views that are each other's nearest neighbour."""

    near: Cells
    far: Cells
    points: Tensor  # [M, 2] in the near view
    moved: Tensor  # [M, 2] in the far view
    clusters: Tensor  # [3, M] bool: the largest groups of links that lie together and move together


class Guess(NamedTuple):
    H: Tensor  # [1, 3, 3] from the near photo to the far one
    support: Tensor  # [N, 2]: the points of the near photo that agree with H
    confidence: float = 0.0  # the share of the cells around them that agree
    area: float = 0.0  # of the cells that agree, in pixels of the near photo


class Evidence(NamedTuple):
    """Matches between two photos, in their own pixels."""

    points: Tensor  # [N, 2] in the near photo
    targets: Tensor  # [N, 2] in the far photo
    precision: Tensor  # [N, 2, 2]: the inverse of each match's covariance, in the near photo


def turned(side: int) -> list[View]:
    return [View(side, turn) for turn in range(0, 360, 45)]


def tilted(side: int) -> list[View]:
    return [View(side, turn, 3.0, direction) for turn in range(0, 360, 45) for direction in range(0, 180, 30)]


# Views of one photo, the sides of upright views of the other, and whether the photos also swap roles. Cheapest first.
STAGES = [
    ([View(224)], [224], False),  # panoramas, bursts
    (turned(224)[1:], [224], False),  # any turn
    (turned(128), [256, 480, 800], True),  # zooms of 2, 4 and 6, and one photo as a small part of the other
    (turned(448), [448], False),  # an object that is small in both
    (turned(400), [800], True),  # a zoom of 2 on nothing but fine detail, such as writing
    (tilted(160), [160, 320, 560], True),  # tilts up to 5, with zooms
]
MOST_LINKS = 400  # between two views
FEWEST = 8  # matches from which a homography is fitted
CHECKED_SIDE = 160  # pixels: the view on which a guess is grown and judged
FINE_SIDE = 400  # pixels: the view for a second try, if more links support the guess than chance gives
MANY_LINKS = 50
WHOLE_SIDE = 256  # pixels: the view on which polishing begins; finer ones are tiles
TILE = 144  # pixels
BOX = 12  # pixels: the squares of a tile that each give one match
TILES = 12  # at each scale
FINER = 3.5  # from one scale of tiles to the next
ALIKE = 1 / 3  # a smaller share of the boxes may look alike by chance, as between modalities
DOUBTFUL = 1.5  # pixels: an answer with a larger expected error is not plausible
PLAUSIBLE = 0.3  # the confidence from which a guess counts as a match
HOPELESS = 0.15  # below this confidence, the identity is returned
BLANK = 0.5 / 255  # an image whose deviation is smaller shows nothing
SURE = 0.2  # the search stops at a guess that this share of the whole overlap agrees with
LEAST_OVERLAP = 0.1  # if the overlap is this share of either photo


def rotation(degrees: float) -> np.ndarray:
    angle = math.radians(degrees)
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def viewpoint(turn: float, tilt: float, direction: float) -> np.ndarray:
    """[2, 2]: lengthen one direction and shorten the other, keeping the area, and then turn."""
    axes = rotation(direction)
    return rotation(turn) @ axes @ np.diag([tilt**0.5, tilt**-0.5]) @ axes.T


def side_of(size: Sequence[float]) -> float:
    """The side of a square of the same area; of a long strip, a third of its length."""
    return max(math.sqrt(size[0] * size[1]), max(size) / 3)


def whole_cells(length: float) -> int:
    return 8 * max(round(length / 8), 2)


def shows_detail(images: Tensor, stride: int) -> Tensor:
    """[B, N]: the cells with more than smooth shading around them. Blank ones match anywhere, and prove nothing."""
    grey = images.mean(1, keepdim=True)
    along_x = grey[..., 1:-1, :].diff(2, dim=3)
    along_y = grey[..., 1:-1].diff(2, dim=2)
    curvature = F.pad(along_x.abs() + along_y.abs(), (1, 1, 1, 1))
    detail = F.avg_pool2d(curvature, 2 * stride, stride, padding=stride // 2).flatten(1)
    enough = (0.6 * detail.mean(1, keepdim=True)).clamp(max=3 / 255)  # three grey levels, or less in a faint image
    return detail >= enough


def local_mean(images: Tensor) -> Tensor:
    """Over about 40 pixels."""
    coarse = F.avg_pool2d(images, 8, ceil_mode=True)
    return resize(F.avg_pool2d(coarse, 5, stride=1, padding=2, count_include_pad=False), images.shape[2:])


def even_contrast(images: Tensor) -> Tensor:
    """Without shading, and with faint parts strengthened: in a whole photo, one bright window would drown the rest."""
    detail = images - local_mean(images)
    contrast = local_mean(detail.abs().mean(1, keepdim=True))
    return detail / (contrast + 0.3 * contrast.mean((2, 3), keepdim=True) + 1e-3)


def describe(model: Matcher, photo: Pyramid, view: View) -> Cells:
    """The features of the whole photo in one view, without the empty corners that a turn leaves."""
    linear = viewpoint(view.turn, view.tilt, view.direction) * view.side / side_of(photo.size)  # photo to view
    extent = np.array(photo.size[::-1])
    width, height = (whole_cells(length) for length in np.abs(linear) @ extent)
    to_view = np.eye(3)
    to_view[:2, :2] = linear
    to_view[:2, 2] = (np.array([width, height]) - 1) / 2 - linear @ (extent - 1) / 2  # middle to middle
    to_photo = torch.tensor(np.linalg.inv(to_view)[None], device=photo.device)

    image = photo.look(to_photo, (height, width))
    maps = model.encode(even_contrast(image), 8)[8]
    points = cell_centres(maps, 8)
    shown = within(project(to_photo, points), photo.size)[0] & shows_detail(image, 8)[0]
    shown[len(shown) // 2] = True  # never none, even of a photo one pixel wide
    features = maps[0].flatten(1).T[shown]
    return Cells(to_photo, points[0, shown], F.normalize(features - features.mean(0), dim=1))


def link(near: Cells, far: Cells) -> Links:
    similarity = near.features @ far.features.T
    best, partner = similarity.max(1)
    mutual = (best == similarity.amax(0)[partner]).nonzero()[:, 0]
    kept = mutual[best[mutual].argsort(descending=True)[:MOST_LINKS]]
    points = near.points[kept]
    moved = far.points[partner[kept]]

    # The two views are nearly alike, so true links that lie close together have nearly the same shift.
    apart = torch.cdist(points, points)  # [M, M] pixels
    differ = torch.cdist(moved - points, moved - points)
    allies = ((apart < 56) & (differ < 6 + 0.4 * apart)).float()
    free = allies.new_ones(len(kept))  # 1 for the links that are in no cluster yet
    clusters = []
    for _ in range(3):
        cluster = allies[(allies @ free).argmax()] * free
        free = free - cluster
        clusters.append(cluster > 0)
    return Links(near, far, points, moved, torch.stack(clusters))


def propose(links: Links) -> Guess | None:
    """Spread each cluster's homography to the links that fit it. The one that gathers most wins."""
    points = links.points[None].expand(len(links.clusters), -1, -1)
    moved = links.moved[None]
    size = max(points.max().item(), moved.max().item())
    inliers = links.clusters
    for tolerance in (12, 12, 10, 8):  # pixels
        H = fit_homography(points, moved, size, inliers.double(), stiffness=0.1)
        inliers = (project(H, points) - moved).norm(dim=2) < tolerance
    winner = inliers.sum(1).argmax()
    H = H[winner][None]
    support = links.points[inliers[winner]]
    if len(support) < FEWEST or not is_tame(H, support, 8):
        return None
    to_near = links.near.to_photo
    return Guess(links.far.to_photo @ H @ to_near.inverse(), project(to_near, support[None])[0])


def area_scales(H: Tensor, points: Tensor) -> Tensor:
    """[N]: by how much H [1, 3, 3] enlarges an area at each point [N, 2]. Negative where it mirrors."""
    depths = points.double() @ H[0, 2, :2] + H[0, 2, 2]
    return H[0].det() / depths**3


def is_tame(H: Tensor, points: Tensor, limit: float) -> bool:
    """Does H keep the area at each point within that factor, and unmirrored?"""
    scales = area_scales(H, points)
    return bool(((scales > 1 / limit) & (scales < limit)).all())


def guesses_by_stage(model: Matcher, first: Pyramid, second: Pyramid, keep: int) -> Iterator[list[Guess]]:
    """For each stage of the search, the `keep` guesses from `first` to `second` that most links support."""
    cells = functools.cache(functools.partial(describe, model))
    for views, sides, both_ways in STAGES:
        guesses = []
        for near, far in [(first, second), (second, first)] if both_ways else [(first, second)]:
            useful = [side for side in sides if side <= max(2 * side_of(far.size), WHOLE_SIDE)]  # more shows no more
            linked = (link(cells(near, view), cells(far, View(side))) for view in views for side in useful)
            for links in heapq.nlargest(2 * keep, linked, key=lambda links: int(links.clusters[0].sum())):
                guess = propose(links)
                if guess and near is first:
                    guesses.append(guess)
                elif guess:
                    guesses.append(Guess(guess.H.inverse(), project(guess.H, guess.support[None])[0]))
        yield heapq.nlargest(keep, guesses, key=lambda guess: len(guess.support))


def view_at(corners: Tensor, pixel: Tensor | float) -> Tensor:
    """[T, 3, 3] from upright views to a photo, given their top left corners [T, 2] and a pixel's size in the photo."""
    views = torch.eye(3, dtype=torch.float64, device=corners.device).repeat(len(corners), 1, 1)
    views[:, :2, :2] *= pixel
    views[:, :2, 2] = corners + pixel / 2
    return views


def view_around(support: Tensor, size: Sequence[int], side: int) -> tuple[Tensor, tuple[int, int]]:
    """A view of about side x side pixels, and its size. It shows the points and a margin, within a photo of `size`."""
    low, high = support.aminmax(dim=0)
    margin = 0.2 * side_of((high - low).tolist()) + 1
    low = (low - margin).clamp(min=-0.5)
    high = torch.minimum(high + margin, constant(size[::-1], high) - 0.5)
    extent = (high - low).clamp(min=1)
    lengths = extent.tolist()
    width, height = (whole_cells(length * side / side_of(lengths)) for length in lengths)
    return view_at(low[None], extent / constant([width, height], extent)), (height, width)


def tile_views(support: Tensor, pixel: float, size: Sequence[int]) -> Tensor:
    """Tiles that spread evenly over the supporting points: k-means, started from points that lie far apart."""
    span = TILE * pixel
    centres = support[:1]
    while len(centres) < TILES:
        gap, farthest = torch.cdist(support, centres, p=math.inf).amin(1).max(0)
        if gap < span / 2:
            break
        centres = torch.cat([centres, support[farthest][None]])
    for _ in range(4):
        members = F.one_hot(torch.cdist(support, centres).argmin(1), len(centres)).T.double()  # [T, N]
        centres = members @ support / members.sum(1, keepdim=True).clamp(min=1)
    last_corner = (constant(size[::-1], support) - span).clamp(min=0)
    corners = torch.minimum((centres - span / 2).clamp(min=0), last_corner)
    return view_at(corners.round() - 0.5, pixel)


def fit_evidence(H: Tensor, evidence: Evidence, size: int, anchors: Evidence | None = None) -> Tensor:
    """Improve H by Cauchy reweighting. It starts from H, so that it stays on an object that most matches miss.

    `anchors` hold H in place at their points, which tells wherever the evidence says little.
    """
    if len(evidence.points) < FEWEST:
        return H
    points = evidence.points
    moved = project(torch.linalg.inv_ex(H).inverse, evidence.targets[None])[0]
    if anchors is None:
        anchors = Evidence(*(part[:0] for part in evidence))
    sources = torch.cat([points, anchors.points])[None]
    goals = torch.cat([moved, anchors.points])[None]
    fitted = points
    for _ in range(3):
        miss = fitted - moved
        surprise = (miss[..., None] * evidence.precision * miss[:, None]).sum((1, 2))  # squared standard deviations
        trust = 1 / (1 + surprise / (2 * surprise.median().clamp(min=1)))
        weight = torch.cat([trust[:, None, None] * evidence.precision, anchors.precision])
        change = fit_homography(sources, goals, size, weight[None])
        fitted = project(change, points[None])[0]
    return H @ change if is_tame(change, points, 4) else H


def match_cells(
    model: Matcher, near: Pyramid, far: Pyramid, H: Tensor, view: Tensor, size: tuple[int, int], stride: int
) -> tuple[Evidence, Tensor]:
    """One round of the matcher in a view of `near`. Also gives which of the matches [N] are the ones that H gives."""
    start = H @ view
    images = torch.cat([near.look(view, size), far.look(start, size)])
    fixed, moving = model.encode(even_contrast(images), stride)[stride].chunk(2)
    found = model.compare(fixed, moving, start, far.size, stride)
    seen = (found.inside > 0) & shows_detail(images, stride).all(0)
    variance = view.det() * (2 * found.log_scales[seen]).exp()
    evidence = Evidence(
        points=project(view, found.cells)[seen],
        targets=project(start, found.cells + found.offsets)[seen],
        precision=torch.eye(2, device=H.device) / variance[:, None, None],
    )
    centred = found.logits.argmax(2) == found.logits.shape[2] // 2
    return evidence, centred[seen]


def box_slopes(photo: Pyramid, tiles: Tensor) -> Tensor:
    """[T, boxes, 3, BOX * BOX]: the grey levels in each box and their slopes along x and y, free of gain and offset."""
    rim = constant([[1, 0, -2], [0, 1, -2], [0, 0, 1]], tiles)  # the blur and the slopes each use up a pixel
    grey = photo.look(tiles @ rim, (TILE + 4, TILE + 4)).mean(1)
    grey = (grey[:, :-2] + 2 * grey[:, 1:-1] + grey[:, 2:]) / 4
    grey = (grey[..., :-2] + 2 * grey[..., 1:-1] + grey[..., 2:]) / 4
    along_x = (grey[:, 1:-1, 2:] - grey[:, 1:-1, :-2]) / 2
    along_y = (grey[:, 2:, 1:-1] - grey[:, :-2, 1:-1]) / 2
    planes = torch.stack([grey[:, 1:-1, 1:-1], along_x, along_y], 1)  # [T, 3, TILE, TILE]
    boxes = planes.unfold(2, BOX, BOX).unfold(3, BOX, BOX).permute(0, 2, 3, 1, 4, 5).flatten(4).flatten(1, 2)
    boxes = boxes - boxes.mean(3, keepdim=True)
    return boxes / (boxes[:, :, :1].square().mean(3, keepdim=True) + 1e-7).sqrt()


def match_boxes(fixed: Tensor, near: Pyramid, far: Pyramid, H: Tensor, tiles: Tensor) -> tuple[Evidence, float]:
    """Lucas-Kanade in each box of the tiles, given their `box_slopes` in `near`. It reaches only a pixel or two.

    Returns the matches of the boxes that look alike in both photos, and their share of those that show anything.
    """
    starts = H @ tiles
    moving = box_slopes(far, starts)
    difference = fixed[:, :, :1] - moving[:, :, :1]  # [T, boxes, 1, BOX * BOX]
    slopes = (fixed[:, :, 1:] + moving[:, :, 1:]) / 2  # [T, boxes, 2, BOX * BOX]
    identity = torch.eye(2, dtype=torch.float64, device=H.device)
    structure = (slopes @ slopes.mT).double() + 0.1 * identity  # invertible even along a straight edge
    pull = (slopes * difference).sum(3, keepdim=True).double()
    spread = torch.linalg.inv_ex(structure).inverse
    shifts = spread @ pull  # [T, boxes, 2, 1] pixels
    unexplained = (difference.square().sum((2, 3)) - (shifts * pull).sum((2, 3))) / BOX**2  # 0 if alike, 2 if unrelated
    noise = 4 * unexplained[..., None, None]  # after the blur, four pixels count as one
    covariance = noise * spread + 0.03**2 * identity  # interpolation itself errs by that many pixels

    centres = (pixel_grid(TILE // BOX, TILE // BOX, H).view(1, -1, 2) + 0.5) * BOX - 0.5
    shown = torch.minimum(fixed[:, :, 0].square().mean(2), moving[:, :, 0].square().mean(2)) > 0.9  # not blank
    for corner in constant([[-1, -1], [1, -1], [1, 1], [-1, 1]], H) * BOX / 2:
        shown &= within(project(tiles, centres + corner), near.size)
        shown &= within(project(starts, centres + corner), far.size)
    usable = shown & (unexplained < 0.5)
    evidence = Evidence(
        points=project(tiles, centres)[usable],
        targets=project(starts, centres + shifts[..., 0])[usable],
        precision=torch.linalg.inv_ex(covariance[usable] * tiles[0].det()).inverse,
    )
    return evidence, len(evidence.points) / max(int(shown.sum()), 1)


def grow(model: Matcher, near: Pyramid, far: Pyramid, guess: Guess, side: int, strides: Sequence[int]) -> Guess:
    """Match around a guess's support, refit it, and take the cells that agree as its support; once for each stride."""
    for stride in strides:
        view, size = view_around(guess.support, near.size, side)
        cells, agrees = match_cells(model, near, far, guess.H, view, size, stride)
        cell_area = stride**2 * view.det().item()  # in the near photo's pixels
        agreeing = cells.points[agrees]
        neighbours = torch.cdist(agreeing, agreeing) < 1.5 * cell_area**0.5
        support = agreeing[neighbours.sum(1) >= 4]  # lone cells agree by chance
        if len(support) < FEWEST:
            return guess._replace(confidence=0.0, area=0.0)

        # Chance makes small clumps, so support is weighed against the cells in its extent, or a quarter of the view.
        from_middle = cells.points - support.mean(0)
        spread = support.T.cov() + cell_area * torch.eye(2, device=support.device) / 12
        in_extent = (from_middle @ spread.inverse() * from_middle).sum(1) < 2**2  # two standard deviations
        confidence = len(support) / max(int(in_extent.sum()), len(support), (min(side, CHECKED_SIDE) / stride) ** 2 / 4)
        guess = Guess(fit_evidence(guess.H, cells, max(near.size)), support, confidence, len(support) * cell_area)
    return guess


def expected_error(evidence: Sequence[Evidence], places: Tensor, size: int) -> float:
    """The largest standard deviation at places [N, 2] of a homography fitted to the evidence, in the near photo."""
    points, _, precision = (torch.cat(parts) for parts in zip(*evidence))
    x, y = (2 * torch.cat([points, places])[None] / size - 1).unbind(-1)
    slopes = equations(x, y, x, y)[0].unflatten(1, (2, -1)).permute(2, 1, 0)  # [N, 2, 8]: of a point by each unknown
    known, asked = slopes.split([len(points), len(places)])
    information = (known.mT @ precision @ known).sum(0)  # [8, 8]
    variances = (asked @ torch.linalg.inv_ex(information).inverse * asked).sum((1, 2))
    return variances.abs().max().sqrt().nan_to_num(math.inf).item()


def polish(model: Matcher, near: Pyramid, far: Pyramid, guess: Guess, side: int) -> tuple[Tensor, float]:
    """Refine on one view of the shared region, and then on ever finer tiles, down to the coarser photo's pixels.

    Returns H and its expected error anywhere in the overlap, in those pixels.
    """
    H = guess.H
    size = max(near.size)
    view, view_size = view_around(guess.support, near.size, side)
    cells, _ = match_cells(model, near, far, H, view, view_size, 4)
    H = fit_evidence(H, cells, size)
    anchors = cells._replace(precision=cells.precision / 50)  # neighbouring cells share their errors

    coarsest = view.det().sqrt().item()  # all three in the near photo's pixels
    pixel = coarsest
    finest = max(area_scales(H, guess.support).abs().median().item() ** -0.5, 1)
    for _ in range(max(math.ceil(math.log(pixel / finest, FINER)), 1)):
        pixel = max(pixel / FINER, finest)
        tiles = tile_views(guess.support, pixel, near.size)
        fixed = box_slopes(near, tiles)
        for _ in range(3):
            boxes, alike = match_boxes(fixed, near, far, H, tiles)
            H = fit_evidence(H, boxes, size, anchors)

    grid = grid_over(near.size, near.device)
    overlap = torch.cat([grid[within(project(H, grid), far.size)], guess.support])
    error = expected_error([anchors, boxes], overlap, size) / finest
    if alike < ALIKE:  # these boxes claim a precision that they lack, so the cells must also suffice in their own view
        error = max(error, expected_error([anchors], overlap, size) / max(coarsest, finest))
    return H, error


def match_frames(model: nn.Module, near: Pyramid, far: Pyramid, size: int) -> Guess:
    """What any estimator makes of the two whole frames, each squeezed into one patch."""
    to_near = stretch((size, size), near.size, near.device)
    to_far = stretch((size, size), far.size, far.device)
    fixed = near.look(to_near, (size, size))
    between_views = model(fixed, far.look(to_far, (size, size)))[-1].H
    return Guess(to_far @ between_views @ to_near.inverse(), project(to_near, corners_of(fixed))[0])


def all_guesses(model: Matcher, first: Pyramid, second: Pyramid, size: int) -> Iterator[Guess]:
    stages = guesses_by_stage(model, first, second, keep=3)
    yield from next(stages)  # upright
    yield from next(stages)  # turned
    yield match_frames(model, first, second, size)  # needs no distinctive cell, only frames that are nearly alike
    for guesses in stages:
        yield from guesses


def merit(guess: Guess) -> tuple[float, float]:
    """Of plausible guesses the widest wins, as one window of a house also matches the next."""
    return min(guess.confidence, PLAUSIBLE), guess.area


def grid_over(size: Sequence[int], device: torch.device) -> Tensor:
    """[1, 64 * 64, 2]: points spread evenly over an image."""
    to_image = stretch((64, 64), size, device)
    return project(to_image, pixel_grid(64, 64, to_image).view(1, -1, 2))


def is_sure(guess: Guess, near: Pyramid, far: Pyramid) -> bool:
    """Does the guess explain so much of the overlap that it claims, that no other need be tried?"""
    back = torch.linalg.inv_ex(guess.H).inverse
    of_near = within(project(guess.H, grid_over(near.size, near.device)), far.size).float().mean().item()
    of_far = within(project(back, grid_over(far.size, far.device)), near.size).float().mean().item()
    is_explained = guess.area >= SURE * of_near * math.prod(near.size)
    return guess.confidence >= PLAUSIBLE and is_explained and max(of_near, of_far) >= LEAST_OVERLAP


def match_photos(model: Matcher, first: Pyramid, second: Pyramid, size: int) -> tuple[Tensor, float]:
    """H [1, 3, 3] from the pixels of `first` to those of `second`, and a confidence in 0..1."""
    tried = []  # each grown guess, and the side of the view that it was grown on
    for guess in all_guesses(model, first, second, size):
        side = CHECKED_SIDE
        grown = grow(model, first, second, guess, side, (8, 8))
        if len(guess.support) >= MANY_LINKS and not is_sure(grown, first, second):  # on detail too fine for that view?
            finer = grow(model, first, second, guess, FINE_SIDE, (8, 8))
            if finer.confidence >= PLAUSIBLE:
                side = FINE_SIDE
                grown = finer
        tried.append((grown, side))
        if is_sure(grown, first, second):
            break
    best, side = max(tried, key=lambda entry: merit(entry[0]))
    best = grow(model, first, second, best, side, (8, 4, 8))
    if best.confidence == 0:
        return best.H, 0.0
    H, error = polish(model, first, second, best, max(side, WHOLE_SIDE))
    if error > DOUBTFUL:  # right where it is supported, but that leaves much of the overlap open
        return H, min(best.confidence, 0.9 * PLAUSIBLE)
    return H, best.confidence


def search(model: Matcher, near: Pyramid, far: Pyramid, keep: int = 6) -> Tensor:
    """The search alone: [N, 3, 3] rough guesses from `near` to `far`, best first. The last lays frame on frame."""
    guesses = itertools.chain.from_iterable(guesses_by_stage(model, near, far, keep))
    best = heapq.nlargest(keep - 1, guesses, key=lambda guess: len(guess.support))
    return torch.cat([*(guess.H for guess in best), stretch(near.size, far.size, near.device)])


def refine(model: Matcher, near: Pyramid, far: Pyramid, H: Tensor, side: int, strides: tuple) -> tuple[Tensor, float]:
    """Grow guesses H [N, 3, 3] of your own, on a view of that side. Returns the best, and its confidence."""
    everywhere = grid_over(near.size, near.device)[0]
    grown = [grow(model, near, far, Guess(start, everywhere), side, strides) for start in H.split(1)]
    best = max(grown, key=merit)
    return best.H, best.confidence


def detail_agreement(fixed: Tensor, warped: Tensor) -> float:
    """The correlation of two patches [1, 3, H, W], less their blurs."""
    greys = standard_grey(torch.cat([fixed, warped]))
    blurred = F.avg_pool2d(greys, 15, stride=1, padding=7, count_include_pad=False)
    details = (greys - blurred).flatten(1)
    return F.cosine_similarity(details[0], details[1], dim=0).item()


def align_photos(
    model: nn.Module, first: np.ndarray, second: np.ndarray, side: int, device: torch.device
) -> tuple[Tensor, float]:
    """H and a confidence from any estimator that was trained on patches of that side. The identity if nothing fits."""
    identity = torch.eye(3, dtype=torch.float64, device=device)[None]
    size = (side, side)
    near = Pyramid(first, device)
    far = Pyramid(second, device)
    to_near = stretch(size, near.size, device)
    to_far = stretch(size, far.size, device)
    fixed = near.look(to_near, size)
    moving = far.look(to_far, size)
    if fixed.std((2, 3)).max() < BLANK or moving.std((2, 3)).max() < BLANK:
        return identity, 0.0

    if isinstance(model, Matcher):
        H, confidence = match_photos(model, near, far, side)
    else:  # a regressor sees one view of each, and is judged by how well their details then agree
        between_views = model(fixed, moving)[-1].H
        confidence = detail_agreement(fixed, warp(moving, between_views, size, "border"))
        if not is_tame(between_views, corners_of(fixed)[0], math.inf):  # the horizon crosses the image
            confidence = min(confidence, 0)
        H = to_far @ between_views @ to_near.inverse()

    H = H / H[0, 2, 2]
    if confidence >= HOPELESS and H.isfinite().all() and H.det() != 0:
        return H, confidence
    return identity, min(confidence, HOPELESS) if confidence > 0 else 0.0


PIECE = 1024  # pixels: a large picture is drawn in squares of this side, to spare memory
CANVAS_PIXELS = 50_000_000


def draw_in_pieces(draw: Callable[[Tensor, tuple[int, int]], Tensor], picture: np.ndarray, like: Tensor) -> np.ndarray:
    """Fill a uint8 picture. draw(shift, size) gives the piece [1, C, height, width] whose pixel x is its `shift` x."""
    for top, left in itertools.product(range(0, picture.shape[0], PIECE), range(0, picture.shape[1], PIECE)):
        piece = picture[top : top + PIECE, left : left + PIECE]
        shift = constant([[[1, 0, left], [0, 1, top], [0, 0, 1]]], like)
        planes = (draw(shift, piece.shape[:2])[0] * 255).round().byte()
        piece[:] = np.stack(list(planes.cpu().numpy()), 2)
    return picture


def warp_photo(image: np.ndarray, H: Tensor, size: Sequence[int]) -> np.ndarray:
    """uint8 [*size, C]: the image moved by H, and zero where it does not reach."""
    photo = Pyramid(image, H.device)
    back = torch.linalg.inv_ex(H).inverse
    picture = np.empty((*size, image.shape[2]), np.uint8)
    return draw_in_pieces(lambda shift, piece: photo.look(back @ shift, piece, "zeros"), picture, H)


def blend(photos: list[Pyramid], to_photos: list[Tensor], shift: Tensor, size: tuple[int, int]) -> Tensor:
    """RGBA [1, 4, height, width]: the photos' mean, in which each fades towards its own edges."""
    pixels = pixel_grid(*size, shift).view(1, -1, 2)
    colours = []
    opacities = []
    weights = []
    for photo, to_photo in zip(photos, to_photos):
        layer = photo.look(to_photo @ shift, size)
        places = (project(to_photo @ shift, pixels) + 0.5) / constant(photo.size[::-1], shift)  # 0..1 in the photo
        from_edge = torch.minimum(places, 1 - places).amin(2).clamp(min=0).view(1, 1, *size).float()
        opacity = (from_edge > 0) * (layer[:, 3:] if layer.shape[1] == 4 else 1.0)
        colours.append(layer[:, :3])
        opacities.append(opacity)
        weights.append(from_edge * opacity)
    weight = torch.stack(weights)
    colour = (torch.stack(colours) * weight).sum(0) / weight.sum(0).clamp(min=1e-12)
    return torch.cat([colour, torch.stack(opacities).amax(0)], 1)


def draw_canvas(first: np.ndarray, second: np.ndarray, H: Tensor) -> tuple[np.ndarray, Tensor]:
    """Both photos, RGB or RGBA, on one RGBA picture in the plane of `second`; and the matrix from `second` to it."""
    height, width = first.shape[:2]
    corners = constant([[[0, 0], [width, 0], [width, height], [0, height]]], H) - 0.5
    points = torch.cat([corners, grid_over((height, width), H.device)], 1)
    points = points[:, area_scales(H, points[0]) > 0]  # not those beyond the horizon
    extent = constant(second.shape[1::-1], H)
    reached = torch.cat([project(H, points)[0] + 0.5, extent[None], 0 * extent[None]])
    low, high = reached.round().aminmax(dim=0)
    if (low < -3 * extent).any() or (high > 4 * extent).any():
        data.warn_once("a canvas is cut off at three times the target's size beyond each of its sides")
    low = torch.maximum(low, -3 * extent)
    high = torch.minimum(high, 4 * extent)
    pixel = max(((high - low).prod().item() / CANVAS_PIXELS) ** 0.5, 1)  # in those of `second`
    if pixel > 1:
        data.warn_once(f"a canvas is scaled down to {CANVAS_PIXELS // 10**6} megapixels")

    to_second = view_at(low[None] - 0.5, pixel)
    photos = [Pyramid(first, H.device), Pyramid(second, H.device)]
    to_photos = [torch.linalg.inv_ex(H).inverse @ to_second, to_second]
    width, height = ((high - low) / pixel).int().tolist()
    canvas = draw_in_pieces(functools.partial(blend, photos, to_photos), np.empty((height, width, 4), np.uint8), H)
    return canvas, to_second.inverse()


def content_layers(*widths: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(outputs))
        layers.append(nn.ReLU(inplace=True))
    return layers


class ContentNet(nn.Module):
    """Zhang's two small nets, from grey [B, 1, H, W] to that shape: a feature image, and a mask of what to trust."""

    def __init__(self, learn_mask: bool) -> None:
        super().__init__()
        self.features = content_layers(1, 4, 8, 1)
        self.mask_net = content_layers(1, 4, 8, 16, 32, 1)[:-1] if learn_mask else None  # a sigmoid for the last ReLU

    def mask(self, grey: Tensor) -> Tensor:
        if self.mask_net is None:
            return torch.ones_like(grey)
        return self.mask_net(grey).sigmoid()


class CornerRegressor(nn.Module):
    """DeTone: two patches [B, 3, H, W] to one estimate. A ResNet reads both in grey and gives the corners' offsets.

    With a ContentNet in front it is Zhang's network.
    """

    def __init__(self, depth: int, weights: str, content: ContentNet | None = None) -> None:
        super().__init__()
        self.content = content
        self.encoder = ResNet(depth, inputs=2, weights=weights)
        self.head = nn.Linear(512, 8)

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        greys = standard_grey(torch.cat([moving, fixed]))  # [2B, 1, H, W]
        if self.content:
            greys = self.content.features(greys) * self.content.mask(greys)
        stacked = torch.cat(greys.chunk(2), 1)  # [B, 2, H, W]
        pooled = self.encoder(stacked).mean((2, 3))  # [B, 512]
        offsets = self.head(pooled).view(-1, 4, 2)  # pixels
        corners = corners_of(fixed)
        H = fit_homography(corners, corners + offsets, fixed.shape[3])
        return [Estimate(H, corners, corners + offsets)]


class UpBlock(nn.Module):
    """A residual block from [B, width, H, W] to [B, width / 2, 2H, 2W]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.ConvTranspose2d(width, width, 2, stride=2),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width // 2, 1, bias=False),
            nn.BatchNorm2d(width // 2),
        )
        self.skip = nn.Sequential(
            nn.ConvTranspose2d(width, width // 2, 2, stride=2, bias=False),
            nn.BatchNorm2d(width // 2),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.skip(x))


class FieldRegressor(nn.Module):
    """Zeng: two patches [B, 3, H, W] to one estimate, fitted to the offsets that a decoder gives for every pixel."""

    def __init__(self, depth: int, weights: str) -> None:
        super().__init__()
        self.encoder = ResNet(depth, inputs=2, stages=3, weights=weights)  # 256 channels at stride 16
        self.decoder = nn.Sequential()
        for width, blocks in ((128, 3), (64, 2), (32, 1), (16, 0)):
            self.decoder.append(UpBlock(2 * width))
            for _ in range(blocks):
                self.decoder.append(BasicBlock(width, width))
        self.decoder.append(nn.Conv2d(16, 128, 1))
        self.decoder.append(nn.BatchNorm2d(128))
        self.decoder.append(nn.ReLU(inplace=True))
        self.decoder.append(nn.Conv2d(128, 2, 1))

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        height, width = fixed.shape[2:]
        stacked = torch.cat([standard_grey(moving), standard_grey(fixed)], 1)
        field = self.decoder(self.encoder(stacked))  # [B, 2, H, W] pixels
        points = pixel_grid(height, width, fixed).view(1, -1, 2)
        moved = points + field.flatten(2).mT
        H = fit_homography(points[:, ::7], moved[:, ::7], width)  # 7 shares no factor with a row, so they spread
        return [Estimate(H, points, moved)]


# ---- Interpolation
# A backbone maps frames [B, 2 or 4, 3, H, W] and a time t [B, 1, 1, 1] in 0..1 to the frame [B, 3, H, W] that lies
# between the middle two, which are called a and b. A flow is [B, 2, H, W], x first, in pixels of its own grid.


@full_precision
def backwarp(image: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """image(p + flow(p)) at every pixel p of the flow's grid. The image may be finer than that grid."""
    height, width = flow.shape[2:]
    xs = (2 * torch.arange(width, device=flow.device, dtype=flow.dtype) + 1) / width - 1  # pixel centres in -1..1
    ys = (2 * torch.arange(height, device=flow.device, dtype=flow.dtype) + 1) / height - 1
    xs = xs.add(flow[:, 0], alpha=2 / width)  # [B, H, W]
    ys = ys[:, None].add(flow[:, 1], alpha=2 / height)
    grid = torch.stack([xs, ys], 1).nan_to_num_().permute(0, 2, 3, 1)  # faster than stacking along the last axis
    return F.grid_sample(image, grid, mode, padding_mode="border", align_corners=False)


def blur(x: Tensor, times: int = 1) -> Tensor:
    """By the kernel [1, 2, 1] / 4 along both axes."""
    for _ in range(times):
        x = F.pad(x, (1, 1, 1, 1), mode="replicate")
        x = (x[..., 2:] + x[..., :-2]).add_(x[..., 1:-1], alpha=2)
        x = (x[..., 2:, :] + x[..., :-2, :]).add_(x[..., 1:-1, :], alpha=2).div_(16)
    return x


def neighbours(x: Tensor, *distances: int) -> list[Tensor]:
    """x, and x as seen from each distance to the right, left, below and above."""
    height, width = x.shape[2:]
    margin = max(distances)
    padded = F.pad(x, (margin, margin, margin, margin), mode="replicate")
    views = [x]
    for distance in distances:
        for dy, dx in ((0, distance), (0, -distance), (distance, 0), (-distance, 0)):
            top = margin + dy
            left = margin + dx
            views.append(padded[..., top : top + height, left : left + width])
    return views


def refit_flow(from_a: Tensor, from_b: Tensor, flow: Tensor, window: int, prior: float) -> Tensor:
    """Lucas-Kanade: a better flow, from two frames as `flow` aligns them. Flat regions keep their neighbours' flow.

    Every pixel is linearised about its own flow, so that noise does not build up. `window` counts blurs.
    """
    _, right, left, below, above = neighbours(from_a + from_b, 1)
    dx = (right - left) / 4  # the slope of their mean
    dy = (below - above) / 4
    error = from_a - from_b
    trust = 1 / (1 + error.square().mean(1, keepdim=True) / 0.01)  # occluded pixels count for little
    error = error + dx * flow[:, :1] + dy * flow[:, 1:]  # what it would be with no flow

    # Least squares in each window: [[xx, xy], [xy, yy]] @ flow = [xe, ye].
    products = [dx * dx, dx * dy, dy * dy, dx * error, dy * error]
    means = torch.stack([product.mean(1) for product in products], 1)  # over the colours: [B, 5, H, W]
    xx, xy, yy, xe, ye = blur(means * trust, window).unbind(1)
    smooth = blur(flow, 1)
    xx = xx + prior
    yy = yy + prior
    xe = xe + prior * smooth[:, 0]
    ye = ye + prior * smooth[:, 1]
    determinant = xx * yy - xy * xy
    return torch.stack([yy * xe - xy * ye, xx * ye - xy * xe], 1) / determinant[:, None]


def trunk(inputs: int, outputs: int, depth: int, width: int) -> UNet:
    """A U-Net whose signal survives its depth, and whose output starts at zero."""
    net = UNet(inputs, outputs, depth, width)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            zeroed(layer)  # for its bias
            nn.init.kaiming_normal_(layer.weight, 0.1)
    zeroed(net.last)
    return net


# The default backbone, `splat`. Its motion is computed, once a gap; what it learns is which motion to believe.

SEARCH_RADIUS = 8  # pixels of a pyramid level
SEARCHED_SIDES = range(21, 81)  # the shorter sides of the levels that are searched
FLOW_PIXELS = 600_000  # a larger level only inherits the flow of the one below


def distance(x: Tensor, y: Tensor) -> Tensor:
    """[B, 1, H, W]: the mean absolute difference over the channels."""
    return (x - y).abs_().mean(1, keepdim=True)


def log_scale(size: Tensor, floor: float) -> Tensor:
    """Sizes from about `floor` up, as a network's input: -1 for none, and 1 for 54 floors."""
    return (size / floor).add_(1).log_().div_(2).sub_(1)  # in place, as these maps are large


def search_flow(source: Tensor, target: Tensor) -> Tensor:
    """The best of all whole-pixel flows within SEARCH_RADIUS. It finds what a pyramid loses: small, fast things."""
    height, width = source.shape[2:]
    side = 2 * SEARCH_RADIUS + 1
    padded = F.pad(target, (SEARCH_RADIUS,) * 4, mode="replicate")
    rows = []
    for dy in range(side):
        shifted = padded[:, :, dy : dy + height].unfold(3, width, 1).transpose(2, 3)  # [B, 3, side, H, W]
        errors = (shifted - source[:, :, None]).abs_().sum(1).clamp_(max=0.45)  # capped, or one edge would decide
        rows.append(halve(errors))
    costs = blur(torch.cat(rows, 1))  # [B, side * side, H / 2, W / 2]
    costs += 0.3 * costs.mean((2, 3), keepdim=True)  # a tie goes to the flow that suits the whole frame
    best = costs.min(1).indices
    flow = torch.stack([best % side, best // side], 1).to(source.dtype) - SEARCH_RADIUS
    return F.interpolate(flow, scale_factor=2)[..., :height, :width]


def match_flow(source: Tensor, target: Tensor, search: bool = True, hops: tuple[int, ...] = (6, 2)) -> Tensor:
    """Where each pixel of `source` is in `target`, coarse to fine.

    On each level, a pixel takes the flow that fits best among its own, those `hops` away, none at all, and a search's.
    """
    height, width = source.shape[2:]
    flow = torch.zeros_like(source[:, :2])
    if min(height, width) > 10:
        coarse = match_flow(halve(blur(source)), halve(blur(target)), search, hops=(8, 3, 1))
        flow = 2 * double(coarse, source)
    if height * width > FLOW_PIXELS:
        return flow
    source = source - 0.4 * blur(source, 3)  # texture counts for more than shade, which changes with the light
    target = target - 0.4 * blur(target, 3)
    fresh = [torch.zeros_like(flow)]
    if search and min(height, width) in SEARCHED_SIDES:
        fresh.append(search_flow(source, target))
    for hop in hops:
        options = neighbours(flow, hop) + fresh
        fresh = []
        costs = blur(torch.cat([distance(source, backwarp(target, option)) for option in options], 1), 3)
        stacked = torch.stack(options, 1)  # [B, options, 2, H, W]
        costs += 0.002 * stacked.abs().sum(2).clamp(max=1)  # what is flat stands still
        weights = (-200 * costs).softmax(1)
        flow = (stacked * weights[:, :, None]).sum(1)
        flow = refit_flow(source, backwarp(target, flow), flow, window=3, prior=5e-5)
    return flow


def dominant_flow(flow: Tensor) -> Tensor:
    """The median of a wide neighbourhood: mostly the background's motion, also behind a moving thing."""
    coarse = F.pad(flow[..., ::8, ::8], (4, 4, 4, 4), mode="replicate")
    windows = coarse.unfold(2, 9, 1).unfold(3, 9, 1).flatten(4)  # [B, 2, H / 8, W / 8, 81]
    return resize(windows.sort(4).values[..., 40], flow.shape[2:])


def accelerations_of(own: Tensor, outer: Tensor, flow: Tensor) -> list[Tensor]:
    """By how much a steady speed misses each pixel's place in the outer frame: averaged near, and averaged widely."""
    expected = halve(backwarp(outer, -flow))
    own = halve(own)
    miss = match_flow(own, expected, search=False, hops=(3,))
    trust = 1 / (0.01 + blur(distance(own, backwarp(expected, miss)), 2))
    votes = torch.cat([2 * miss * trust, trust], 1)  # in pixels of the flow's grid
    near = blur(votes, 2)
    wide = double(blur(halve(votes), 12), votes)
    return [double(sums[:, :2] / sums[:, 2:], flow) for sums in (near, wide)]


def swapped(pair: Tensor) -> Tensor:
    """Both directions of a gap go through as one batch of 2B, a's first. This puts b's first."""
    return pair.roll(len(pair) // 2, 0)


@torch.no_grad()
@full_precision
def track_motion(frames: Tensor) -> Tensor:
    """[B, 2, 4, 2, H / 2, W / 2]: all the motion of a gap, for any t. Nothing in it is learned.

    For the pixels of a, then of b: the flow to the other one, the dominant flow, and the near and wide acceleration.
    """
    count, _, height, width = frames.shape[1:]
    small = [halve(frame) for frame in frames.unbind(1)]
    pair = torch.cat(small[count // 2 - 1 : count // 2 + 1])  # [2B, 3, H / 2, W / 2]
    if count == 2 and height * width <= FLOW_PIXELS:  # the time saved on outer frames buys a finer level
        whole = torch.cat(frames.unbind(1))
        flow = halve(match_flow(whole, swapped(whole))) / 2
    else:
        flow = match_flow(pair, swapped(pair))
    accelerations = [torch.zeros_like(flow), torch.zeros_like(flow)]
    if count == 4:
        accelerations = accelerations_of(pair, torch.cat([small[0], small[3]]), flow)
    fields = torch.stack([flow, dominant_flow(flow), *accelerations], 1)
    return torch.stack(fields.chunk(2), 1)


def splat(values: Tensor, flow: Tensor, priority: Tensor) -> tuple[Tensor, Tensor]:
    """Carry each pixel's values along the flow. Returns their mean by priority, and how many pixels land on each."""
    height, width = flow.shape[2:]
    flow = flow.nan_to_num().round().long()
    x = (torch.arange(width, device=flow.device) + flow[:, 0]).clamp(0, width - 1)
    y = (torch.arange(height, device=flow.device)[:, None] + flow[:, 1]).clamp(0, height - 1)
    votes = torch.cat([values * priority, priority, torch.ones_like(priority)], 1)
    places = (y * width + x).flatten(1)[:, None].expand(-1, votes.shape[1], -1)
    sums = torch.zeros_like(votes).flatten(2).scatter_add_(2, places, votes.flatten(2)).view_as(votes)
    spread = blur(sums)
    sums = sums + 0.1 * spread + 1e-6 * votes  # a crack takes its neighbours' values; a hole keeps its own
    return sums[:, :-2] / sums[:, -2:-1], spread[:, -1:]


def follow(candidate: Tensor, pair: Tensor, flow: Tensor, reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Follow a flow from time t into a and b. Returns how much their colours differ there, and for each of them
    how far its own flow there strays from this one: if it strays, that frame shows another layer."""
    outward = torch.cat([candidate, -candidate])
    colours, own_flow = backwarp(torch.cat([pair, flow], 1), -reach * outward).split(3, 1)
    stray_a, stray_b = distance(own_flow, outward).chunk(2)
    return distance(*colours.chunk(2)), stray_a, stray_b


def weigh_accelerations(near: Tensor, wide: Tensor, has_outer: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From a's and b's accelerations: estimates [B, 4, 2, h, w], four measures of doubt, and the steadiness."""
    near_a, near_b = near.chunk(2)
    wide_a, wide_b = wide.chunk(2)
    count = torch.add(*has_outer.chunk(2)).clamp(min=1)
    near = (near_a + near_b) / count
    wide = (wide_a + wide_b) / count
    agreement = 2 * (wide_a * wide_b).sum(1, keepdim=True)
    steady = agreement / ((wide_a**2 + wide_b**2).sum(1, keepdim=True) + 0.002)  # 1 if the two agree; -1 in a shake
    estimates = [
        wide,
        near - wide,
        steady * wide,
        (2 * t - 1) * (wide_b - wide_a),  # the nearer frame may know better
    ]
    doubts = [
        distance(near, wide),
        distance(near_a, near_b),
        distance(wide_a, wide_b),
        wide.abs().mean(1, keepdim=True),
    ]
    return torch.stack(estimates, 1), torch.cat(doubts, 1), steady


class Survey(NamedTuple):
    """What is known at time t before anything is learned. All at half size, and in pixels of that size."""

    candidates: Tensor  # [B, 6, 2, h, w]: flows from a to b that may pass through each pixel
    costs: Tensor  # [B, 6, h, w]: how much a and b differ along each
    accelerations: Tensor  # [B, 4, 2, h, w]: the plain estimate, and three possible corrections
    cues: Tensor  # [B, 48, h, w]: the network's input


@torch.no_grad()
@full_precision
def survey(frames: Tensor, t: Tensor, motion: Tensor) -> Survey:
    """Bring the motion of a and of b to time t, and gather the evidence on which frame sees what."""
    first, a, b, last = (halve(frame) for frame in frames.unbind(1))
    pair = torch.cat([a, b])  # [2B, 3, h, w]
    reach = torch.cat([t, 1 - t])  # the share of its flow that takes a pixel to time t
    flow, dominant, near, wide = torch.cat(motion.unbind(1)).unbind(1)  # [2B, 2, h, w] each
    outer_change = distance(pair, torch.cat([first, last]))
    has_outer = (outer_change.amax((2, 3), keepdim=True) > 0).to(flow.dtype)  # at a clip's end, a frame repeats

    # Splat. Where two pixels land on one, the one in front is likely to match well, and to move against the background.
    unmatched = blur(distance(pair, backwarp(swapped(pair), flow)), 2)  # high where the other frame hides it
    priority = (-30 * unmatched.clamp(max=0.3)).exp() * (1 + distance(flow, dominant))
    carried, landings = splat(torch.cat([flow, near * has_outer, wide * has_outer], 1), reach * flow, priority)
    splatted, near, wide = carried.split(2, 1)
    accelerations, doubts, steady = weigh_accelerations(near, wide, has_outer, t)

    # The candidates, all pointing from a to b, and how well each one fits.
    splatted_a, splatted_b = splatted.chunk(2)
    forward, backward = flow.chunk(2)
    background = torch.sub(*dominant.chunk(2)) / 2
    candidates = [splatted_a, -splatted_b, forward, -backward, background, torch.zeros_like(background)]
    errors = []
    strays = []
    for candidate in candidates:
        error, stray_a, stray_b = follow(candidate, pair, flow, reach)
        errors.append(error)
        strays += [stray_a, stray_b]

    # The cues: sizes in colour, sizes in pixels, directions, and the rest.
    main = (splatted_a - splatted_b) / 2
    colours, hidden = backwarp(torch.cat([pair, unmatched], 1), -reach * torch.cat([main, -main])).split(3, 1)
    colour = torch.add(*colours.chunk(2)) / 2
    texture = distance(colour, blur(colour))
    shades = [*errors, *hidden.chunk(2), *unmatched.chunk(2), *outer_change.chunk(2), texture]
    lengths = [*strays, *(distance(candidate, main) for candidate in candidates[2:]), doubts]
    directions = [main / 4, (main - background) / 2, splatted_a + splatted_b]
    constants = torch.cat([*has_outer.chunk(2), t], 1).expand(-1, -1, *a.shape[2:])
    cues = [
        log_scale(torch.cat(shades, 1), 0.005),  # 13 channels
        log_scale(torch.cat(lengths, 1), 0.1),  # 20
        F.softsign(torch.cat(directions, 1)),  # 6
        torch.cat(landings.chunk(2), 1).clamp(max=3) - 1,  # 2: -1 where a frame has nothing to give
        2 * torch.cat([colour, constants], 1) - 1,  # 6
        steady,  # 1
    ]
    costs = blur(torch.cat(errors, 1), 2)
    return Survey(torch.stack(candidates, 1), costs, accelerations, torch.cat(cues, 1))


@full_precision
def plan_paths(plan: Tensor, t: Tensor, known: Survey) -> list[Tensor]:
    """From the planner's 26 channels to two paths. Each is the flows [2B, 2, h, w] from time t into a and into b."""
    logits, shifts, leads, gains = plan.contiguous().split([2 * 6, 2 * 4, 2, 4], 1)
    acceleration = 0.7 * known.accelerations[:, 0] + (gains[:, :, None] * known.accelerations).sum(1) / 2
    bend = t * (1 - t) / 2 * acceleration  # how far a thing that speeds up lags behind a steady one
    paths = []
    for own_logits, shift, lead in zip(logits.chunk(2, 1), shifts.chunk(2, 1), leads.chunk(2, 1)):
        weights = (4 * own_logits - 50 * known.costs).softmax(1)  # over the candidates
        flow = (weights[:, :, None] * known.candidates).sum(1)
        offset = bend + t * (1 - t) * lead * flow / 4  # two paths with opposite leads hedge an uncertain timing
        into_a = offset - t * flow + t * shift[:, :2]
        into_b = offset + (1 - t) * flow + (1 - t) * shift[:, 2:]
        paths.append(torch.cat([into_a, into_b]))
    return paths


@torch.no_grad()
def compare_warps(warps: list[Tensor], average: Tensor, change: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The chooser's input [B, 16, H, W], and how much a and b differ along each path.

    `warps` are a and b along the first path, then along the second. Their fourth channel is `change`, warped too.
    """
    pictures = [warp[:, :3] for warp in warps]
    errors = [distance(pictures[0], pictures[1]), distance(pictures[2], pictures[3])]
    sizes = [change]
    for error, from_a, from_b in zip(errors, warps[::2], warps[1::2]):
        sizes += [error, from_a[:, 3:].abs(), from_b[:, 3:].abs()]
        sizes += [distance(from_a[:, :3], average), distance(from_b[:, :3], average)]
    rough = (pictures[0] + pictures[3]) / 2
    detail = rough - blur(rough)
    sizes += [distance(pictures[0], pictures[2]), detail.abs().mean(1, keepdim=True)]
    differences = [pictures[0] - pictures[3], rough - average, 3 * detail]
    brightness = torch.cat([difference.sum(1, keepdim=True) for difference in differences], 1)
    evidence = torch.cat([log_scale(torch.cat(sizes, 1), 0.003), F.softsign(10 * brightness)], 1)
    return evidence.contiguous(memory_format=torch.channels_last), errors


@full_precision
def overlay_logits(frames: Tensor, motion: Tensor, paths: list[Tensor]) -> Tensor:
    """[B, 6, H, W]: a rule that pins an overlay, and keeps the warps from carrying it elsewhere.

    An overlay is the same in all frames, though the background's motion misses it. In two, that is too often chance.
    """
    a = frames[:, 1]
    pair = torch.cat([a, frames[:, 2]])
    dominant = double(2 * torch.cat(motion[:, :, 1].unbind(1)), a)
    miss = torch.maximum(*distance(pair, backwarp(swapped(pair), dominant)).chunk(2))
    brightness = frames.mean(2)  # [B, 4, H, W]; compression smears the colour of thin lines
    change = brightness.amax(1, keepdim=True) - brightness.amin(1, keepdim=True)
    has_outer = distance(brightness[:, ::3], brightness[:, 1:3]).amax((2, 3), keepdim=True) > 0
    overlay = (10 * (miss - 4 * change - 0.15)).clamp(0, 1) * has_outer
    fringed = (4 * blur(overlay)).clamp(max=1).repeat(2, 1, 1, 1)  # letters have soft edges
    ghosts = [-ghost for path in paths for ghost in backwarp(fringed, path).chunk(2)]
    return torch.cat([*ghosts, overlay, overlay], 1).mul_(16)


class SplatNet(nn.Module):
    """Four frames, or two, and t to the frame at t. `motion` is track_motion(frames), if that is at hand.

    The flows of a and of b are splatted to time t. With the background's flow and no flow at all, they are the
    candidates. At half size, the planner mixes these into two paths through each pixel, as an edge has two layers, and
    bends the paths by the acceleration. At full size, the chooser weighs six pictures: a and b along each path, and a
    and b as they stand. So a pixel can come from the frame that sees it, and what is still need not be resampled.
    """

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.context = trunk(inputs=48, outputs=32, depth=3, width=width)  # the cues' surroundings, at quarter size
        self.local = nn.Conv2d(48, 32, 1)  # the cues themselves, at half size
        self.planner = zeroed(nn.Conv2d(32, 26, 1))
        self.notes = nn.Conv2d(32, 16, 1)  # what the planner tells the chooser
        self.reader = nn.Conv2d(16, 16, 3, padding=1)  # the chooser's first layer
        self.chooser = nn.Sequential(
            nn.LeakyReLU(0.1, inplace=True),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.LeakyReLU(0.1, inplace=True),
            zeroed(nn.Conv2d(16, 6 + 2, 1)),  # a logit for each picture, and two amounts of blur
        )
        nn.init.normal_(self.context.last.weight, std=0.02)
        assert self.planner.bias is not None
        with torch.no_grad():  # the paths must start apart: the first leans to a's flow, the second to b's
            self.planner.bias[0] = 0.5
            self.planner.bias[6 + 1] = 0.5

    def forward(self, frames: Tensor, t: Tensor, motion: Tensor | None = None) -> Tensor:
        if motion is None:
            motion = track_motion(frames)
        if frames.shape[1] == 2:
            frames = frames.repeat_interleave(2, 1)
        a = frames[:, 1]
        b = frames[:, 2]

        # Plan, at half size.
        known = survey(frames, t, motion)
        cues = known.cues.contiguous(memory_format=torch.channels_last)
        context = double(self.context(halve(cues)), cues)
        features = F.leaky_relu_(self.local(cues).add_(context), 0.1)  # [B, 32, H / 2, W / 2]
        paths = [double(2 * path, a) for path in plan_paths(self.planner(features), t, known)]  # at full size
        del known, cues, context  # 130 MB at 720p, which the next steps can then reuse

        # Warp. Each pixel takes along how much it changes where it stands, since an overlay must not travel.
        change = distance(a, b)
        pair = torch.cat([torch.cat([a, change], 1), torch.cat([b, change], 1)])  # [2B, 4, H, W]
        warps: list[Tensor] = []
        for path in paths:
            warps += backwarp(pair, path, "bicubic").chunk(2)  # a bilinear warp would blur

        # Choose, at full size. Untrained, the weights favour the nearer frame, and a path along which a and b agree.
        evidence, (first_error, second_error) = compare_warps(warps, a.lerp(b, t), change)
        choice = self.chooser(self.reader(evidence).add_(double(self.notes(features), a)))
        logits, amounts = choice.to(a.dtype).contiguous().split([6, 2], 1)
        still_error = 2 * change + 0.05
        errors = torch.cat([first_error, first_error, second_error, second_error, still_error, still_error], 1)
        nearness = torch.cat([1 - t, t] * 3, 1).clamp(min=1e-6).log()
        logits = 4 * logits + nearness - 20 * errors
        if not self.training:  # thin text over a pan is too rare in training to be learned, so here is a rule
            logits = logits + overlay_logits(frames, motion, paths)
        *shares, still_a, still_b = logits.softmax(1).split(1, 1)
        frame = a * still_a + b * still_b
        for warp, share in zip(warps, shares):
            frame = torch.addcmul(frame, warp[:, :3], share)

        # Blur what is in doubt, or with a negative amount sharpen it. What stands still is left alone.
        fine_amount, coarse_amount = (amounts * (1 - still_a - still_b)).chunk(2, 1)
        soft = blur(frame.detach())
        return frame + fine_amount * (soft - frame.detach()) + coarse_amount * (blur(soft, 4) - soft)


# The older backbone, `motion`. Its flow passes through time t, so each new frame needs its own.


def cubic_quarter(centre: Tensor, near: Tensor, far: Tensor, behind: Tensor) -> Tensor:
    """The bicubic value a quarter of a pixel from `centre`, towards `near` and `far`."""
    value = centre * (225 / 256)
    value.add_(near, alpha=67 / 256)
    value.sub_(far, alpha=9 / 256)
    return value.sub_(behind, alpha=27 / 256)


def enlarge(x: Tensor) -> Tensor:
    """To twice the size, as F.interpolate's bicubic mode does it, in a fifth of its time on a CPU."""
    x = F.pad(x, (2, 2, 2, 2), mode="replicate")
    for axis in (3, 2):
        length = x.shape[axis] - 4
        far_left, left, centre, right, far_right = (x.narrow(axis, start, length) for start in range(5))
        even = cubic_quarter(centre, left, far_left, right)
        odd = cubic_quarter(centre, right, far_right, left)
        x = torch.stack([even, odd], axis + 1).flatten(axis, axis + 1)  # interleaved
    return x


def mismatch(a: Tensor, b: Tensor, flows: list[Tensor], t: Tensor | float) -> Tensor:
    """[B, len(flows), H, W]: how much the two frames differ along each flow."""
    count = len(flows)
    stacked = torch.stack(flows)  # [count, B, 2, H, W]
    paths = torch.cat([-t * stacked, (1 - t) * stacked]).flatten(0, 1)
    frames = torch.cat([a] * count + [b] * count)  # as one batch, which is what grid_sample runs in parallel
    from_a, from_b = backwarp(frames, paths).chunk(2)
    errors = (from_a - from_b).abs().mean(1)  # [count * B, H, W]
    return errors.unflatten(0, (count, -1)).transpose(0, 1)


def lucas_kanade(a: Tensor, b: Tensor, flow: Tensor, t: Tensor | float) -> Tensor:
    """Refit a flow that passes through each pixel at time t."""
    from_a, from_b = backwarp(torch.cat([a, b]), torch.cat([-t * flow, (1 - t) * flow])).chunk(2)
    return refit_flow(from_a, from_b, flow, window=5, prior=2e-5)


@torch.no_grad()
@full_precision
def estimate_flow(a: Tensor, b: Tensor, t: Tensor | float) -> Tensor:
    """The motion from a to b through each pixel at time t, coarse to fine. Nothing in it is learned."""
    if min(a.shape[2:]) > 10:
        coarse = estimate_flow(halve(blur(a)), halve(blur(b)), t)
        flow = 2 * double(coarse, a)
    else:
        flow = torch.zeros_like(a[:, :1]).repeat(1, 2, 1, 1)
    for distance in (6, 2):  # let good flows spread across the edges that the coarser level blurred
        options = neighbours(flow, distance)
        costs = blur(mismatch(a, b, options, t), 2)  # [B, 5, H, W]
        weights = (-300 * costs).softmax(1)
        flow = (torch.stack(options, 1) * weights[:, :, None]).sum(1)
        flow = lucas_kanade(a, b, flow, t)
    return flow


@torch.no_grad()
def estimate_motion(frames: Tensor, t: Tensor) -> Tensor:
    """[B, 3, 2, H / 2, W / 2]: the flows of the three gaps between four frames, along each pixel's path."""
    small = [halve(frame) for frame in frames.unbind(1)]
    if len(small) == 2:
        flow = estimate_flow(small[0], small[1], t)
        return flow[:, None].expand(-1, 3, -1, -1, -1)
    flow = estimate_flow(small[1], small[2], t)
    starts = halve(torch.cat([small[0], small[2]]))  # the two outer gaps as one batch, at a quarter of the size
    ends = halve(torch.cat([small[1], small[3]]))
    before, after = (2 * double(estimate_flow(starts, ends, 0.5), flow)).chunk(2)
    before = backwarp(before, -(t + 0.5) * flow)  # read where the pixel is in the middle of that gap
    after = backwarp(after, (1.5 - t) * flow)
    return torch.stack([before, flow, after], 1)


def magnitude(x: Tensor, floor: float) -> Tensor:
    """[B, 1, H, W]: the size of a difference, on a log scale that suits a network's input."""
    return (x.abs().mean(1, keepdim=True) / floor).log1p() / 2


class MotionNet(nn.Module):
    """Four frames, or two, and t to the frame at t. Takes computed motion, and learns how far to trust it.

    Each pixel blends the warps along nine candidate flows: its own, and eight neighbours'. A U-Net at quarter size,
    the planner, weighs these and bends their paths by the acceleration. A small net at half size, the finisher, then
    sharpens, blurs, or borrows from the outer frames.
    """

    # The planner's outputs: a logit for each frame and candidate, a shift in each frame, a gain for each estimate of
    # acceleration, how much the candidates' costs count, and notes to the finisher.
    PLAN = [2 * 9, 2 * 2, 3, 1, 8]

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.planner = trunk(48, sum(self.PLAN), 3, width)
        self.finisher = trunk(16, 6, 1, 16)
        nn.init.normal_(self.planner.last.weight[-8:], std=0.1)  # the notes: zeros on both sides would never learn

    @staticmethod
    def accelerations(early: Tensor, late: Tensor, errors: Tensor, real: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Three estimates of acceleration [B, 3, 2, H / 4, W / 4], and cues about them.

        `early` and `late` are the changes of flow at a and at b. They are noisy, so they are averaged over a near
        and a wide neighbourhood, where the frames agree.
        """
        trust = (-2 * blur(errors, 2).mean(1, keepdim=True)).exp()
        pooled = halve(torch.cat([early * trust, late * trust, trust], 1))
        near = blur(pooled, 2)
        wide = double(blur(halve(pooled), 12), pooled)
        near = near[:, :4] / near[:, 4:]  # early, then late: [B, 4, H / 4, W / 4]
        wide = wide[:, :4] / wide[:, 4:]
        agreement = 2 * (wide[:, :2] * wide[:, 2:]).sum(1, keepdim=True)
        steady = agreement / (wide.square().sum(1, keepdim=True) + 0.01)  # 1 if early equals late; -1 in a shake
        count = (real[0] + real[1]).clamp(min=1)
        near_mean = (near[:, :2] + near[:, 2:]) / count
        wide_mean = (wide[:, :2] + wide[:, 2:]) / count
        cues = [
            steady,
            magnitude(near_mean, 0.1),
            magnitude(wide_mean, 0.1),
            magnitude(near - wide, 0.1),
            magnitude(wide[:, :2] - wide[:, 2:], 0.1),
            wide_mean.asinh(),
            (near_mean - wide_mean).asinh(),
            magnitude(near[:, :2] - near[:, 2:], 0.1),
        ]
        return torch.stack([wide_mean, near_mean - wide_mean, steady * wide_mean], 1), cues

    @staticmethod
    @torch.no_grad()
    def inspect(frames: Tensor, t: Tensor, motion: Tensor) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        """The planner's input, each candidate's cost, the accelerations, and each pixel's path to the four frames."""
        small = [halve(frame) for frame in frames.unbind(1)]
        before, flow, after = motion.unbind(1)
        real = []  # 1 if that outer frame exists, 0 if it repeats its neighbour, as at the ends of a clip
        for first, second in ((small[0], small[1]), (small[2], small[3])):
            differs = (first != second).flatten(1).any(1)
            real.append(differs.view(-1, 1, 1, 1).to(flow.dtype))
        paths = [-t * flow - before * real[0], -t * flow, (1 - t) * flow, (1 - t) * flow + after * real[1]]
        seen = backwarp(torch.cat(small), torch.cat(paths)).chunk(4)
        errors = torch.cat([magnitude(first - second, 0.01) for first, second in itertools.pairwise(seen)], 1)
        options = neighbours(flow, 2, 6)
        costs = blur(mismatch(small[1], small[2], options, t), 2)  # [B, 9, H / 2, W / 2]
        early = (flow - before) * real[0]
        late = (after - flow) * real[1]
        accelerations, acceleration_cues = MotionNet.accelerations(early, late, errors, real)

        differences = [option - flow for option in options[1:]]
        fine_cues = [
            (costs / 0.01).log1p() - 1,
            errors - 0.5,
            torch.cat([flow / 4, *differences], 1).asinh(),
            seen[1] + seen[2] - 1,  # colour
            magnitude(seen[1] - blur(seen[1]), 0.01),  # texture
            magnitude(flow, 0.5),  # speed
        ]
        constants = (torch.cat([*real, t], 1) - 0.5).expand(-1, -1, *accelerations.shape[3:])
        cues = torch.cat([halve(torch.cat(fine_cues, 1)), *acceleration_cues, constants], 1)  # [B, 48, H / 4, W / 4]
        return cues, costs, accelerations, paths

    @staticmethod
    def warp(a: Tensor, b: Tensor, t: Tensor, flow: Tensor, moves: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """What a and what b add to the blend: each one's warps along the nine candidates, weighted and summed."""
        both = enlarge(torch.cat([a, b]))  # one batch of 2B; enlarged, because a bilinear warp blurs
        reach = torch.cat([-t, 1 - t])
        candidates = neighbours(2 * double(flow, a).repeat(2, 1, 1, 1), 4, 12)
        shares = double(torch.cat(weights.chunk(2, 1)), a).split(1, 1)  # nine of [2B, 1, H, W]
        sums = torch.zeros_like(a).repeat(2, 1, 1, 1)
        for candidate, share in zip(candidates, shares):
            path = torch.addcmul(moves, candidate, reach)
            sums = torch.addcmul(sums, backwarp(both, path), share)
            moves = moves.detach()  # the first candidate's gradient will do
        return sums.chunk(2)

    def finish(self, blend: Tensor, changes: list[Tensor], hints: list[Tensor]) -> Tensor:
        """Add as much of each change as the finisher asks for."""
        sizes = [halve(magnitude(change.detach(), 0.005)) for change in changes]
        amounts = self.finisher(torch.cat([*sizes, *hints], 1)).to(blend.dtype).contiguous() / 4
        for change, amount in zip(changes, double(amounts, blend).split(1, 1)):
            blend = torch.addcmul(blend, change.detach(), amount)
        return blend

    def forward(self, frames: Tensor, t: Tensor, motion: Tensor | None = None) -> Tensor:
        if motion is None and not self.training and torch.equal(frames[:, ::3], frames[:, 1:3]):
            # A clip of two frames: the time saved on outer frames buys a finer level of flow.
            flow = halve(estimate_flow(frames[:, 1], frames[:, 2], t)) / 2
            motion = flow[:, None].expand(-1, 3, -1, -1, -1)
        if motion is None:
            motion = estimate_motion(frames, t)
        if frames.shape[1] == 2:
            frames = frames.repeat_interleave(2, 1)
        a = frames[:, 1]
        b = frames[:, 2]

        # Plan, at quarter size.
        cues, costs, accelerations, paths = self.inspect(frames, t, motion)
        plan = self.planner(cues).to(a.dtype).contiguous()
        logits, nudges, gains, sharpness, notes = plan.split(self.PLAN, 1)
        acceleration = accelerations[:, 0] + (gains[:, :, None] * accelerations).sum(1) / 4
        bend = t * (1 - t) * acceleration  # in pixels of the whole frame
        moves = torch.cat([bend + nudge / 4 for nudge in nudges.chunk(2, 1)])  # in a, then in b
        moves = double(double(moves, costs), a)  # [2B, 2, H, W]
        penalties = 100 * double(sharpness / 4, costs).exp() * costs
        weights = (double(logits, costs) - penalties.repeat(1, 2, 1, 1)).softmax(1)  # [B, 18, H / 2, W / 2]

        # Blend, at full size.
        from_a, from_b = self.warp(a, b, t, motion[:, 1], moves, weights)
        blend = from_a + from_b
        share_of_a = weights[:, :9].sum(1, keepdim=True)

        # Finish.
        outer_frames = torch.cat([frames[:, 0], frames[:, 3]])
        outer_paths = 2 * double(torch.cat([paths[0], paths[3]]), a) + moves.detach()
        from_first, from_last = backwarp(outer_frames, outer_paths).chunk(2)
        soft = blur(blend)
        changes = [
            soft - blend,  # blur, or sharpen
            double(blur(halve(blend)), a) - soft,  # the same, an octave lower
            from_a - double(share_of_a, a) * blend,  # lean towards a
            (from_first - blend) / 4,
            (from_last - blend) / 4,
            (a.lerp(b, t) - blend) / 4,  # stand still
        ]
        hints = [(costs[:, :1] / 0.01).log1p() - 1, 4 * share_of_a - 2, double(notes, costs)]
        return self.finish(blend, changes, hints)


# The published backbones.


def flows_to_t(both: Tensor, t: Tensor) -> Tensor:
    """From the flows (a to b, b to a) to the flows (t to a, t to b), as Super SloMo approximates them."""
    forward, backward = both.chunk(2, 1)
    to_a = t * t * backward - t * (1 - t) * forward
    to_b = (1 - t) ** 2 * forward - t * (1 - t) * backward
    return torch.cat([to_a, to_b], 1)


def warp_both(a: Tensor, b: Tensor, flows: Tensor) -> list[Tensor]:
    return [backwarp(a, flows[:, :2]), backwarp(b, flows[:, 2:])]


def blend_visible(warped: list[Tensor], first: Tensor, second: Tensor, t: Tensor) -> Tensor:
    """The two warped frames, weighted by nearness in time and by how visible a pixel is in the first and second."""
    total = (1 - t) * first * warped[0] + t * second * warped[1]
    weight = (1 - t) * first + t * second
    return total / (weight + 1e-8)


class PairNet(nn.Module):
    """The published backbones read two frames. Each has its own `synthesize` and starts near their average."""

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        middle = frames.shape[1] // 2
        return self.synthesize(frames[:, middle - 1], frames[:, middle], t)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def read(net: nn.Module, *inputs: Tensor) -> Tensor:
        """A network's output for the stacked inputs, in their precision: half precision is too coarse for a flow."""
        return net(torch.cat(inputs, 1)).to(inputs[0].dtype)


class VoxelFlow(PairNet):
    """Two frames and t to the frame at t. One U-Net gives a straight path through each pixel, and a mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = trunk(inputs=6, outputs=3, depth=4, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        flow, mask = self.read(self.net, a - 0.5, b - 0.5).split(2, 1)
        warped = warp_both(a, b, torch.cat([-t * flow, (1 - t) * flow], 1))
        return blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)


class SuperSloMo(PairNet):
    """Two frames and t to the frame at t. One U-Net gives both flows; a second fits them to t and gives a mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flow = trunk(inputs=6, outputs=4, depth=6, width=width)
        self.refine = trunk(inputs=20, outputs=5, depth=6, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        both = self.read(self.flow, a - 0.5, b - 0.5)
        flows = flows_to_t(both, t)
        warped = warp_both(a, b, flows)
        change, mask = self.read(self.refine, a, b, both, flows, *warped).split(4, 1)
        warped = warp_both(a, b, flows + change)
        return blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)


class RRIN(PairNet):
    """Two frames and t to the frame at t. Four U-Nets in a row: flows, their correction, masks, and a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flow = trunk(inputs=6, outputs=4, depth=5, width=width)
        self.refine = trunk(inputs=10, outputs=4, depth=4, width=width)
        self.mask = trunk(inputs=16, outputs=2, depth=4, width=width)
        self.residual = trunk(inputs=9, outputs=3, depth=4, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        flows = flows_to_t(self.read(self.flow, a - 0.5, b - 0.5), t)
        flows = flows + self.read(self.refine, flows, a, b)
        warped = warp_both(a, b, flows)
        first, second = self.read(self.mask, flows, a, b, *warped).sigmoid().chunk(2, 1)
        blend = blend_visible(warped, first, second, t)
        return blend + self.read(self.residual, a, b, blend) / 10


class SepConv(PairNet):
    """Two frames to their middle frame, whatever t. Each pixel filters both with separable kernels of its own."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.radius = taps // 2
        self.net = trunk(inputs=6, outputs=4 * (2 * self.radius + 1), depth=6, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        height, width = a.shape[2:]
        offsets = torch.arange(-self.radius, self.radius + 1, device=a.device)
        prior = 3 * offsets.abs().log1p()[:, None, None]  # the kernels start narrow
        logits = self.read(self.net, a - 0.5, b - 0.5).unflatten(1, (4, -1))  # [B, 4, taps, H, W]
        kernels = (logits - prior).softmax(2)
        out = torch.zeros_like(a)
        for frame, vertical, horizontal in ((a, kernels[:, 0], kernels[:, 1]), (b, kernels[:, 2], kernels[:, 3])):
            padded = F.pad(frame, (self.radius,) * 4, mode="replicate")
            for i in range(len(offsets)):  # row by row: the taps x taps tensor would not fit
                windows = padded[:, :, i : i + height].unfold(3, width, 1).transpose(2, 3)  # [B, 3, taps, H, W]
                row = (windows * horizontal[:, None]).sum(2)
                out = out + vertical[:, i, None] * row / 2
        return out


class DAIN(PairNet):
    """Two frames and t to the frame at t, by depth-aware projection of the flows and a warp with learned filters.

    One U-Net gives each frame's flow, depth and filters; a second corrects the blend.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = trunk(inputs=6, outputs=2 * (2 + 1 + 16), depth=6, width=width)
        self.rectify = trunk(inputs=3 + 6 + 4, outputs=3, depth=2, width=width)

    @staticmethod
    def project(flow: Tensor, log_depth: Tensor) -> Tensor:
        """Carry each pixel's flow to where it lands, and turn it round. Near things win; holes keep their own."""
        height, width = flow.shape[2:]
        landing = pixel_grid(height, width, flow) + flow.permute(0, 2, 3, 1)  # [B, H, W, 2]
        x, y = landing.nan_to_num().floor().long().flatten(1, 2).unbind(2)  # [B, HW] each
        votes = torch.cat([-flow, torch.ones_like(log_depth)], 1)  # the ones sum the weights
        nearness = (-log_depth.clamp(-8, 8)).exp()
        votes = (votes * nearness).flatten(2)  # [B, 3, HW]
        sums = 1e-6 * votes
        for u, v in ((x, y), (x + 1, y), (x, y + 1), (x + 1, y + 1)):
            inside = ((u >= 0) & (u < width) & (v >= 0) & (v < height))[:, None]
            places = torch.where(inside, (v * width + u)[:, None], 0)
            sums = sums.scatter_add(2, places.expand_as(votes), votes * inside)
        return (sums[:, :2] / sums[:, 2:]).view_as(flow)

    @staticmethod
    def adaptive_warp(image: Tensor, flow: Tensor, filters: Tensor) -> Tensor:
        """4x4 taps, each weighted by its filter value and by the bilinear weight of its quadrant."""
        base = flow.floor()
        out = torch.zeros_like(image)
        for k, (dy, dx) in enumerate(itertools.product(range(-1, 3), repeat=2)):
            part_x, part_y = (flow - base).chunk(2, 1)
            along_x = part_x if dx > 0 else 1 - part_x
            along_y = part_y if dy > 0 else 1 - part_y
            start = 1 if dx in (0, 1) and dy in (0, 1) else 0  # untrained, this is a bilinear warp
            tap = backwarp(image, base.detach() + constant([dx, dy], flow)[:, None, None])
            out = out + tap * (along_x * along_y * (filters[:, k, None] / 20 + start))
        return out

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        outputs = self.read(self.net, a - 0.5, b - 0.5).chunk(2, 1)  # for each frame: flow, log depth, filters
        flows = []
        warped = []
        for frame, out, reach in zip((a, b), outputs, (t, 1 - t)):
            flow = self.project(reach * out[:, :2], out[:, 2:3])
            flows.append(flow)
            warped.append(self.adaptive_warp(frame, flow, out[:, 3:]))
        blend = (warped[0] + warped[1]) / 2
        return blend + self.read(self.rectify, blend, *warped, *flows) / 10


class Residual(nn.Sequential):
    """Its layers, added to their input."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ChannelGate(nn.Sequential):
    """Scales each channel by what its layers make of all the channels' means."""

    def forward(self, x: Tensor) -> Tensor:
        gates = super().forward(x.mean((2, 3))).sigmoid()  # [B, C]
        return x * gates[..., None, None]


def attention_block(channels: int) -> Residual:
    return Residual(
        nn.Conv2d(channels, channels, 3, 1, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(channels, channels, 3, 1, 1),
        ChannelGate(mlp(channels, math.ceil(channels / 16), channels)),
    )


class CAIN(PairNet):
    """Two frames to their middle frame, whatever t. No motion model: channel attention on 8x8 blocks of pixels."""

    def __init__(self, width: int, groups: int = 5, blocks: int = 12) -> None:
        super().__init__()
        channels = 6 * width
        body = Residual()
        for _ in range(groups):
            group = Residual(*(attention_block(channels) for _ in range(blocks)))
            group.append(nn.Conv2d(channels, channels, 3, 1, 1))
            body.append(group)
        self.net = nn.Sequential(
            nn.Conv2d(2 * 3 * 8 * 8, channels, 3, 1, 1),
            body,
            zeroed(nn.Conv2d(channels, 3 * 8 * 8, 3, 1, 1)),
        )

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        height, width = a.shape[2:]
        pair = torch.cat([a, b], 1)
        pair = pair - pair.mean((2, 3), keepdim=True)
        pair = F.pad(pair, (0, -width % 8, 0, -height % 8), mode="replicate")
        average = (a + b) / 2
        blocks = self.net(F.pixel_unshuffle(pair, 8))  # [B, 192, H / 8, W / 8]
        return average + F.pixel_shuffle(blocks, 8)[..., :height, :width] / 10


class PublishedCAIN(CAIN):
    """CAIN as its authors' weights need it: edges are reflected, and the output is added to the mean colour."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        for layer in self.net[1].modules():
            if isinstance(layer, nn.Conv2d):
                layer.padding_mode = "reflect"

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        height, width = a.shape[2:]
        pair = torch.cat([a, b], 1)
        means = pair.mean((2, 3), keepdim=True)
        extra_rows = -height % 128
        extra_columns = -width % 128
        top = extra_rows // 2
        left = extra_columns // 2
        mode = "reflect" if min(height, width) > 64 else "replicate"  # a reflection must be smaller than the frame
        pair = F.pad(pair - means, (left, extra_columns - left, top, extra_rows - top), mode=mode)
        frame = F.pixel_shuffle(self.net(F.pixel_unshuffle(pair, 8)), 8)
        return frame[..., top : top + height, left : left + width] + (means[:, :3] + means[:, 3:]) / 2


def cain_from_authors(loaded: dict) -> dict | None:
    """The file that CAIN's authors released, as a checkpoint of ours. None for any other file."""
    theirs = loaded.get("state_dict")
    if not isinstance(theirs, dict) or "module.encoder.interpolate.headConv.weight" not in theirs:
        return None
    with torch.device("meta"):  # only the names and shapes are wanted
        ours = PublishedCAIN(32).state_dict()
    if [tensor.numel() for tensor in theirs.values()] != [tensor.numel() for tensor in ours.values()]:
        return None
    weights = {}
    for (name, own), tensor in zip(ours.items(), theirs.values()):  # the layers come in the same order
        weights[f"backbone.{name}"] = tensor.reshape(own.shape)  # their gates are 1x1 convolutions
    config = {"model": "cain", "width": 32, "authors_cain": True}
    facts = {"trained_inner_steps": 0}
    return {"format": 1, "task": "interp", "step": 0, "config": config, "facts": facts, "model": weights}


# Running a backbone on footage.


def is_cut(a: Tensor, b: Tensor) -> bool:
    """Do two frames [1, 3, H, W] still disagree in their structure once motion is allowed for?"""
    a = F.adaptive_avg_pool2d(a, (72, 96))
    b = F.adaptive_avg_pool2d(b, (72, 96))
    contrast = torch.cat([a, b]).std((2, 3)).mean(1).max()
    gain = (0.2 / contrast).clamp(1, 16)  # dark footage is judged as if it were well lit; mere noise is not
    a = gain * a
    b = gain * b
    flow = blur(estimate_flow(a, b, 0.5), 8)  # stiff, or it would bend any picture into any other
    from_a = backwarp(a, -flow / 2)
    from_b = backwarp(b, flow / 2)
    detail_a = from_a - blur(from_a, 16)
    detail_b = from_b - blur(from_b, 16)
    likeness = F.cosine_similarity(detail_a.flatten(), detail_b.flatten(), dim=0)
    difference = (from_a - from_b).abs().mean()
    return bool(likeness < 0.45 and difference > 0.05)


def tile_spans(length: int, tile: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Along one axis: each tile's span, and the weight of each place in it. Tiles overlap by a quarter."""
    count = math.ceil(max(length - tile, 0) / (0.75 * tile)) + 1
    side = math.ceil(length / (0.75 * count + 0.25))  # no larger than needed, to spare time and memory
    ramp = torch.arange(1, side + 1, device=device) / side
    fade = torch.minimum(ramp, ramp.flip(0)) ** 2
    for start in np.linspace(0, length - side, count).astype(int):
        yield slice(start, start + side), fade


def in_tiles(network: Callable[..., Tensor], frames: Tensor, tile: int, motion: Tensor | None = None) -> Tensor:
    """A backbone on frames of any size, in tiles that fade into each other. It gets its part of `motion`, if any."""
    height, width = frames.shape[3:]
    if max(height, width) <= tile:
        return network(frames) if motion is None else network(frames, motion)
    total = torch.zeros_like(frames[:, 1])
    coverage = torch.zeros_like(frames[:, 1, :1])
    for rows, down in tile_spans(height, tile, frames.device):
        for columns, across in tile_spans(width, tile, frames.device):
            inputs = [frames[..., rows, columns]]
            if motion is not None:  # it has half the size, rounded up
                part = motion[..., rows.start // 2 :, columns.start // 2 :]
                inputs.append(part[..., : (len(down) + 1) // 2, : (len(across) + 1) // 2])
            total[..., rows, columns] += network(*inputs) * down[:, None] * across
            coverage[..., rows, columns] += down[:, None] * across
    return total / coverage


class Adaptable(nn.Module):
    """A backbone, with what meta-learning adds to it: inner-loop rates, and L2F's attenuation of its weights."""

    def __init__(self, backbone: nn.Module, rates: str, steps: int, attenuate: bool) -> None:
        super().__init__()
        self.backbone = backbone
        tensors = list(backbone.parameters())
        self.rates = nn.ParameterList()  # one for each of those tensors, in units of inner_lr
        if rates == "meta_sgd":
            self.rates.extend(torch.ones(tensor.shape) for tensor in tensors)
        elif rates == "per_tensor":
            self.rates.extend(torch.ones(max(steps, 1)) for _ in tensors)
        if attenuate:
            self.attenuator = mlp(len(tensors), len(tensors), len(tensors))  # mean gradients to a logit for each
            self.attenuation = nn.Parameter(torch.zeros(()))


# ---- Panoptic segmentation


def sample_places(maps: Tensor, places: Tensor) -> Tensor:
    """maps [B, C, H, W] at places [B, N, 2], given as (x, y) in 0..1. Returns [B, N, C]."""
    height, width = maps.shape[2:]
    points = places[:, :, None] * constant([width, height], places) - 0.5  # [B, N, 1, 2], in pixels
    return sample(maps, points)[..., 0].mT


def local_maximum(maps: Tensor, reach: int) -> Tensor:
    """Within `reach` pixels of each. Two thin windows are faster than a square one."""
    maps = F.max_pool2d(maps, (2 * reach + 1, 1), stride=1, padding=(reach, 0))
    return F.max_pool2d(maps, (1, 2 * reach + 1), stride=1, padding=(0, reach))


@full_precision
def local_contrast(image: Tensor, window: int) -> Tensor:
    """[B, 6, H, W]: each pixel's height above the darkest level nearby, over the range there and as a logarithm.

    Dim and bright objects then look alike, and a pixel's input does not depend on what else is in its tile.
    """
    height, width = image.shape[2:]
    cell = 4  # pixels: these levels are smooth, so they are taken on a coarse grid, which also averages noise away
    coarse = F.adaptive_avg_pool2d(image, (math.ceil(height / cell), math.ceil(width / cell)))
    reach = window // (2 * cell)
    darkest = -local_maximum(-coarse, reach)
    span = local_maximum(coarse - darkest, reach).amax(1, keepdim=True)  # one for all channels, so colours survive
    levels = F.avg_pool2d(F.pad(torch.cat([darkest, span], 1), [2] * 4, "replicate"), 5, stride=1)  # no steps
    darkest, span = resize(levels, (height, width)).split(3, 1)
    above = (image - darkest).clamp(min=0)
    relative = above / (span + 0.05)  # an empty region is not amplified without bound
    return torch.cat([4 * relative - 1, (above + 0.02).log() + 3], 1)  # both about -1 on the background


class Segmenter(nn.Module):
    """What the two stages share: what they know of their data, and a start from weights for other classes."""

    categories: list[data.Category]
    pixel_scale = 1.0  # the network's pixels for each pixel of a training image
    tiled = False  # True: any image is seen at that scale, in tiles; False: it is scaled to the view
    class_layer: str  # the name of the layer that has one output for each class

    def adopt(self, weights: dict[str, Tensor], old_facts: dict) -> dict[str, Tensor]:
        """Another run's weights, for our classes: those of the same name keep theirs, and the others start fresh."""
        old_names = [name for _, name, _ in old_facts["categories"]]
        adopted = dict(weights)
        for key in (f"{self.class_layer}.weight", f"{self.class_layer}.bias"):
            rows = self.state_dict()[key].clone()
            if key in weights and weights[key].shape[1:] == rows.shape[1:]:  # else the misfit is reported later
                for row, category in enumerate(self.categories):
                    if category.name in old_names:
                        rows[row] = weights[key][old_names.index(category.name)]
                adopted[key] = rows
        if new_names := [category.name for category in self.categories if category.name not in old_names]:
            data.say(f"new classes, whose outputs start fresh: {data.some(new_names)}")
        return adopted


class PointHead(nn.Module):
    """An MLP on upsampled features, evaluated at chosen points only.

    The first layer is linear, so it commutes with the upsampling and runs once a patch: the caller applies `first`.
    In: its result [B, hidden, h, w], places [B, N, 2], and optional details [B, N, D]. Out: logits [B, N, outputs].
    """

    def __init__(self, features: int, details: int, hidden: int, outputs: int, widths: Sequence[int] = ()) -> None:
        super().__init__()
        widths = widths or (hidden, hidden, 2 * hidden // 3 + 1)
        self.first = nn.Conv2d(features, widths[0], 1)
        self.rest = mlp(*widths, outputs)
        self.from_details = nn.Linear(details, widths[0], bias=False) if details else None

    def forward(self, first: Tensor, places: Tensor, details: Tensor | None) -> Tensor:
        hidden = sample_places(first, places).contiguous()  # [B, N, hidden]
        if self.from_details is not None:
            hidden = hidden + self.from_details(details)
        return self.rest(F.relu(hidden))


class Teacher(Segmenter):
    """Stage 1: a semantic and a boundary head on frozen DINOv2. A small U-Net adds what is finer than a patch.

    In: the backbone's features of a view [B, D, h, w], pixels of some part of that view [B, 3, H, W], and N points,
    as (x, y) in 0..1 both of the view (`places`) and of that part (`pixel_places`).
    Out: logits [B, N, classes + 1]. The last says that a point is in the interior of an instance, off its rim.
    """

    POINTS_AT_ONCE = 8192  # keeps the heads' activations in the processor's cache
    DETAIL_GAIN = 8  # a fresh U-Net's output is faint beside DINOv2's features

    def __init__(
        self,
        backbone: Dino,
        classes: int,
        hidden: int,
        detail: int,
        semantic_widths: Sequence[int] = (),
        boundary_widths: Sequence[int] = (),
        normed: bool = True,
        contrast_window: int = 0,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.classes = classes
        self.normed = normed  # False: the features before DINOv2's last LayerNorm
        self.contrast_window = contrast_window
        self.detail = UNet(6 if contrast_window else 3, 2 * detail, depth=3, width=detail) if detail else None
        self.semantic = PointHead(backbone.width, 2 * detail, hidden, classes, semantic_widths)
        self.boundary = PointHead(backbone.width, 2 * detail, hidden, 1, boundary_widths)
        self.class_layer = f"semantic.rest.{len(self.semantic.rest) - 1}"

    def standardize(self, pixels: Tensor) -> Tensor:
        if self.contrast_window:
            return local_contrast(pixels, self.contrast_window)
        as_one_channel = pixels.flatten(1)[:, None]  # one mean and deviation for an image, so colours survive
        return F.instance_norm(as_one_channel, eps=1e-3).view_as(pixels)

    def forward(self, features: Tensor, pixels: Tensor, places: Tensor, pixel_places: Tensor) -> Tensor:
        for_semantic = self.semantic.first(features).contiguous()  # [B, hidden, h, w]
        for_boundary = self.boundary.first(features).contiguous()
        detail_maps = None
        if self.detail:
            detail_maps = self.DETAIL_GAIN * self.detail(self.standardize(pixels))  # [B, 2 * detail, H, W]

        chunks = []
        for start in range(0, places.shape[1], self.POINTS_AT_ONCE):
            chunk = slice(start, start + self.POINTS_AT_ONCE)
            details = None if detail_maps is None else sample_places(detail_maps, pixel_places[:, chunk])
            semantic = self.semantic(for_semantic, places[:, chunk], details)
            interior = self.boundary(for_boundary, places[:, chunk], details)
            chunks.append(torch.cat([semantic, interior], 2))
        return torch.cat(chunks, 1)

    def dense(self, image: Tensor, height: int, width: int) -> Tensor:
        """Probabilities [classes + 1, height, width] of class and of interior, on a grid over image [1, 3, H, W]."""
        centres = pixel_grid(height, width, image).view(1, -1, 2) + 0.5
        places = centres / constant([width, height], centres)
        logits = self(self.backbone(image, self.normed), image, places, places)[0]  # [height * width, classes + 1]
        probabilities = torch.cat([logits[:, :-1].softmax(1), logits[:, -1:].sigmoid()], 1)
        return probabilities.T.unflatten(1, (height, width))

    def probabilities(
        self, image: np.ndarray, view: Sequence[int], size: Sequence[int], scales: Sequence[int], device: torch.device
    ) -> Tensor:
        """[classes + 1, *size], the mean over scales. At scale n, each of n x n tiles is enlarged to the view."""
        height, width = size
        total = torch.zeros(self.classes + 1, height, width, device=device)
        for n in scales:
            for (top, bottom), (left, right) in itertools.product(equal_spans(height, n), equal_spans(width, n)):
                box = (  # in the image's own pixels
                    left * image.shape[1] / width,
                    top * image.shape[0] / height,
                    right * image.shape[1] / width,
                    bottom * image.shape[0] / height,
                )
                tile = to_tensor(data.resize(image, view[0], view[1], box), device)
                total[:, top:bottom, left:right] += self.dense(tile, bottom - top, right - left) / len(scales)
        return total


def equal_spans(length: int, count: int) -> list[tuple[int, int]]:
    """Start and stop of `count` nearly equal parts of a length, less the empty ones."""
    edges = [round(i * length / count) for i in range(count + 1)]
    return [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


class Student(Segmenter):
    """Stage 2, in one pass, after Panoptic-DeepLab: a U-Net, which a backbone's features may join at the bottom.

    In: images [B, 3, H, W]. Out: class logits [B, classes, H, W], a heat map of the instances' centres [B, 1, H, W],
    and each pixel's way to its centre [B, 2, H, W], as (dy, dx) in units of the heat map's sigma.
    """

    class_layer = "semantic"

    def __init__(
        self, backbone: Dino | ResNet | None, classes: int, width: int, depth: int, contrast_window: int = 0
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.contrast_window = contrast_window
        context = backbone.width if backbone else 0
        self.unet = UNet(6 if contrast_window else 3, 2 * width, depth, width, norm=True, context=context)
        self.semantic = nn.Conv2d(2 * width, classes, 1)
        self.centre = zeroed(nn.Conv2d(2 * width, 1, 1))  # nearly all of a heat map is 0
        self.offset = nn.Conv2d(2 * width, 2, 1)

    def forward(self, image: Tensor) -> list[Tensor]:
        normed = imagenet_normalize(image)
        context = None
        if isinstance(self.backbone, Dino):
            context = self.backbone(image)  # it normalises by itself
        elif self.backbone:
            context = self.backbone(normed)
        pixels = local_contrast(image, self.contrast_window) if self.contrast_window else normed
        hidden = F.relu(self.unet(pixels, context))  # [B, 2 * width, H, W]
        return [head(hidden).float() for head in (self.semantic, self.centre, self.offset)]


def shifted_copies(maps: Tensor) -> list[Tensor]:
    """maps [C, H, W], shifted in each of eight directions by 2 pixels and by 5."""
    height, width = maps.shape[1:]
    padded = F.pad(maps, [5] * 4, "replicate")
    shifted = []
    for distance, dy, dx in itertools.product((2, 5), (-1, 0, 1), (-1, 0, 1)):
        if dy or dx:
            top = 5 + distance * dy
            left = 5 + distance * dx
            shifted.append(padded[:, top : top + height, left : left + width])
    return shifted


def snap_to_edges(probabilities: Tensor, image: Tensor, rounds: int) -> Tensor:
    """Average probabilities [C, H, W] among neighbours of like colour in image [3, H, W].

    Outlines from 14-pixel patches then move onto the picture's own edges.
    """
    differences = torch.stack([(other - image).abs().mean(0) for other in shifted_copies(image)])  # [16, H, W]
    tolerance = differences.mean(0) / 2 + 0.002  # relative, so that it works in shade too
    weights = (-differences / tolerance).softmax(0)
    for _ in range(rounds):
        others = shifted_copies(probabilities)
        probabilities = torch.zeros_like(probabilities)
        for weight, other in zip(weights, others):
            probabilities += weight * other
    return probabilities


def fading_spans(length: int, tile: int, overlap: int) -> list[tuple[slice, Tensor]]:
    """Overlapping parts of a length, each about `tile` long, with weights that fade to their ends and sum to 1."""
    count = max(math.ceil((length - overlap) / (1.3 * tile - overlap)), 1)  # a little over saves a whole row of tiles
    spans = [slice(start, stop + overlap) for start, stop in equal_spans(length - overlap, count)]
    if count == 1:
        return [(slice(0, length), torch.ones(length))]
    fades = []
    total = torch.zeros(length)
    for span in spans:
        steps = torch.arange(1.0, span.stop - span.start + 1)
        fades.append(torch.minimum(steps, steps.flip(0)).clamp(max=overlap) ** 2)  # a tile's rim is least sure
        total[span] += fades[-1]
    return [(span, fade / total[span]) for span, fade in zip(spans, fades)]


def blend_tiles(
    run: Callable[[np.ndarray], Tensor], image: np.ndarray, tile: Sequence[int], overlap: int
) -> Iterator[Tensor]:
    """Blend the maps [C, h, w] that `run` gives for each tile. Yields finished rows [C, n, W], from the top down."""
    height, width = image.shape[:2]
    row_spans = fading_spans(height, tile[0], overlap)
    column_spans = fading_spans(width, tile[1], overlap)
    unfinished = None  # the rows that this band shares with the one above
    for rows, row_weights in row_spans:
        band = torch.empty(0)
        for columns, column_weights in column_spans:
            maps = run(image[rows, columns])
            if columns.start == 0:
                band = maps.new_zeros(len(maps), maps.shape[1], width)
            band[:, :, columns] += maps * (row_weights[:, None] * column_weights).to(maps.device)
        if unfinished is not None:
            band[:, :overlap] += unfinished
        unfinished = band[:, -overlap:]
        yield band if rows.stop == height else band[:, :-overlap]


components = data.components  # label files need it too


def nearest(points: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """For each of points [N, 2], the index of the nearest of sites [M, 2]."""
    if len(points) > 4096 and len(sites) > 256:  # a large field: halve it, and drop the sites out of each half's reach
        found = np.zeros(len(points), int)
        order = points[:, np.ptp(points, axis=0).argmax()].argsort()
        for half in np.array_split(order, 2):
            middle = points[half].mean(0)
            radius = np.linalg.norm(points[half] - middle, axis=1).max()
            distances = np.linalg.norm(sites - middle, axis=1)
            in_reach = np.flatnonzero(distances <= distances.min() + 2 * radius + 1)
            found[half] = in_reach[nearest(points[half], sites[in_reach])]
        return found

    origin = sites[0]  # small coordinates keep float32 exact
    queries = torch.tensor(points - origin, dtype=torch.float32)
    targets = torch.tensor(sites - origin, dtype=torch.float32)
    half_squares = targets.square().sum(1) / 2
    chunk_size = max(2**18 // len(sites), 1)  # bounds the table of distances
    indices = []
    for chunk in queries.split(chunk_size):
        table = torch.addmm(half_squares, chunk, targets.T, alpha=-1)  # |q - t|² / 2, less a constant for each q
        indices.append(table.numpy().argmin(1))
    return np.concatenate(indices)


def indices_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    order = values.argsort(kind="stable")
    kinds, starts = np.unique(values[order], return_index=True)
    return dict(zip(kinds.tolist(), np.split(order, starts[1:])))


def share_out(
    blobs: np.ndarray, pixels: np.ndarray, aims: np.ndarray, sites: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """An instance for each of pixels [N, 2]: the owner of the site, in its own blob, that is nearest to its aim."""
    pixel_blobs = blobs[*pixels.T]
    instances = owners.max(initial=0) + pixel_blobs  # a blob without a site is one instance
    sites_in = indices_by_value(blobs[*sites.T])
    for blob, members in indices_by_value(pixel_blobs).items():
        if blob in sites_in:
            candidates = owners[sites_in[blob]]
            is_contested = candidates.min() < candidates.max()
            instances[members] = candidates[nearest(aims[members], sites[sites_in[blob]]) if is_contested else 0]
    return instances


def find_cores(blobs: np.ndarray, interior: np.ndarray, min_core: float) -> np.ndarray:
    """Number the connected parts of each blob's interior that have `min_core` pixels. 0 elsewhere."""
    inner = np.where(interior, blobs, 0)
    parts = components(inner)
    is_large = np.bincount(parts.ravel()) >= min_core
    return np.where(is_large[parts] & (inner > 0), parts + 1, 0)


def find_rims(cores: np.ndarray) -> np.ndarray:
    """True on the pixels of a core that have one of their four neighbours outside it."""
    padded = np.pad(cores, 1)
    enclosed = np.ones(cores.shape, bool)
    for neighbour in (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]):
        enclosed &= neighbour == cores
    return (cores > 0) & ~enclosed


def fuse(classes: np.ndarray, interior: np.ndarray, is_thing: np.ndarray, min_core: float) -> np.ndarray:
    """Instance numbers [H, W], 0 on stuff. Each blob of a thing class is shared out among its interior cores."""
    on_thing = is_thing[classes]
    blobs = np.where(on_thing, components(classes) + 1, 0)
    cores = find_cores(blobs, interior, min_core)

    # The pixels in no core join the nearest core of their blob, whose nearest pixel is always on its rim.
    rim = np.argwhere(find_rims(cores))  # [N, 2]: (y, x)
    loose = np.argwhere(on_thing & (cores == 0))
    cores[*loose.T] = share_out(blobs, loose, loose, rim, owners=cores[*rim.T])
    return cores


MIN_PEAK = 0.1  # of the heat map, for a centre
PEAK_WINDOW = 7  # pixels: a centre is the highest point of a square with this side


def find_peaks(centre: Tensor, limit: int | None = None, window: int = PEAK_WINDOW) -> np.ndarray:
    """The (y, x) of the `limit` highest peaks of a heat map [1, H, W], highest first."""
    is_peak = (centre > MIN_PEAK) & (centre == local_maximum(centre, window // 2))
    order = centre[is_peak].argsort(descending=True, stable=True)
    return is_peak[0].nonzero()[order[:limit]].cpu().numpy()


def group(classes: np.ndarray, centre: Tensor, offset: Tensor, is_thing: np.ndarray, limit: int) -> np.ndarray:
    """Instance numbers, 0 on stuff: each thing pixel joins the peak of centre [1, H, W] nearest to where it points."""
    peaks = find_peaks(centre, limit)
    pixels = np.argwhere(is_thing[classes])  # [N, 2]: (y, x)
    instances = np.zeros(classes.shape, np.int32)
    if len(peaks) and len(pixels):
        ways = offset.cpu().numpy()[:, *pixels.T].T  # [N, 2]
        instances[*pixels.T] = 1 + nearest(pixels + ways, peaks)
    return instances


def group_in_blobs(on_thing: np.ndarray, centre: Tensor, offset: Tensor, window: int) -> np.ndarray:
    """As `group`, for any number of small objects: a pixel can join only a peak in its own connected blob."""
    blobs = np.where(on_thing, components(on_thing) + 1, 0)
    peaks = find_peaks(centre, window=window)
    pixels = np.argwhere(on_thing)
    aims = pixels + offset.cpu().numpy()[:, *pixels.T].T
    blobs[*pixels.T] = share_out(blobs, pixels, aims, peaks, owners=np.arange(1, len(peaks) + 1))
    return blobs


def majority_classes(classes: np.ndarray, instances: np.ndarray, count: int) -> np.ndarray:
    """The map of `count` classes, with each instance in the class that most of its pixels have."""
    inside = instances > 0
    votes = np.zeros((instances.max() + 1, count), int)
    np.add.at(votes, (instances[inside], classes[inside]), 1)
    voted = classes.copy()
    voted[inside] = votes.argmax(1)[instances[inside]]
    return voted


# From a picture of any size to its segments. The image is resized to the network's view, and its maps may be finer.

CONV_TILE = 512  # pixels: without DINOv2, a tile need not be the size of a training view
TILE_OVERLAP = 48  # pixels that two tiles share, in the network's view


class SegmentSettings(Protocol):
    """What the functions below read of train_panoptic.py's Config, where each is explained."""

    view: tuple[int, int]
    object_size: int
    pixel_scale: float
    scales: tuple[int, ...]
    boundary_scales: tuple[int, ...]
    mirror: bool
    snap: int
    interior: float
    sigma: int
    max_instances: int
    min_area: float
    min_stuff_area: float
    min_confidence: float


def view_size(height: int, width: int, cfg: SegmentSettings) -> list[int]:
    """The height and width at which the network sees an image."""
    to_cover_view = max(cfg.view[0] / height, cfg.view[1] / width)
    scale = min(to_cover_view, 4 * max(cfg.view) / max(height, width))  # a thin strip must not grow without bound
    return [max(round(side * scale), 1) for side in (height, width)]


def tile_scale(model: Teacher | Student, cfg: SegmentSettings) -> float:
    """The network's pixels for each of the image's, if it predicts in tiles; else 0."""
    return cfg.pixel_scale or (model.pixel_scale if model.tiled and cfg.object_size else 0)


def fineness(model: Teacher | Student, cfg: SegmentSettings) -> float:
    """The pixels of the maps for each pixel of the network's view. Maps are never finer than the image."""
    scale = tile_scale(model, cfg)
    finest = 1.0
    if isinstance(model, Teacher):
        finest = max(cfg.scales + cfg.boundary_scales) / (1 if model.detail else 2)  # patches hold no finer detail
    return min(2 * finest, 1 / scale) if scale else finest


def network_maps(
    model: Teacher | Student,
    image: np.ndarray,
    view: list[int],
    size: list[int],
    cfg: SegmentSettings,
    device: torch.device,
) -> Tensor:
    """Maps [C, *size] of an image seen at `view`: class probabilities, then the interior's, or centre and offset."""
    if isinstance(model, Teacher):
        maps = model.probabilities(image, view, size, cfg.scales, device)
        if cfg.boundary_scales:
            maps[-1] = model.probabilities(image, view, size, cfg.boundary_scales, device)[-1]
        return maps
    logits, centre, offset = model(to_tensor(data.resize(image, view[0], view[1]), device))
    maps = torch.cat([logits.softmax(1), centre, offset], 1)
    return resize(maps, tuple(size))[0]


def picture_maps(model: Teacher | Student, cfg: SegmentSettings, device: torch.device, image: np.ndarray) -> Tensor:
    """The maps of a whole scene, or of one tile."""
    height, width = image.shape[:2]
    fine = fineness(model, cfg)
    if tile_scale(model, cfg):  # a tile comes at the size of its maps
        size = [height, width]
        view = [max(round(side / fine), 1) for side in size]
    else:
        view = view_size(height, width, cfg)
        size = [min(side, math.ceil(shown * fine)) for side, shown in zip(image.shape, view)]
        if isinstance(model, Student):
            size = view
    maps = network_maps(model, image, view, size, cfg, device)
    if cfg.mirror and (isinstance(model, Teacher) or tile_scale(model, cfg)):
        mirrored = network_maps(model, image[:, ::-1], view, size, cfg, device).flip(2)
        if isinstance(model, Student):
            mirrored[-1] *= -1  # dx
        maps = (maps + mirrored) / 2
    if cfg.snap:
        classes = len(model.categories)
        guide = to_tensor(data.resize(image, size[0], size[1]), device)[0]
        maps[:classes] = snap_to_edges(maps[:classes], guide, cfg.snap)
    return maps


def image_maps(
    model: Teacher | Student, image: np.ndarray, cfg: SegmentSettings, device: torch.device
) -> Iterator[Tensor]:
    """An image's maps in bands of rows, so that a large one's class probabilities are never held all at once."""
    run = functools.partial(picture_maps, model, cfg, device)
    height, width = image.shape[:2]
    scale = tile_scale(model, cfg)
    if not scale:
        is_shrunk = view_size(height, width, cfg)[0] < height * min(model.pixel_scale, 1) / 2
        if is_shrunk and any(category.isthing for category in model.categories):
            data.warn_once(
                "large images are shrunk to the view, and small objects in them are lost; "
                f"for a wider field of objects as large as in training, give --pixel_scale={model.pixel_scale:.3g}"
            )
        yield run(image)
        return
    fine = fineness(model, cfg)
    image = data.resize(image, max(round(height * scale * fine), 1), max(round(width * scale * fine), 1))
    view = cfg.view if isinstance(model.backbone, Dino) else (CONV_TILE, CONV_TILE)
    tile = [max(round(side * fine), 4) for side in view]
    overlap = max(min(round(TILE_OVERLAP * fine), min(tile) // 4), 1)
    yield from blend_tiles(run, image, tile, overlap)


def join_bands(bands: Iterable[Tensor], count: int) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """Each pixel's likeliest of `count` classes, its probability, and the maps that follow the classes'."""
    classes = []
    confidences = []
    extras = []
    for band in bands:
        confidence, likeliest = band[:count].max(0)
        classes.append(likeliest.short().cpu().numpy())
        confidences.append(confidence.cpu().numpy())
        extras.append(band[count:].to("cpu", copy=True))  # a view would keep the whole band alive
    return np.concatenate(classes), np.concatenate(confidences), torch.cat(extras, 1)


def to_segments(
    model: Teacher | Student, bands: Iterable[Tensor], size: tuple, cfg: SegmentSettings
) -> tuple[data.Panoptic, np.ndarray]:
    """Segments at the image's `size`, and each one's mean class probability. Instances are found across all tiles."""
    is_thing = data.thing_flags(model.categories)
    classes, confidence, extra = join_bands(bands, len(is_thing))

    tiled = tile_scale(model, cfg) > 0
    fine = fineness(model, cfg)
    unit_area = math.prod(cfg.view) * fine**2 if tiled else classes.size  # of which the minimum areas are shares
    if isinstance(model, Teacher):
        instances = fuse(classes, (extra[0] > cfg.interior).numpy(), is_thing, cfg.min_area * unit_area)
    else:
        centre = extra[:1]
        offset = extra[1:].mul_(cfg.sigma * fine)  # in pixels of the maps
        if tiled:
            instances = group_in_blobs(is_thing[classes], centre, offset, round(PEAK_WINDOW * fine))
        else:
            instances = group(classes, centre, offset, is_thing, cfg.max_instances)
        classes = majority_classes(classes, instances, len(is_thing))
    ids, kinds, crowd = data.from_maps(classes, instances, is_thing)

    # Void: segments that are small or unsure, and the thing pixels that found no instance.
    areas = np.bincount(ids.ravel(), minlength=len(kinds))
    confidences = np.bincount(ids.ravel(), confidence.ravel(), len(kinds)) / areas.clip(min=1)
    min_areas = unit_area * np.where(is_thing[kinds], cfg.min_area, cfg.min_stuff_area)
    kept = (areas >= min_areas) & (confidences >= cfg.min_confidence) & ~crowd
    ids[~kept[ids]] = 0
    ids = data.resize(ids, size[0], size[1], nearest=True)
    return data.Panoptic(ids, kinds, np.zeros_like(crowd)), confidences


# ---- Shape. A model maps an image to a curve: a polynomial in arc length s, in metres in the robot's base frame


def curve_basis(s: Tensor, degree: int) -> Tensor:
    """Legendre polynomials of 2s - 1, in a last dimension. They span the powers of s but are well conditioned."""
    x = 2 * s - 1
    terms = [torch.ones_like(s), 2 * s - 1]
    for n in range(1, degree):  # Bonnet's recursion
        terms.append(((2 * n + 1) * x * terms[n] - n * terms[n - 1]) / (n + 1))
    return torch.stack(terms, -1)


def fit_curve(points: Tensor, s: Tensor, weight: Tensor, degree: int, ridge: float = 1e-8) -> Tensor:
    """Weighted least squares in float64: points [B, N, 3] at s [B, N] to coefficients [B, degree + 1, 3]."""
    basis = curve_basis(s.double(), degree)  # [B, N, degree + 1]
    weight = weight.double() + 1e-12  # all weights may be zero
    weight = weight / weight.sum(1, keepdim=True)  # so that the ridge means the same for any N
    weighted = (basis * weight[..., None]).mT  # [B, degree + 1, N]
    identity = torch.eye(degree + 1, dtype=basis.dtype, device=basis.device)
    gram = weighted @ basis + ridge * identity
    coefficients, _ = torch.linalg.solve_ex(gram, weighted @ points.double())  # solve() would wait for the device
    return coefficients


def with_coordinates(image: Tensor) -> Tensor:
    """[B, 3, H, W] to [B, 5, H, W]: u to the right and v up, in -1..1, before the colours."""
    batch, _, height, width = image.shape
    u = torch.linspace(-1, 1, width, device=image.device)
    v = -torch.linspace(-1, 1, height, device=image.device)
    planes = torch.stack(torch.meshgrid(u, v, indexing="xy"))  # [2, H, W]
    stacked = torch.cat([planes.expand(batch, -1, -1, -1), image], 1)
    return stacked.contiguous(memory_format=torch.channels_last)


class CurveRegressor(nn.Module):
    """An image [B, 3, size, size] to the polynomial's coefficients [B, degree + 1, 3], and no votes.

    Strided convolutions shrink the image 32 times, and an MLP reads the whole of the last map.
    """

    LAYERS = ((1, 2), (2, 2), (4, 2), (4, 1), (6, 2), (6, 1), (8, 2))  # channels in units of width, and stride

    def __init__(self, width: int, degree: int, size: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential()
        channels = 5  # u, v and the colours
        for times, stride in self.LAYERS:
            self.encoder.append(nn.Conv2d(channels, times * width, 3, stride, padding=1, bias=False))
            self.encoder.append(nn.BatchNorm2d(times * width))
            self.encoder.append(nn.SiLU())
            channels = times * width
            size = math.ceil(size / stride)
        self.head = nn.Sequential(
            nn.Linear(channels * size * size, 16 * width),
            nn.SiLU(),
            zeroed(nn.Linear(16 * width, 3 * (degree + 1))),  # starts at the mean curve
        )

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = self.encoder(with_coordinates(image)).flatten(1)
        outputs = full_precision(self.head)(features)  # bf16 would round off 0.2 mm
        outputs = outputs.view(len(image), -1, 3).double()  # [B, degree + 1, 3]
        order = torch.arange(outputs.shape[1], device=image.device)[:, None]
        return outputs / 2**order / 4, []  # a smooth curve's terms shrink with their order


class LeakyBlock(nn.Module):
    """MoSSNet's residual block: [B, inputs, H, W] to [B, outputs, H, W]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.LeakyReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
        )
        projection = nn.Sequential(  # made even where unused, so that a seed's later layers start the same
            nn.Conv2d(inputs, outputs, 1),
            nn.BatchNorm2d(outputs),
        )
        self.skip = projection if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.main(x) + self.skip(x))


class VoteDecoder(nn.Module):
    """The encoder's maps, finest first, to [B, outputs, h, w]. Each level doubles the side and joins a finer map."""

    def __init__(self, widths: list[int], levels: int, outputs: int) -> None:
        super().__init__()
        coarse_first = widths[::-1]
        self.blocks = nn.ModuleList()
        for level in range(levels):
            shuffled = coarse_first[level] // 4  # a pixel shuffle trades four channels for four pixels
            width = coarse_first[level + 1]
            self.blocks.append(LeakyBlock(shuffled + width, width))
        self.last = nn.Conv2d(coarse_first[levels], outputs, 1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        *finer_maps, x = maps
        for block, finer in zip(self.blocks, reversed(finer_maps)):
            x = F.pixel_shuffle(x, 2)
            x = block(torch.cat([x, finer], 1))
        return full_precision(self.last)(x)


class CurveVoter(nn.Module):
    """MoSSNet: every pixel votes for a 3D point at an arc length, with a weight, and a curve is fitted to the votes.

    An image [B, 3, H, W] to coefficients [B, degree + 1, 3] and the votes: their weights and arc lengths, each
    [B, 1, h, w], their distances from the fitted curve [B, h * w], and their points [B, h * w, 3].
    The published network has width 64, three decoders, no patches and a vote at every pixel.
    """

    def __init__(self, width: int, degree: int, decoders: int, patch: int, vote_stride: int) -> None:
        super().__init__()
        self.degree = degree
        self.entry = nn.Sequential(
            nn.Conv2d(5, width, patch, stride=patch),
            nn.LeakyReLU(),
        )
        self.stem = Residual(
            nn.Conv2d(width, width, 3, padding=1),
            nn.LeakyReLU(),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.LeakyReLU(),
            nn.BatchNorm2d(width),
        )
        widths = [width, 2 * width, 4 * width, 4 * width, 4 * width]  # at 1, 2, 4, 8 and 16 patches a cell
        self.blocks = nn.ModuleList(LeakyBlock(inputs, outputs) for inputs, outputs in itertools.pairwise(widths))
        levels = int(math.log2(16 / vote_stride))
        channels = [5] if decoders == 1 else [3, 1, 1]  # point, arc length and weight
        self.decoders = nn.ModuleList(VoteDecoder(widths, levels, outputs) for outputs in channels)

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        maps = [self.stem(self.entry(with_coordinates(image)))]
        for block in self.blocks:
            maps.append(block(F.max_pool2d(maps[-1], 2)))
        votes = torch.cat([decoder(maps) for decoder in self.decoders], 1)  # [B, 5, h, w]
        points, s, weight = votes.split([3, 1, 1], 1)
        s = (4 * s).sigmoid()  # votes that start spread along the curve make a sound fit
        weight = weight.sigmoid()
        points = points.flatten(2).mT / 8  # [B, h * w, 3], in robot lengths
        coefficients = fit_curve(points, s.flatten(1), weight.flatten(1), self.degree, ridge=1e-6)
        fitted = curve_basis(s.flatten(1).double(), self.degree) @ coefficients
        strays = (fitted - points).norm(dim=2)
        return coefficients, [weight, s, strays, points]


def strip_layer(inputs: int, outputs: int, kernel: int, stride: tuple[int, int], padding: tuple[int, int]) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def view_grid(rig: data.Rig, points: Tensor) -> Tensor:
    """Points [..., 3] of the base's frame to where grid_sample finds them in the model's view: [..., 2] in -1..1."""
    columns, rows = data.project_to_view(rig, points, 2, 2)  # in a view two pixels wide, -0.5..1.5
    return (torch.stack([columns, rows], -1) - 0.5).nan_to_num()


class Strip(NamedTuple):
    """What a StripReader finds."""

    curve: Tensor  # [B, 51, 3] in metres, corrected
    on_robot: Tensor  # [B]: the logit that this curve lies on a robot
    band: Tensor  # [B, 2, PARTS] in radii: the robot's middle in each part of the strip, and its width less 2
    grid: Tensor  # [B, ROWS, COLUMNS, 2]: where the strip was cut from the image


class StripReader(nn.Module):
    """An image [B, 3, H, W] and a curve [B, 51, 3] to a better curve, from a close look along the first.

    The picture is straightened into a strip that follows the curve. If the curve is right, the robot fills a band of
    one radius on either side, from s = 0 to 1. A band off the middle means a miss to the side, one of the wrong length
    a miss along the curve, and one that widens or narrows a miss in depth: all are small, nearly linear measurements.
    """

    ROWS = 128
    COLUMNS = 32
    PARTS = 16  # rows of the last map
    OVERHANG = (5, 8)  # points of the curve's spacing by which the strip passes the base and the tip
    REACH = 3  # radii on either side

    def __init__(self, rig: data.Rig, width: int, degree: int) -> None:
        super().__init__()
        self.rig = rig
        self.camera = nn.Buffer(torch.tensor(data.camera_position(rig), dtype=torch.float32), persistent=False)
        basis = curve_basis(torch.linspace(0, 1, data.CURVE_POINTS, dtype=torch.float64), degree)  # [51, degree + 1]
        self.smooth = nn.Buffer((basis @ basis.pinverse()).float(), persistent=False)  # the nearest polynomial
        shrunk = basis / 2 ** torch.arange(degree + 1)  # a smooth correction's terms shrink with their order
        self.basis = nn.Buffer(shrunk.float(), persistent=False)
        self.encoder = nn.Sequential(
            strip_layer(3, width, 4, stride=(4, 2), padding=(0, 1)),  # [B, width, 32, 16]
            strip_layer(width, 2 * width, 3, stride=(2, 1), padding=(1, 1)),  # [B, 2 * width, 16, 16]
            strip_layer(2 * width, 2 * width, 3, stride=(1, 2), padding=(1, 1)),  # [B, 2 * width, 16, 8]
            strip_layer(2 * width, 3 * width, 3, stride=(1, 2), padding=(1, 1)),  # [B, 3 * width, 16, 4]
        )
        self.part = nn.Linear(3 * width * 4, 2 * width)  # the first two outputs are the band's middle and width
        self.head = nn.Sequential(
            nn.Linear(self.PARTS * 2 * width + 3 * 10, 8 * width),  # the parts, and ten tangents of the curve
            nn.SiLU(),
            nn.Linear(8 * width, 8 * width),
            nn.SiLU(),
        )
        self.last = zeroed(nn.Linear(8 * width, 1 + 3 * (degree + 1)))  # starts as no correction

    @full_precision
    def follow(self, curve: Tensor) -> tuple[Tensor, Tensor]:
        """The strip's grid, and at each point the unit vectors along, across and away from the camera [B, 51, 3, 3]."""
        before, after = self.OVERHANG
        steps = torch.arange(1, after + 1, device=curve.device)[:, None]
        lead_in = curve[:, :1] + steps[:before].flip(0) * (curve[:, :1] - curve[:, 1:2])
        lead_out = curve[:, -1:] + steps * (curve[:, -1:] - curve[:, -2:-1])
        points = torch.cat([lead_in, curve, lead_out], 1)  # [B, 64, 3]
        away = F.normalize(points - self.camera, dim=2)
        (tangents,) = torch.gradient(points, dim=1)
        across = F.normalize(torch.linalg.cross(away, tangents), dim=2)
        along = torch.linalg.cross(across, away)
        reach = self.REACH * self.rig.radius * across
        sides = torch.stack([points - reach, points + reach], 2)  # [B, 64, 2, 3]
        borders = view_grid(self.rig, sides).movedim(3, 1)  # [B, 2, 64, 2]
        grid = F.interpolate(borders, (self.ROWS, self.COLUMNS), mode="bilinear", align_corners=True)
        return grid.movedim(1, 3), torch.stack([along, across, away], 2)[:, before:-after]

    @full_precision
    def correct(self, features: Tensor, curve: Tensor, axes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first three fields of a Strip, from the encoder's last map."""
        parts = self.part(features.movedim(1, 3).flatten(2))  # [B, PARTS, 2 * width]
        band = parts[..., :2].mT / 4  # so that the head feels a change of a few per cent
        pose = (curve[:, 5::5] - curve[:, :-5:5]) * 20 / self.rig.length  # [B, 10, 3]: twice the tangents
        hidden = self.head(torch.cat([parts.flatten(1), pose.flatten(1)], 1))
        outputs = self.last(hidden)
        coefficients = outputs[:, 1:].unflatten(1, (-1, 3))  # [B, degree + 1, 3]
        moves = self.basis @ coefficients * self.rig.length / 16  # [B, 51, 3]: along, across and away
        corrected = curve + (moves[..., None] * axes).sum(2)
        return self.smooth @ corrected, outputs[:, 0], band

    def forward(self, image: Tensor, curve: Tensor) -> Strip:
        curve = curve.detach().float()  # each pass learns from its own loss
        grid, axes = self.follow(curve)
        strip = F.grid_sample(image, grid, align_corners=False)  # [B, 3, ROWS, COLUMNS]
        strip = strip - strip.mean((2, 3), keepdim=True)
        strip = F.layer_norm(strip, strip.shape[1:], eps=1e-3)  # a faint robot then looks like a clear one
        features = self.encoder(strip.contiguous(memory_format=torch.channels_last))
        curve, on_robot, band = self.correct(features, curve, axes)
        return Strip(curve, on_robot, band, grid)


class ShapeReading(NamedTuple):
    """Everything that a ShapeModel makes of a batch."""

    curves: list[Tensor]  # [B, 51, 3] in metres: the network's, and then each strip's correction of it
    votes: list[Tensor]
    strips: list[Strip]


class ShapeModel(nn.Module):
    """An image [B, 3, H, W] to a curve [B, 51, 3] in metres, and the network's votes.

    `net` is any module that maps the image to coefficients [B, terms, 3], alone or with a list of votes. They are
    those of `curve_basis`, for the curve's offset from the mean curve, in robot lengths. With `readers`, it sees the
    image `zoom` times smaller, and they correct its curve in turn. `facts` tell how to crop a frame and judge a curve.
    """

    LENGTH_TOLERANCE = 0.1  # a curve that is longer or shorter than the robot by more than this share is not ok
    ON_ROBOT = 4  # the logit from which a curve lies on a robot: 98 %, as some things in photos look much like one

    def __init__(
        self,
        net: nn.Module,
        mean_curve: list,
        readers: Sequence[StripReader] = (),
        zoom: int = 1,
        facts: dict | None = None,
    ) -> None:
        super().__init__()
        self.net = net
        self.readers = nn.ModuleList(readers)
        self.zoom = zoom
        self.facts = facts or {}
        self.rig = data.rig_from_facts(self.facts)
        self.length = data.curve_length(mean_curve)  # metres
        self.mean_curve = nn.Buffer(torch.tensor(mean_curve, dtype=torch.float64), persistent=False)  # [51, 3]

    def read(self, image: Tensor) -> ShapeReading:
        every = slice(self.zoom // 2, None, self.zoom)  # unfiltered, as the strips see the detail
        output = self.net(image[:, :, every, every])
        coefficients, votes = output if isinstance(output, tuple) else (output, [])
        s = torch.linspace(0, 1, data.CURVE_POINTS, dtype=torch.float64, device=image.device)
        basis = curve_basis(s, degree=coefficients.shape[1] - 1)  # [51, terms]
        offset = self.length * basis @ coefficients.double()
        curves = [self.mean_curve + offset]
        strips = []
        for reader in self.readers:
            strips.append(reader(image, curves[-1]))
            curves.append(strips[-1].curve.double())
        return ShapeReading(curves, votes, strips)

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        reading = self.read(image)
        return reading.curves[-1], reading.votes

    def is_ok(self, reading: ShapeReading) -> bool:
        """Whether a batch's first curve is as long as the robot and, as far as the strips can tell, lies on it."""
        shortest, longest = self.facts.get("lengths", [self.length, 1.3 * self.length])  # 0.1 kept only the mean curve
        length = data.curve_length(reading.curves[-1][0].cpu().numpy())
        possible = (1 - self.LENGTH_TOLERANCE) * shortest < length < (1 + self.LENGTH_TOLERANCE) * longest
        on_robot = not reading.strips or bool(reading.strips[-1].on_robot[0] > self.ON_ROBOT)
        return possible and on_robot


# Painting simulated scenes, in batch on the device. The arithmetic is in place where it can be, for speed on a CPU


class Dice:
    """A batch's random numbers [B, N] in 0..1, handed out in order, shaped [B, count, 1, 1] to act on images."""

    def __init__(self, numbers: Tensor) -> None:
        self.unused = numbers[..., None, None]

    def uniform(self, low: float, high: float, count: int = 1) -> Tensor:
        drawn = self.unused[:, :count]
        self.unused = self.unused[:, count:]
        return low + (high - low) * drawn

    def sometimes(self, chance: float, high: float) -> Tensor:
        """Up to `high` with this chance, and otherwise zero."""
        return high * self.uniform(1 - 1 / chance, 1).clamp(min=0)

    def colour(self) -> Tensor:
        """Greys are likelier than strong colours."""
        grey = self.uniform(0.03, 1)
        tint = self.uniform(-0.6, 0.6, 3) * self.uniform(0, 1) ** 3
        return (grey + tint).clamp(0, 1)


def unpack_geometry(geometry: Tensor) -> tuple[Tensor, Tensor]:
    """The coverage in 0..1 and the arc length, each [B, 1, H, W], from the bytes of `data.render_shape`."""
    first, last = data.S_RANGE
    return geometry[:, :1] / 255, geometry[:, 4:] * ((last - first) / 255) + first


def paint_background(photo: Tensor, coverage: Tensor, dice: Dice) -> Tensor:
    """Anything from a plain wall to the photo itself, in uneven light and with the robot's shadow."""
    clutter = dice.uniform(-0.4, 1.6).clamp(0, 1)
    gain = clutter * dice.uniform(0.4, 1.2) * dice.uniform(0.85, 1.15, 3)
    background = (photo * (gain / 255)).add_((1 - clutter) * dice.colour())

    # Light and shadow are soft, so they are made at a quarter of the size.
    silhouette = coverage[:, :, ::4, ::4]
    identity = torch.eye(2, 3, device=photo.device)
    placement = identity + dice.uniform(-0.25, 0.25, 6).reshape(-1, 2, 3)
    grid = F.affine_grid(placement, list(silhouette.shape), align_corners=False)
    shadow = dice.sometimes(0.4, 0.6) * F.grid_sample(silhouette, grid, align_corners=False)
    corners = 1 + dice.uniform(0, 0.3) * dice.uniform(-1, 1, 4).reshape(-1, 1, 2, 2)
    light = resize(corners, shadow.shape[2:]) * (1 - shadow)
    return background.mul_(resize(light, photo.shape[2:]))


def paint_pattern(s: Tensor, dice: Dice) -> Tensor:
    """How much of its second colour the robot shows at each arc length: in rings, on its mount and at its tip."""
    ring_count = dice.uniform(2, 5.5) ** 2
    phase = dice.uniform(0, 2 * math.pi)
    waves = torch.cos(s * (2 * math.pi * ring_count) + phase)
    thinness = dice.uniform(-0.5, 0.8)
    sharpness = dice.uniform(0.5, 4)
    contrast = dice.sometimes(0.5, 1)
    rings = ((waves - thinness) * sharpness).clamp_(0, 1).mul_(contrast)
    mount_until = dice.uniform(-0.4, 0.4).clamp(max=0)
    tip_from = 1.3 - dice.sometimes(0.5, 0.36)  # mostly beyond the tip, where nothing shows
    on_ends = (s < mount_until) | (s > tip_from)
    return torch.maximum(rings, on_ends.float())


def paint_robot(geometry: Tensor, s: Tensor, photo: Tensor, dice: Dice) -> Tensor:
    """The tube's colour at every pixel, covered or not: patterned, lit, stained and glossy."""
    pattern = paint_pattern(s, dice)
    sideways = dice.uniform(-1, 1, 2) * dice.sometimes(0.8, 2)  # the light is near the camera, or far to one side
    light = F.normalize(torch.cat([sideways, torch.ones_like(sideways[:, :1])], 1), dim=1)  # [B, 3, 1, 1]
    lit = (geometry[:, 1:4] * (light / 127.5)).sum(1, keepdim=True)  # a normal is its bytes / 127.5 - 1
    lit.sub_(light.sum(1, keepdim=True)).clamp_(0, 1)
    ambient = dice.uniform(0.1, 0.9)
    stains = 1 - dice.sometimes(0.3, 0.5) / 255 * photo[:, 1:2].flip(2)  # any texture will do
    exposure = dice.uniform(0.9, 1.25)
    shade = (lit * (1 - ambient)).add_(ambient).mul_(stains).mul_(exposure)
    highlight = lit.square().square_().square_().square_()  # the 16th power; pow() is slower
    gloss = highlight.mul_(dice.sometimes(0.4, 0.6))
    first_colour = dice.colour()
    second_colour = dice.colour()
    colour = (pattern * (second_colour - first_colour)).add_(first_colour)  # [B, 3, H, W]
    return colour.mul_(shade).add_(gloss)


@full_precision
def paint_scenes(geometry: Tensor, photo: Tensor, grain: Tensor, numbers: Tensor) -> Tensor:
    """Scenes of `data.simulated_scene` to images [B, 3, H, W], each with a look of its own."""
    dice = Dice(numbers)
    coverage, s = unpack_geometry(geometry)
    image = paint_background(photo, coverage, dice)
    image.lerp_(paint_robot(geometry, s, photo, dice), coverage)

    blur = dice.sometimes(0.4, 0.2)  # the share that each of four neighbours gets
    neighbours = image[..., :-2, 1:-1] + image[..., 2:, 1:-1]
    neighbours += image[..., 1:-1, :-2]
    neighbours += image[..., 1:-1, 2:]
    image[..., 1:-1, 1:-1].mul_(1 - 4 * blur).add_(neighbours.mul_(blur))
    noise = grain[:, None] * (dice.sometimes(0.7, 0.025) / data.GRAIN_DEVIATION)
    return image.add_(noise).clamp_(0, 1)


def paint_scene(scene: dict[str, np.ndarray], device: torch.device) -> np.ndarray:
    """One scene to uint8 [H, W, 3], as a camera would deliver it."""
    parts = [torch.tensor(scene[key][None], device=device) for key in ("geometry", "background", "grain", "dice")]
    return to_image(paint_scenes(*parts))
