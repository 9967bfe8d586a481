"""Every network, and the loading of pretrained weights. Images are float RGB [B, 3, H, W] in 0..1."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from configurator import UserError

T = TypeVar("T")

# ---- Shared blocks


def to_tensor(image: np.ndarray, device: torch.device) -> Tensor:
    """uint8 [H, W, C] to float [1, C, H, W]."""
    return to_float(torch.tensor(np.ascontiguousarray(image), device=device)[None])


def to_float(images: Tensor) -> Tensor:
    """uint8 [..., H, W, C] to float [..., C, H, W]."""
    return images.movedim(-1, -3).contiguous() / 255


def to_image(image: Tensor) -> np.ndarray:
    """Float [1, 3 or 1, H, W] to uint8 [H, W, 3]."""
    return (image[0].detach().clamp(0, 1) * 255).round().byte().expand(3, -1, -1).permute(1, 2, 0).cpu().numpy()


def full_precision(function: Callable[..., T]) -> Callable[..., T]:
    """Keep geometry and colour arithmetic out of autocast: half precision costs pixels there, or gives NaN."""

    @functools.wraps(function)
    def wrapped(*args: Any, **options: Any) -> T:
        device = next(arg.device for arg in args if isinstance(arg, Tensor))
        widened = [a.float() if isinstance(a, Tensor) and a.dtype in (torch.half, torch.bfloat16) else a for a in args]
        with torch.autocast(device.type, enabled=False):
            return function(*widened, **options)

    return wrapped


def constant(values: Any, like: Tensor) -> Tensor:
    """Numbers as a tensor beside `like`, without waiting for its device."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def resize(x: Tensor, size: Any) -> Tensor:
    return x if x.shape[-2:] == size else F.interpolate(x, size, mode="bilinear")


@full_precision
def sample(image: Tensor, points: Tensor, padding: str = "border", mode: str = "bilinear") -> Tensor:
    """image [B, C, H, W] at points [B, h, w, 2], given as (x, y) with pixel centres on the integers."""
    grid = (2 * points.to(image.dtype) + 1) / constant(image.shape[:1:-1], image) - 1
    return F.grid_sample(image, grid.nan_to_num(), mode, padding, align_corners=False)


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def zeroed(layer: Any) -> Any:
    """A last layer that starts as no correction."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def imagenet_normalize(image: Tensor) -> Tensor:
    mean, deviation = constant([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], image)[..., None, None]
    return (image - mean) / deviation


def load_pretrained(module: nn.Module, name: str, rename: Callable[[str], str] = str, skip: tuple = ()) -> None:
    """Fill all of `module` but `skip` from a Hugging Face model, or a local .safetensors file or its folder."""
    from safetensors.torch import load_file

    path = Path(name).expanduser()
    try:
        if not path.exists() and path.suffix != ".safetensors":
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            known = try_to_load_from_cache(name, "model.safetensors")
            path = Path(known if isinstance(known, str) else hf_hub_download(name, "model.safetensors"))
        weights = load_file(path / "model.safetensors" if path.is_dir() else path)
    except Exception as error:  # the hub client and the file reader raise many kinds
        raise UserError(
            f"{name}: cannot load these weights ({type(error).__name__}); without a network, copy the model's "
            "model.safetensors from huggingface.co and give its path as --weights"
        ) from error
    weights = {rename(key): value for key, value in weights.items()}
    for key, value in module.state_dict().items():
        if key not in skip:
            if key not in weights or weights[key].shape != value.shape:
                raise UserError(f"{name}: these weights do not fit the model, at {key}")
            value.copy_(weights[key])


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != outputs:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet(nn.Module):
    """ResNet-18 or -34 through its first `stages`. With other than 3 input channels the stem starts random."""

    def __init__(self, depth: int = 18, inputs: int = 3, stages: int = 4, weights: str = "") -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layers, self.width = nn.Sequential(), 64
        for stage, blocks in enumerate({18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}[depth][:stages]):
            first, self.width = BasicBlock(self.width, 64 << stage, 2 if stage else 1), 64 << stage
            self.layers.append(nn.Sequential(first, *(BasicBlock(self.width, self.width) for _ in range(blocks - 1))))
        if weights:
            load_pretrained(self, weights, self.rename, skip=() if inputs == 3 else ("conv1.weight",))

    @staticmethod
    def rename(key: str) -> str:
        return f"layers.{int(key[5]) - 1}{key[6:]}" if key.startswith("layer") else key

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return self.layers(F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1))


# ---- Harmonization: six white-box filters, and networks that read their arguments off a composite

FILTERS = ("temperature", "brightness", "contrast", "saturation", "highlight", "shadow")
EPS = 1e-6


@full_precision
def apply_filter(name: str, image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """One filter. x [B, 1, 1, 1] is in -1..1; mean [B, 3, 1, 1] is the colour of the whole frame that it acts on."""
    if name == "temperature":
        cool, warm = torch.where(x < 0, -x, 0), torch.where(x < 0, 0, x)  # unlike abs, this has a slope at 0
        shifted = mean + torch.cat([cool, (cool + warm) / 2, warm], 1)
        gain = 1 + shifted.mean(1, keepdim=True) / (shifted + EPS) - mean.mean(1, keepdim=True) / (mean + EPS)
        out = image * gain.clamp(min=0.1)  # a strong tint would make a gain negative
    elif name == "brightness":
        out = image * torch.where(x < 0, 1 + x, 1 / (1 - x + EPS))
    elif name == "contrast":
        gain = torch.where(x < 0, 1 + x, 1 / (1 - x * 254 / 255))
        out = torch.addcmul((1 - gain) * mean.mean(1, keepdim=True), image, gain)
    elif name == "saturation":
        high, low = image.amax(1, keepdim=True), image.amin(1, keepdim=True)
        light = (high + low) / 2
        saturation = (high - low) / (2 * torch.minimum(light, 1 - light) + EPS)
        out = torch.lerp(light, image, torch.where(x < 0, 1 + x, 1 / (torch.maximum(saturation, 1 - x) + EPS)))
    elif name == "highlight":
        out = 1 - ((1 - image + 1e-9).log() * (1 + x)).exp()  # faster than pow
    else:
        out = ((image + 1e-9).log() * (1 - x)).exp()
    return out.clamp(0, 1)


def filter_stages(image: Tensor, arguments: Tensor, order: tuple[str, ...] = FILTERS) -> list[Tensor]:
    """The whole frame before the first filter and after each one. arguments: [B, 6]."""
    stages = [image]
    for name in order:
        x = arguments[:, FILTERS.index(name), None, None, None]
        stages.append(apply_filter(name, stages[-1], x, stages[-1].mean((2, 3), keepdim=True)))
    return stages


def colour_map(image: np.ndarray, arguments: Tensor) -> Callable[[Tensor], Tensor]:
    """The six filters as one map from colour to colour, with their statistics frozen from `image`."""
    stride = max(min(image.shape[:2]) // 256, 1)
    thumbnail = to_tensor(image[stride // 2 :: stride, stride // 2 :: stride], arguments.device)
    means = [stage.mean((2, 3), keepdim=True) for stage in filter_stages(thumbnail, arguments)]

    def apply(colours: Tensor) -> Tensor:
        for name, x, mean in zip(FILTERS, arguments.view(6, 1, 1, 1, 1), means):
            colours = apply_filter(name, colours, x, mean)
        return colours

    return apply


def harmonize(image: np.ndarray, mask: np.ndarray, arguments: Tensor) -> np.ndarray:
    """Filter an image of any size under its mask, in strips that fit the processor's cache."""
    apply, result = colour_map(image, arguments), image.copy()
    rows = max((1 << 22 if arguments.is_cuda else 1 << 17) // image.shape[1], 1)
    for top in range(0, len(image), rows):
        columns = np.flatnonzero(mask[top : top + rows].any(0))
        if len(columns):
            strip = np.s_[top : top + rows, columns[0] : columns[-1] + 1]
            pixels, alpha = (to_tensor(x, arguments.device) for x in (image[strip], mask[strip][..., None]))
            result[strip] = to_image(torch.lerp(pixels, apply(pixels), alpha))
    return result


@full_precision
def pick_pixels(weight: Tensor, count: int) -> Tensor:
    """`count` pixels [B, count, 1, 2], spread evenly over the mass of `weight` [B, 1, H, W]."""
    mass = (weight.flatten(1).double() + 1e-9).cumsum(1)
    steps = (torch.arange(count, device=weight.device) + 0.5) / count
    index = torch.searchsorted(mass, steps * mass[:, -1:])
    return torch.stack([index % weight.shape[3], index // weight.shape[3]], -1)[:, :, None].float()


class SetPool(nn.Module):
    """Describe a set of points [B, N, inputs] by weighted means of learned features."""

    def __init__(self, inputs: int, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.points = heads, mlp(inputs, width, width, width + heads)

    def forward(self, points: Tensor) -> Tensor:
        out = self.points(points)
        attention, values = out[..., : self.heads].softmax(1), out[..., self.heads :].unflatten(2, (self.heads, -1))
        return (attention[..., None] * values).sum(1).flatten(1)


class SeamNet(nn.Module):
    """Reads the colours inside the mask, outside it, and along short lines across its edge.

    Wherever one surface continues across the edge, the step in colour there is the change to undo.
    The network never sees a whole object, so it has little to memorise in a small training set.
    """

    OFFSETS = (-6.0, -3.0, -1.8, -0.7, 0.7, 1.8, 3.0, 6.0)  # pixels along the edge's normal

    def __init__(self, outputs: int, width: int = 64, points: int = 192) -> None:
        super().__init__()
        self.points = points
        self.seam = SetPool(7 * len(self.OFFSETS) - 3 + 12, width)
        self.inside, self.outside = SetPool(3, width // 2), SetPool(3, width // 2)
        self.head = mlp(2 * width + 12, 2 * width, 2 * width, outputs)
        zeroed(self.head[-1])

    @staticmethod
    def opponent(rgb: Tensor) -> Tensor:
        """Brightness and two colour differences, each of about unit spread. [B, 3, ...] to [B, ..., 3]."""
        red, green, blue = rgb.unbind(1)
        return torch.stack([(red + green + blue) * 1.3 - 1.8, (red - blue) * 6, (2 * green - red - blue) * 6], -1)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        inside, outside = (
            self.opponent(sample(image, pick_pixels(region, self.points))[..., 0]) for region in (mask, 1 - mask)
        )
        moments = torch.cat([*torch.std_mean(inside, 1), *torch.std_mean(outside, 1)], 1)

        padded = F.pad(mask, (1, 1, 1, 1), mode="replicate")
        slope = torch.cat([padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]], 1)
        edge = pick_pixels(slope.square().sum(1, keepdim=True), self.points)
        around = edge + constant([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], edge)
        normal = F.normalize(sample(slope, around).sum(3), dim=1).mT[:, :, None]
        edge = edge + (0.5 - sample(mask, edge)[:, 0, :, :, None]) * normal  # onto the mask's half-way line
        lines = edge + constant(self.OFFSETS, edge)[:, None] * normal  # [B, points, offsets, 2]
        colours, cover = self.opponent(sample(image, lines)), sample(mask, lines)[:, 0]
        context = moments[:, None].expand(-1, self.points, -1)
        seam = torch.cat([colours.flatten(2), 3 * colours.diff(dim=2).flatten(2), cover - 0.5, context], 2)
        return self.head(torch.cat([self.seam(seam), self.inside(inside), self.outside(outside), moments], 1))


class CascadeNet(nn.Module):
    """ResNet-18 with Harmonizer's cascade regressor, in which each argument sees the state of the one before."""

    def __init__(self, outputs: int, weights: str = "", width: int = 160) -> None:
        super().__init__()
        self.encoder = ResNet(18, weights=weights)
        self.shared, self.first = nn.Linear(3 * 512, width), nn.Linear(3 * 512, width)
        self.links = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(outputs))
        self.heads = nn.ModuleList(zeroed(nn.Linear(width, 1)) for _ in range(outputs))

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        features = self.encoder(imagenet_normalize(image))
        mask = F.adaptive_avg_pool2d(mask, features.shape[2:])
        inside, outside = ((features * m).sum((2, 3)) / (m.sum((2, 3)) + 1e-3) for m in (mask, 1 - mask))
        pooled = torch.cat([inside, outside, inside - outside], 1)
        shared, state, arguments = self.shared(pooled), self.first(pooled), []
        for link, head in zip(self.links, self.heads):
            state = F.silu(link(torch.cat([shared, state], 1)))  # without an activation the cascade is one matrix
            arguments.append(head(state))
        return torch.cat(arguments, 1)


# ---- Homography. Every estimator maps (fixed, moving) to estimates of H, such that fixed(x) = moving(H x)


def pixel_grid(height: int, width: int, like: Tensor) -> Tensor:
    """[height, width, 2]: each pixel's (x, y)."""
    xs, ys = (torch.arange(n, device=like.device, dtype=like.dtype) for n in (width, height))
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


def corners_of(image: Tensor) -> Tensor:
    """[B, 4, 2], clockwise from the top left, at the width and height themselves as the papers have them."""
    height, width = image.shape[2:]
    corners = [[0, 0], [width, 0], [width, height], [0, height]]
    return constant(corners, image.new_empty(0, dtype=torch.float64)).expand(len(image), 4, 2)


def project(H: Tensor, points: Tensor) -> Tensor:
    """H [B, 3, 3] applied to points [B or 1, N, 2]. In float64, which autocast and TF32 leave alone."""
    mapped = points.double() @ H[:, :, :2].mT + H[:, None, :, 2]
    depth = mapped[..., 2:]
    return mapped[..., :2] / torch.where(depth.abs() < 1e-8, 1e-8, depth)


def fit_homography(points: Tensor, moved: Tensor, size: float, weight: Tensor | None = None) -> Tensor:
    """Weighted least squares from points to moved, [B, N, 2] within about 0..size. Degenerate input stays finite."""
    (x, y), (u, v) = ((2 * p.double() / size - 1).unbind(-1) for p in torch.broadcast_tensors(points, moved))
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    for_u, for_v = [x, y, one, zero, zero, zero, -u * x, -u * y], [zero, zero, zero, x, y, one, -v * x, -v * y]
    rows = torch.cat([torch.stack(for_u, 1), torch.stack(for_v, 1)], 2)  # [B, 8, 2N]
    weighted = rows if weight is None else rows * (weight / (weight.mean(1, keepdim=True) + 1e-12)).repeat(1, 2)[:, None]
    ridge = 1e-9 * torch.eye(8, dtype=x.dtype, device=x.device)  # solved for H - I, so it pulls towards the identity
    change = torch.linalg.solve_ex(weighted @ rows.mT + ridge, weighted @ torch.cat([u - x, v - y], 1)[..., None])[0]
    to_unit = constant([[2 / size, 0, -1], [0, 2 / size, -1], [0, 0, 1]], x)
    to_pixels = constant([[size / 2, 0, size / 2], [0, size / 2, size / 2], [0, 0, 1]], x)
    return to_pixels @ (F.pad(change[..., 0], (0, 1)).view(-1, 3, 3) @ to_unit + to_unit)


def warp(image: Tensor, H: Tensor, size: Any, padding: str = "zeros") -> Tensor:
    """The image of the given size whose pixel x shows image(H x)."""
    points = project(H, pixel_grid(size[0], size[1], H).view(1, -1, 2))
    return sample(image.expand(len(H), -1, -1, -1), points.view(-1, *size, 2), padding)


def standard_grey(image: Tensor) -> Tensor:
    return (0.299 * image[:, :1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:] - 0.443) / 0.129


class Matches(NamedTuple):
    """One round of the matcher, in the frame of the fixed image, after the moving one was warped by `start`."""

    start: Tensor
    stride: int
    cells: Tensor  # [1, N, 2] centres
    offsets: Tensor  # [B, N, 2] pixels
    log_scales: Tensor  # [B, N]: the offsets' expected error
    logits: Tensor  # [B, N, window * window]
    inside: Tensor  # [B, N]: does the moving image reach this cell?


class Estimate(NamedTuple):
    H: Tensor  # [B, 3, 3] float64
    points: Tensor  # [B, N, 2]: where a label supervises it
    moved: Tensor  # [B, N, 2]: where it sends those points
    matches: Matches | None = None


@full_precision
def correlate(fixed: Tensor, moving: Tensor, radius: int) -> Tensor:
    """[B, H, W, window * window] dot products with each shift of `moving`, y outer. One matrix product per row."""
    window, (batch, channels, height, width) = 2 * radius + 1, fixed.shape
    rows = F.pad(moving, (radius,) * 4).permute(0, 2, 3, 1).unfold(1, window, 1)  # [B, H, W + 2r, C, window]
    products = fixed.permute(0, 2, 3, 1) @ rows.permute(0, 1, 3, 4, 2).reshape(batch, height, channels, -1)
    steps = torch.arange(window, device=fixed.device)
    band = torch.arange(width, device=fixed.device)[:, None] + (steps[:, None] * (width + 2 * radius) + steps).flatten()
    return products.gather(3, band.expand(batch, height, -1, -1))


class Matcher(nn.Module):
    """Warp, correlate learned features, fit H to the matches by weighted least squares, and repeat."""

    RADII = {8: 5, 4: 2}  # cells searched at each stride

    def __init__(self, width: int = 32) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            conv = nn.Conv2d(inputs, outputs, 2 + stride, stride, 1, bias=False)
            return nn.Sequential(conv, nn.GroupNorm(outputs, outputs), nn.ReLU())  # instance norm

        def head(radius: int, hidden: int) -> nn.Module:
            layers = [nn.Conv2d((2 * radius + 1) ** 2 + 3, hidden, 1), nn.ReLU()]
            for dilation in (1, 2):
                layers += [nn.Conv2d(hidden, hidden, 3, 1, dilation, dilation), nn.ReLU()]
            return nn.Sequential(*layers, zeroed(nn.Conv2d(hidden, 3, 1)))

        self.to_4 = nn.Sequential(layer(3, width // 2, 2), layer(width // 2, width, 2), layer(width, width))
        self.to_8 = nn.Sequential(layer(width, 2 * width, 2), layer(2 * width, 2 * width))
        self.outputs = nn.ModuleDict({"4": nn.Conv2d(width, width, 1), "8": nn.Conv2d(2 * width, 2 * width, 1)})
        self.heads = nn.ModuleDict({"4": head(2, width), "8": head(5, 3 * width // 2)})

    def encode(self, image: Tensor, *strides: int) -> dict[int, Tensor]:
        """Unit-length features, blind to the order of the colour channels and to gain and offset."""
        high, low = image.amax(1), image.amin(1)
        x = torch.stack([high, image.sum(1) - high - low, low], -1)
        x = F.layer_norm(x, x.shape[1:], eps=1e-4).permute(0, 3, 1, 2)  # channels last
        maps = {4: self.to_4(x)}
        if 8 in strides:
            maps[8] = self.to_8(maps[4])
        return {s: F.normalize(self.outputs[str(s)](maps[s]).float(), dim=1) for s in set(strides)}

    def match(self, fixed: Tensor, warped: Tensor, start: Tensor, limits: Any, stride: int) -> Matches:
        radius, (height, width) = self.RADII[stride], fixed.shape[2:]
        cells = (pixel_grid(height, width, fixed).view(1, -1, 2) + 0.5) * stride - 0.5
        reached = project(start, cells)
        inside = ((reached > 0) & (reached < constant(limits[::-1], reached) - 1)).all(2).float()
        seen = inside.view(-1, height, width, 1)
        similarity = correlate(fixed, self.encode(warped, stride)[stride] * seen.permute(0, 3, 1, 2), radius)
        shifts = pixel_grid(2 * radius + 1, 2 * radius + 1, fixed).view(-1, 2) - radius
        expected = full_precision(torch.matmul)((15 * similarity).softmax(3), shifts)
        out = self.heads[str(stride)](torch.cat([similarity, expected / radius, seen], 3).permute(0, 3, 1, 2))
        out = out.float().flatten(2).mT
        offsets, log_scales = stride * (expected.flatten(1, 2) + out[..., :2]), 5 * (out[..., 2] / 2).tanh()
        return Matches(start, stride, cells, offsets, log_scales, 15 * similarity.flatten(1, 2), inside)

    def iterate(self, fixed: Tensor, look: Callable, limits: Any, H: Tensor, strides: tuple) -> list[Estimate]:
        """Improve H once for each stride. look(H) is the moving image, of size `limits`, warped by H."""
        features, size, estimates = self.encode(fixed, *strides), max(fixed.shape[2:]), []
        corners = corners_of(fixed)
        for stride in strides:
            found = self.match(features[stride], look(H.detach()), H.detach(), limits, stride)
            moved, variance = found.cells + found.offsets, (2 * found.log_scales).exp()
            weight = (found.inside + 1e-3) / variance
            for _ in range(2):  # Cauchy reweighting
                with torch.no_grad():
                    miss = (project(fit_homography(found.cells, moved, size, weight), found.cells) - moved).square().sum(2)
                weight = (found.inside + 1e-3) / (variance + miss / 2)
            change = fit_homography(found.cells, moved, size, weight)
            tame = (project(change, corners) - corners).abs().amax((1, 2)) < size  # a wild fit is worse than none
            H = torch.where(tame[:, None, None], found.start @ change, found.start)
            estimates.append(Estimate(H, corners, project(H, corners), found))
        return estimates

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        identity = torch.eye(3, dtype=torch.float64, device=fixed.device).expand(len(fixed), 3, 3)
        strides = (8, 8, 4) if self.training else (8, 8, 8, 8, 4, 4, 4, 4)
        return self.iterate(fixed, lambda H: warp(moving, H, fixed.shape[2:], "border"), moving.shape[2:], identity, strides)


class ContentNet(nn.Module):
    """Zhang's two small nets: a feature image, and a mask of what to trust (all ones unless it is learned)."""

    def __init__(self, learn_mask: bool) -> None:
        super().__init__()

        def stack(*widths: int) -> nn.Sequential:
            pairs = zip(widths, widths[1:])
            layers = [(nn.Conv2d(i, o, 3, 1, 1, bias=False), nn.BatchNorm2d(o), nn.ReLU()) for i, o in pairs]
            return nn.Sequential(*(layer for group in layers for layer in group))

        self.features, self.mask_net = stack(1, 4, 8, 1), stack(1, 4, 8, 16, 32, 1)[:-1] if learn_mask else None

    def mask(self, grey: Tensor) -> Tensor:
        return torch.ones_like(grey) if self.mask_net is None else self.mask_net(grey).sigmoid()


class CornerRegressor(nn.Module):
    """DeTone: a ResNet reads both patches and gives the corners' offsets. With a ContentNet in front it is Zhang's."""

    def __init__(self, depth: int, weights: str, content: ContentNet | None = None) -> None:
        super().__init__()
        self.content, self.encoder, self.head = content, ResNet(depth, 2, weights=weights), nn.Linear(512, 8)

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        greys = standard_grey(torch.cat([moving, fixed]))
        if self.content:
            greys = self.content.features(greys) * self.content.mask(greys)
        offsets = self.head(self.encoder(torch.cat(greys.chunk(2), 1)).mean((2, 3))).view(-1, 4, 2)
        corners = corners_of(fixed)
        return [Estimate(fit_homography(corners, corners + offsets, fixed.shape[3]), corners, corners + offsets)]


class UpBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.ConvTranspose2d(width, width, 2, 2),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width // 2, 1, bias=False),
            nn.BatchNorm2d(width // 2),
        )
        self.skip = nn.Sequential(nn.ConvTranspose2d(width, width // 2, 2, 2, bias=False), nn.BatchNorm2d(width // 2))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.skip(x))


class FieldRegressor(nn.Module):
    """Zeng: an encoder and a decoder give every pixel's offset, and H is fitted to that field."""

    def __init__(self, depth: int, weights: str) -> None:
        super().__init__()
        self.encoder, self.decoder = ResNet(depth, 2, stages=3, weights=weights), nn.Sequential()
        for width, blocks in ((128, 3), (64, 2), (32, 1), (16, 0)):
            self.decoder.extend([UpBlock(2 * width), *(BasicBlock(width, width) for _ in range(blocks))])
        self.decoder.extend([nn.Conv2d(16, 128, 1), nn.BatchNorm2d(128), nn.ReLU(), nn.Conv2d(128, 2, 1)])

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        field = self.decoder(self.encoder(torch.cat([standard_grey(moving), standard_grey(fixed)], 1)))
        points = pixel_grid(fixed.shape[2], fixed.shape[3], fixed).view(1, -1, 2)
        moved = points + field.flatten(2).mT
        return [Estimate(fit_homography(points[:, ::7], moved[:, ::7], fixed.shape[3]), points, moved)]
