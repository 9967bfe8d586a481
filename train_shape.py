"""Shape sensing: the 3D centreline of a continuum robot from one fixed camera.

The paper (Shentu et al., "MoSS", RA-L 2024) learns from measured shapes. Each pixel votes, and a curve is fitted:

    python train_shape.py config/shape_paper_cpu.py                     # small, on renderings; or give --data
    python train_shape.py config/shape_moss_real.py --model=mossnet --data=MoSS-Real

Ours, the default, learns from renderings of a calibrated rig, and corrects its curve from strips of the picture:

    python train_shape.py                                               # the MoSS data sets' rig
    python train_shape.py config/shape_cpu.py --rig=rig.json            # your rig; docs/shape.md says how
    torchrun --nproc_per_node=4 train_shape.py config/shape_gpu.py --rig=rig.json
    python train_shape.py --mode=predict --input=frames --output=result
"""

import contextlib
import datetime
import functools
import math
import os
import threading
import time
from collections.abc import Generator, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

import configurator
import data
import models
from configurator import Amount, Beta, Count, Share, UserError, Whole
from data import gather, save_scores, say

TASK = "shape"
BEST_METRIC = "mers_mm"  # chooses best.pt
HIGHER_IS_BETTER = False


@dataclass
class Config:
    # The paper
    model: Literal["direct", "voting", "mossnet"] = "direct"  # mossnet: the paper's; the other two are ours
    width: Count = 16  # of the first layer; the published voting model has 64
    decoders: Literal[1, 3] = 1  # voting: one for everything, or one each for point, arc length and weight
    patch: Count = 3  # voting: the first layer reads patches of this side; published: 1
    vote_stride: Literal[1, 2, 4, 8] = 2  # voting: patches between votes; published: 1
    degree: Count = 6  # of the polynomial; published: 4
    size: Count = 96  # the first network sees a size x size copy
    loss: Literal["distance", "mse"] = "distance"  # mean distance, or the published squared errors
    vote_weight: Amount = 0.0  # voting: of the votes' mean distance from the fitted curve
    jitter: Share = 0.0  # random change of brightness, contrast, saturation and hue; real footage wants 0.1
    # Ours
    rig: str = ""  # a rig's JSON, or moss; empty: init_from's rig, else MoSS's, or none if data is given
    simulator: Literal["varied", "grey", "plain"] = "varied"  # grey: one look; plain: also no rig and no strips
    shapes: Count = 3000  # different ones to render
    backgrounds: str = ""  # a folder of photos, such as the empty rig, beside the generated backgrounds
    passes: Whole = 3  # with a rig: how often the curve is corrected from a strip of the picture along it
    zoom: Count = 2  # the strips are cut from a view of zoom x size pixels
    muon: bool = True  # the strips' readers learn by Muon; false: by AdamW, like the rest
    teach: Amount = 1.0  # weight of the losses on the simulator's mask, arc length and point at each pixel
    # Data and training
    data: str = ""  # a folder of labelled frames; empty: the simulator alone
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    crop: tuple[Whole, ...] = ()  # left, top, right, bottom; empty: the rig's or MoSS's crop, else the whole frame
    unit: Literal["auto", "m", "cm", "mm"] = "auto"  # of CSVs that state none; auto: m for a curve under 5, else mm
    max_samples: Whole = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 1000  # length of the schedule
    batch_size: Count = 32  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: Amount = 3e-3  # peak learning rate
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of AdamW
    schedule: Literal["cosine", "one_cycle"] = "cosine"  # one_cycle: rises for 30 % of the run, and cycles beta 1
    warmup_steps: Whole = 100  # linear
    weight_decay: Amount = 0.01  # decoupled
    grad_clip: Amount = 1.0  # largest gradient norm; 0: no limit
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto: half precision on CUDA only
    seed: Whole = 0  # of the first weights and of every sample
    debug: bool = False  # anomaly detection, tracebacks and a short evaluation, in a run folder of its own
    # Operational
    mode: Literal["train", "eval", "predict"] = "train"  # eval and predict start from a checkpoint's settings
    out_dir: str = ""  # empty: out/<script>/<changed settings>-<hash of settings and source>
    ckpt: str = ""  # for eval and predict; empty: the newest best.pt
    max_minutes: Amount = 0.0  # save and stop after this long; 0: no limit
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto: CUDA if every rank can have a GPU
    compile: bool = False  # torch.compile the training step
    num_workers: Whole = 0  # loader processes for each rank
    log_every: Whole = 50  # steps; 0: only at the end
    eval_every: Whole = 2500  # steps; 0: only at the end
    save_every: Whole = 1000  # steps; 0: only with an evaluation or a stop
    keep_every: Whole = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, a video, or a folder of them
    output: str = ""  # the folder that predict, or eval, writes to
    straight: bool = False  # predict: only draw the rig's straight robot on the photos, to check a calibration


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL, "straight"}
FIXED_FACTS: tuple[str, ...] = ("rig",)  # a run cannot resume if these have changed
# --init_from takes these from its checkpoint, unless they are given.
MODEL_SETTINGS = ("model", "width", "decoders", "patch", "vote_stride", "degree", "size", "simulator", "passes", "zoom")

# ---- What both methods share: the model, the data, a step and its optimiser

SIMULATED_VALIDATION = 300  # frames


def build_network(cfg: Config) -> nn.Module:
    """Any module that maps images [B, 3, size, size] to a polynomial's coefficients [B, terms, 3] can stand here."""
    if cfg.model == "direct":
        return models.CurveRegressor(cfg.width, cfg.degree, cfg.size)
    if cfg.size % (16 * cfg.patch) or cfg.width % 2:
        raise UserError(f"the voting model needs an even width, and a size that is a multiple of {16 * cfg.patch}")
    voter = models.CurveVoter(cfg.width, cfg.degree, cfg.decoders, cfg.patch, cfg.vote_stride)
    return models.MoSSNet(voter, cfg.size) if cfg.model == "mossnet" else voter


def build_model(cfg: Config, facts: dict, pretrained: bool) -> models.ShapeModel:
    """The network, inside the wrapper that turns its coefficients into points in metres and corrects them."""
    net = build_network(cfg)
    rig = data.rig_from_facts(facts)
    readers = [models.StripReader(rig, cfg.width, cfg.degree) for _ in range(cfg.passes)] if rig else []
    if cfg.mode != "train" and not cfg.straight:
        data.check_same_rig(cfg.rig, rig)
    zoom = view_size(cfg, rig) // cfg.size
    return models.ShapeModel(net, facts["mean_curve"], readers, zoom, facts)


def view_size(cfg: Config, rig: data.Rig | None) -> int:
    """The side of the picture that the model takes."""
    return cfg.size * cfg.zoom if rig and cfg.passes else cfg.size


def load_data(cfg: Config) -> tuple[data.Simulation | list[data.RobotFrame], list, dict]:
    """The training set, the validation items, and facts about the data that the model needs."""
    if cfg.straight:
        raise UserError("--straight draws on a photo: add --mode=predict --input=PHOTO --output=FOLDER")
    frames, val = data.load_robot_frames(cfg, SIMULATED_VALIDATION)
    if cfg.mode != "train":
        return frames, val, {}
    rig = choose_rig(cfg)
    curves = data.some_labels(frames, cfg.unit) if frames else []
    if curves:
        say(f"the robot is {1000 * data.curve_length(curves[0]):.0f} mm long (if not, set --unit)")
    if rig is None:
        return frames, val, data.facts_of_labels(curves, frames[0].is_moss)

    data.check_labels_fit(rig, curves, cfg.data)
    say(data.describe_rig(rig))
    photos, _ = data.find_backgrounds(cfg.backgrounds)
    shapes = cfg.shapes if cfg.data else min(cfg.shapes, cfg.max_samples or cfg.shapes)
    return data.Simulation(rig, shapes, photos, frames), val, data.facts_of_rig(rig)


def make_sample(
    train_set: data.Simulation | list[data.RobotFrame], cfg: Config, step: int, position: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    if isinstance(train_set, data.Simulation):
        sample = make_scene(train_set, cfg, rng)
    else:
        sample = _frame_sample(train_set, cfg, rng)
    if cfg.jitter:
        sample["jitter"] = rng.uniform(-cfg.jitter, cfg.jitter, 4).astype(np.float32)
    return sample


def total(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack([term.double() for term in terms]).sum()


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: nn.Module, cfg: Config) -> None:
        super().__init__()
        if not isinstance(model, models.ShapeModel):
            raise UserError(
                "build_model must return a models.ShapeModel, which holds the mean curve for evaluation; "
                f"return your {type(model).__name__} from build_network instead"
            )
        self.model = model
        self.cfg = cfg

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        reading = self.model.read(self.images(batch))
        misses = [curve - batch["curve"] for curve in reading.curves]  # each [B, 51, 3], metres
        if self.model.rig:
            has_robot = batch["simulated"] | batch["labelled"]
            misses = [miss * has_robot[:, None, None] for miss in misses]
        terms = _paper_terms(misses[-1], reading.votes, self.cfg)
        if self.model.rig:  # ours adds to those
            for number, miss in enumerate(misses[:-1], 1):
                terms[f"before_strip_{number}"] = total(curve_terms(miss, self.cfg.loss).values())
            terms |= self.taught_terms(batch, self.model.rig, reading)
        return {"loss": total(terms.values()), **terms}

    def images(self, batch: dict[str, Tensor]) -> Tensor:
        if self.model.rig:
            image = models.paint_scenes(batch["geometry"], batch["background"], batch["grain"], batch["dice"])
            if self.cfg.data:
                image = torch.where(batch["labelled"][:, None, None, None], batch["background"] / 255, image)
        else:
            image = models.to_float(batch["image"])
        return models.jitter_colours(image, batch["jitter"]) if self.cfg.jitter else image

    def taught_terms(self, batch: dict[str, Tensor], rig: data.Rig, reading: models.ShapeReading) -> dict[str, Tensor]:
        """What only the simulator can teach, as it knows each pixel."""
        terms = {}
        if isinstance(self.model.net, models.CurveVoter):
            offsets = (batch["curve"] - self.model.mean_curve) / self.model.length
            for name, term in vote_terms(batch["geometry"], offsets, ~batch["labelled"], reading.votes).items():
                terms[name] = self.cfg.teach * term
        if reading.strips:
            coverage = batch["geometry"][:, :1] / 255
            bands = [band_loss(coverage, batch["simulated"], strip) for strip in reading.strips]
            verdicts = [on_robot_loss(coverage, batch["labelled"], rig, strip) for strip in reading.strips]
            terms["band"] = self.cfg.teach * total(bands)
            terms["on_robot"] = total(verdicts)
        return terms


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    others = []
    matrices = []
    for name, parameter in model.named_parameters():
        is_hidden_matrix = name.startswith("readers.") and parameter.ndim > 1 and ".last." not in name
        if parameter.requires_grad and cfg.muon and is_hidden_matrix:
            matrices.append(parameter)
        elif parameter.requires_grad:
            others.append(parameter)
    if not matrices:
        return torch.optim.AdamW(others, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)
    # With Muon, the strips' faint cues for depth are learnt about as soon as the strong ones.
    groups: list[dict] = [{"params": others}, {"params": matrices, "muon": True, "like_adamw": True}]
    return models.Muon(groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, float | tuple[float, float]]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    if cfg.schedule == "one_cycle":
        return _one_cycle(step, cfg)
    decay = (1 + math.cos(math.pi * step / cfg.max_steps)) / 2
    warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
    return {"lr": cfg.lr * decay * warmup}


# ---- The paper: labelled frames, and losses on the fitted curve. Nothing tells a pixel what to vote for

LOSS_SCALE = 100  # as published; a distance then reads in centimetres


def _frame_sample(frames: list[data.RobotFrame], cfg: Config, rng: np.random.Generator) -> dict[str, np.ndarray]:
    frame = frames[rng.integers(len(frames))]
    return {
        "curve": data.read_label(frame, cfg.unit),  # [51, 3], metres
        "image": data.read_view(frame, cfg.crop, cfg.size, cfg.model == "mossnet"),  # uint8 [size, size, 3]
    }


def curve_terms(miss: Tensor, loss: str) -> dict[str, Tensor]:
    """The three published terms, of the difference [B, 51, 3] from the true curves."""
    errors = miss.square().mean(2) if loss == "mse" else miss.norm(dim=2)
    errors = LOSS_SCALE * errors  # [B, 51]
    return {
        "key_points": errors[data.KEY_POINTS].mean(),
        "tip": errors[:, -1].mean(),
        "dense": errors.mean(),
    }


def _paper_terms(miss: Tensor, votes: list[Tensor], cfg: Config) -> dict[str, Tensor]:
    terms = curve_terms(miss, cfg.loss)
    if votes and cfg.vote_weight:  # 0 in the published recipes
        strays = votes[2]
        terms["votes"] = cfg.vote_weight * strays.mean()
    return terms


def _one_cycle(step: int, cfg: Config) -> dict[str, float | tuple[float, float]]:
    """With the constants of torch's OneCycleLR."""
    peak = 0.3 * cfg.max_steps - 1
    if step < peak:
        from_peak = 1 - step / peak
        floor = 1 / 25
    else:
        from_peak = (step - peak) / (cfg.max_steps - 1 - peak)
        floor = 1 / 25e4
    height = (1 + math.cos(math.pi * from_peak)) / 2  # 1 at the peak, 0 at both ends
    lr = cfg.lr * (floor + (1 - floor) * height)
    beta1 = 0.95 - 0.1 * height
    return {"lr": lr, "betas": (beta1, cfg.betas[1])}


# ---- Ours: renderings of the rig, and losses on what the simulator knows of each pixel

LABELLED_SHARE = 0.5  # of the samples, when there are labelled frames as well as a rig
EMPTY_SHARE = 0.06  # of the simulated samples: no robot in view
THRESHOLD_SCENES = 320  # that set the threshold for `ok`


def choose_rig(cfg: Config) -> data.Rig | None:
    """The rig to simulate. None: learn from the labelled frames alone."""
    if (cfg.backgrounds and cfg.simulator != "varied") or (cfg.rig and cfg.simulator == "plain"):
        raise UserError("--rig and --backgrounds need --simulator=varied")
    if cfg.simulator == "plain":
        return None
    rig = None
    if cfg.rig:
        rig = data.find_rig(cfg.rig)
    elif cfg.init_from:
        rig = data.rig_from_facts(run.starting_point(cfg)["facts"])
    if rig is None and not cfg.data:
        rig = data.MOSS_RIG
    if rig is None and cfg.backgrounds:
        raise UserError("--backgrounds are for the simulator, which needs --rig when --data is given")
    return data.with_crop(rig, cfg.crop, "the rig") if rig and cfg.crop else rig


def make_scene(simulation: data.Simulation, cfg: Config, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A scene to paint. A labelled frame travels as the background of one with no simulated robot."""
    rig, shapes, photos, frames = simulation
    size = view_size(cfg, rig)
    labelled = bool(frames) and rng.random() < LABELLED_SHARE
    simulated = not labelled and rng.random() > EMPTY_SHARE
    shape = int(rng.integers(shapes)) if simulated else None
    if labelled:
        frame = frames[rng.integers(len(frames))]
        view = data.read_rig_view(frame, cfg.crop, rig, size)
        scene = data.simulated_scene(rig, shape, np.moveaxis(view, 2, 0), size, rng)
        scene["curve"] = data.read_label(frame, cfg.unit)
    elif cfg.simulator == "grey":
        scene = data.grey_scene(rig, shape, size, rng)
    else:
        scene = data.simulated_scene(rig, shape, data.random_backdrop(rig, shapes, photos, size, rng), size, rng)
    scene["labelled"] = np.array(labelled)
    scene["simulated"] = np.array(simulated)
    return scene


@models.full_precision
def vote_terms(geometry: Tensor, offsets: Tensor, known: Tensor, votes: list[Tensor]) -> dict[str, Tensor]:
    """Teach each vote to weigh as much as the robot covers its cell, and there to name the right point.

    `offsets` [B, 51, 3] are the true curves as the votes give them. `known` [B] is false where there is no mask.
    """
    weight, s, _, points = votes
    mask, true_s = models.robot_in_cells(geometry, geometry.shape[2] // weight.shape[2])  # each [B, 1, h, w]
    nearest = (true_s.flatten(1) * (data.CURVE_POINTS - 1)).round().long()
    true_points = offsets.float().gather(1, nearest[..., None].expand(-1, -1, 3))  # [B, h * w, 3]

    mask_error = F.binary_cross_entropy_with_logits(weight.logit(1e-7), mask, reduction="none")
    s_error = (s - true_s).abs().flatten(1)
    point_error = (points - true_points).norm(dim=2)
    share = mask.flatten(1) / (mask.sum((2, 3)) + 1e-6)  # sums to one over a robot
    return {  # the factors bring each near the size of the curve's terms
        "vote_mask": 30 * (mask_error.mean((1, 2, 3)) * known).mean(),
        "vote_s": 10 * (s_error * share).sum(1).mean(),
        "vote_point": 10 * (point_error * share).sum(1).mean(),
    }


@models.full_precision
def band_loss(coverage: Tensor, known: Tensor, strip: models.Strip) -> Tensor:
    """Teach a reader where the robot lies in each part of its strip, and how wide it is there, in radii."""
    reader = models.StripReader
    covered = F.grid_sample(coverage, strip.grid, align_corners=False)  # [B, 1, ROWS, COLUMNS]
    profiles = covered.reshape(len(covered), reader.PARTS, -1, reader.COLUMNS).mean(2)  # [B, PARTS, COLUMNS]
    across = torch.linspace(-reader.REACH, reader.REACH, reader.COLUMNS, device=coverage.device)
    width = profiles.sum(2) * (across[1] - across[0])  # 2 where the curve is right
    middle = (profiles * across).sum(2) / (profiles.sum(2) + 0.1)  # 0 beyond the robot's ends
    errors = (strip.band - torch.stack([middle, width - 2], 1)).abs()
    return 10 * (errors.mean((1, 2)) * known).mean()


@models.full_precision
def on_robot_loss(coverage: Tensor, labelled: Tensor, rig: data.Rig, strip: models.Strip) -> Tensor:
    """Teach a reader to say whether most of its curve lies on a robot. A labelled frame always shows one."""
    spots = models.view_grid(rig, strip.curve.detach())[:, None]  # [B, 1, 51, 2]
    covered = F.grid_sample(coverage, spots, align_corners=False).mean((1, 2, 3))
    is_on_robot = (covered > 0.5) | labelled
    return F.binary_cross_entropy_with_logits(strip.on_robot, is_on_robot.float())


def _choose_threshold(model: models.ShapeModel, rig: data.Rig, cfg: Config, device: torch.device) -> float:
    """The logit above which a curve is ok. It is learnt, as a thin robot never earns the logits of a thick one."""
    photos, _ = data.find_backgrounds(cfg.backgrounds)
    scenes = Samples(data.Simulation(rig, cfg.shapes, photos, []), cfg)  # of training, so none of them is scored
    batches = DataLoader(scenes, batch_size=32, sampler=range(32 if cfg.debug else THRESHOLD_SCENES))
    shown, hidden = models.with_and_without_robot(lambda image: model.read(image).strips[-1].on_robot, batches, device)
    passes_most_robots = min(np.quantile(shown, 0.1), model.ON_ROBOT)
    refuses_empty_scenes = np.quantile(hidden, 0.99)
    return float(max(passes_most_robots, refuses_empty_scenes))


# ---- Evaluate


def read_item(frame: data.RobotFrame | data.SimulatedFrame, cfg: Config, facts: dict) -> tuple:
    """A validation item's curve, and its view or else the scene to paint it from."""
    rig = data.rig_from_facts(facts)
    size = view_size(cfg, rig)
    if isinstance(frame, data.SimulatedFrame):
        scene = data.read_simulated_frame(frame, rig or data.MOSS_RIG, size, cfg.simulator == "grey")
        return scene["curve"], scene
    truth = data.read_label(frame, cfg.unit)
    if rig and isinstance(frame.image, Path):
        return truth, data.read_rig_view(frame, cfg.crop, rig, size)
    return truth, data.read_view(frame, cfg.crop, size, cfg.model == "mossnet")


def score(
    model: models.ShapeModel,
    frame: data.RobotFrame | data.SimulatedFrame,
    index: int,
    cfg: Config,
    device: torch.device,
    loaded: tuple | None = None,
) -> tuple[dict[str, float], list[np.ndarray]]:
    """The scores of one validation item, and its row of the preview."""
    if cfg.mode == "train" and index == RANK and model.rig and model.readers:  # once in each evaluation, on each rank
        model.facts["threshold"] = _choose_threshold(model, model.rig, cfg, device)  # checkpoints keep the facts
    truth, view = loaded or read_item(frame, cfg, model.facts)
    if isinstance(view, dict):
        view = models.paint_scene(view, device)
    reading = model.read(models.to_tensor(view, device))
    curves = [curve[0].cpu().numpy() for curve in reading.curves]
    curve = curves[-1]
    ok = model.is_ok(reading)
    if cfg.mode == "eval" and cfg.output:
        data.write_json(Path(cfg.output, f"{frame.name}.json"), {"points_mm": (1000 * curve).tolist(), "ok": ok})

    distances = np.linalg.norm(curve - truth, axis=1)  # [51], metres
    row = data.errors_mm(curve, truth)
    row["max_mm"] = float(1000 * distances[data.KEY_POINTS[1]].max())
    row["ok_share"] = float(ok)
    row["val_loss"] = float(LOSS_SCALE * distances.mean())
    if model.readers:
        row["first_mers_mm"] = data.errors_mm(curves[0], truth)["mers_mm"]  # before the strips
    for key, value in data.errors_mm(model.mean_curve.cpu().numpy(), truth).items():
        row[f"baseline_{key}"] = value

    if model.rig:
        view = data.draw_on_photo(view, (0, 0, len(view), len(view)), model.rig, curve, "red")
    vote_maps = [models.to_image(plane) for plane in reading.votes[:2]]  # weight and arc length
    return row, [view, *vote_maps, data.plot_curves([curve, truth], 160)]


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    metrics = {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}
    if "max_mm" in metrics:
        metrics["max_mm"] = float(np.max([row["max_mm"] for row in rows]))
    return metrics


# ---- Predict


@torch.no_grad()
def sense_shape(
    model: models.ShapeModel, cfg: Config, image: np.ndarray, name: Path | str = "the image"
) -> tuple[np.ndarray, bool]:
    """A frame, uint8 RGB [H, W, 3], to 51 points in millimetres from base to tip, and whether to trust them."""
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise UserError(f"{name} must be uint8 RGB [H, W, 3], not {image.dtype} {list(image.shape)}")
    size = view_size(cfg, model.rig)
    box = data.view_box(image, name, cfg.crop, model.facts["is_moss"], model.rig)
    if model.rig and box is None:
        width, height = model.rig.image_size
        data.warn_of_kind(Path(name), f"not ok: it has the proportions of neither {width}x{height} nor the rig's crop")
    if model.rig:
        view = data.resize(image, size, size, box)
    else:
        view = data.robot_view(image, name, cfg.crop, model.facts["is_moss"], size, cfg.model == "mossnet")
    reading = model.read(models.to_tensor(view, model.mean_curve.device))
    points_mm = 1000 * reading.curves[-1][0].cpu().numpy()
    return points_mm, box is not None and model.is_ok(reading)


def predict(model: models.ShapeModel, cfg: Config, facts: dict, device: torch.device) -> None:
    from predict.shape import sense_files

    sense_files(functools.partial(sense_shape, model, cfg), model, cfg)


# ---- Train: from here on, the five scripts are the same

RANK = int(os.environ.get("RANK", 0))  # torchrun sets these two
WORLD = int(os.environ.get("WORLD_SIZE", 1))
STOP = threading.Event()  # set by Ctrl-C and its like: finish the step, save and leave
PATIENCE = 25  # steps in a row without a finite loss and gradient, before the run gives up


def train(cfg: Config, device: torch.device) -> dict:
    """Train to cfg.max_steps, or until told to stop. Returns the last scores."""
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    state = run.open(cfg)  # the last checkpoint in the run's folder; empty if the run is new
    step = state.get("step", 0)
    skipped = state.get("skipped", 0)
    history = state.get("history", [])  # one row for each evaluation

    # Data and model.
    train_set, val_items, facts = load_data(cfg)
    facts = run.check_data(cfg, state, facts)
    if not state:
        run.check_validation(read_item, val_items, cfg, facts)
    torch.manual_seed(cfg.seed)
    model = build_model(cfg, facts, pretrained=not (state or cfg.init_from))
    if state:
        models.load_weights(model, state["model"], run.folder)
    elif cfg.init_from:
        models.adopt_weights(model, read_checkpoint(run.path_of(cfg.init_from)), cfg.init_from)

    # DDP and compile wrap the objective, so `model` stays the bare network that is scored and saved.
    if device.type == "cuda" and WORLD > 1:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    objective: nn.Module = Objective(model, cfg).to(device)
    extras = models.trained_beside(objective, model)  # such as a critic; mostly empty
    if WORLD > 1:
        objective = distribute(objective, device)
    forward = torch.compile(objective) if cfg.compile else objective

    # Precision and optimiser. Each group follows the schedule at its own multiple of cfg.lr, unless it has "fixed_lr".
    dtype = choose_dtype(cfg, device)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)  # otherwise it does nothing
    optimizer = build_optimizer(model, cfg)
    if list(extras.parameters()):
        optimizer.add_param_group({"params": extras.parameters()})
    multiples = [group["lr"] / (cfg.lr or 1) for group in optimizer.param_groups]
    if state:
        models.load_weights(extras, state.get("extras", {}), run.folder)
        optimizer.load_state_dict(state["optimizer"])
        scaler.load_state_dict(state["scaler"] or scaler.state_dict())
    size = sum(parameter.numel() for parameter in model.parameters())
    say(f"{run.folder}: {size:,} parameters, {WORLD} rank(s), {device.type}, {dtype}")

    def write(name: str) -> None:
        checkpoint = {"step": step, "skipped": skipped, "config": asdict(cfg), "facts": facts}
        checkpoint |= {"model": model.state_dict(), "extras": extras.state_dict()}
        checkpoint |= {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
        with run.writing(name) as file:
            torch.save(checkpoint | run.records(history), file)

    def save(name: str) -> None:
        gather(lambda: write(name) if RANK == 0 else None)  # so that a full disk stops every rank

    data.on_stop_signals(lambda *_: STOP.set())
    if not state:
        save("last.pt")  # claims the folder
    log = run.start_log(cfg, state)
    batches = load_batches(train_set, cfg, step, device)
    bar = data.progress(total=cfg.max_steps, initial=step)
    statistics = models.copy_buffers(objective)  # BatchNorm's, as of the last update
    failures = 0  # steps in a row that met a NaN
    updating = False
    stopping = False

    try:
        while not stopping:
            # Evaluate, unless the checkpoint that we resumed from already has this step's scores.
            if due(step, cfg.eval_every, cfg) and not (history and history[-1]["step"] == step):
                with log.paused():
                    metrics, preview = evaluate(model, val_items, cfg, facts, device, deadline)
                history.append({"step": step} | metrics)
                log.write("val", step, metrics, preview)
                if run.best_row(history) is history[-1]:
                    save("best.pt")
                save("last.pt")
                say(f"step {step}: {BEST_METRIC} {metrics[BEST_METRIC]:.4g}")
            if step == cfg.max_steps:
                run.warn_if_no_better(history)
                return history[-1]

            # This step's data, seed and learning rate. All three follow from `step`, so a resume is exact.
            micro_batches = [next(batches) for _ in range(cfg.grad_accum)]
            began = time.monotonic()
            torch.manual_seed(hash((cfg.seed, step, RANK)) % 2**32)  # for dropout
            settings = schedule(step, cfg, history)
            for group, multiple in zip(optimizer.param_groups, multiples):
                if not group.get("fixed_lr"):
                    group.update(settings, lr=settings["lr"] * multiple)

            # Forward and backward.
            totals: dict[str, Tensor] = {}
            for batch in micro_batches:
                if isinstance(objective, DDP):
                    objective.require_backward_grad_sync = batch is micro_batches[-1]  # average once a step
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    terms = forward(batch)
                scaler.scale(terms["loss"] / cfg.grad_accum).backward()
                for name, term in terms.items():
                    totals[name] = totals.get(name, 0) + term.detach().float() / cfg.grad_accum
            scaler.unscale_(optimizer)
            totals["grad_norm"] = nn.utils.clip_grad_norm_(objective.parameters(), cfg.grad_clip or math.inf)

            # The ranks agree on the figures and on whether to stop. This is the step's one wait for the device.
            totals["stop"] = torch.full((), float(should_stop(deadline)), device=device)
            figures = mean_over_ranks(totals)
            stopping = figures.pop("stop") > 0

            # Update the weights, or skip the step on every rank if any of them met a NaN.
            updating = True
            if math.isfinite(sum(figures.values())):
                optimizer.step()
                statistics = models.copy_buffers(objective)
                failures = 0
            else:
                models.restore_buffers(objective, statistics)
                overflow = math.isfinite(figures["loss"]) and scaler.get_scale() > 1  # the scaler is finding its range
                if not overflow:
                    failures += 1
                    skipped += 1
            scaler.update()
            optimizer.zero_grad()
            step += 1
            updating = False
            if failures == PATIENCE or skipped == cfg.max_steps:
                raise UserError(f"no finite loss and gradient since step {step - failures}; try a lower --lr")

            # Log and save. An evaluation may be cut short, so a save also comes before each.
            bar.update()
            log.add(figures, began)
            if due(step, cfg.log_every, cfg) and (means := log.means()):
                log.write("train", step, means | {"lr": optimizer.param_groups[0]["lr"], "skipped": skipped})
                bar.set_postfix(loss=means["loss"], refresh=False)
            keep = cfg.keep_every and step % cfg.keep_every == 0
            if keep:
                save(f"step_{step:07}.pt")
            if keep or stopping or due(step, cfg.save_every, cfg) or due(step, cfg.eval_every, cfg):
                save("last.pt")
    except KeyboardInterrupt:
        say("the evaluation was cut short, and will start again")
    except Exception:
        # Save the finished steps, but never half of one. NCCL, unlike gloo, leaves rank 0 waiting for a failed rank.
        if not updating and skipped < cfg.max_steps and (RANK == 0 or device.type == "cuda"):
            with contextlib.suppress(Exception):  # if this fails too, the first error is the one to show
                models.restore_buffers(objective, statistics)
                write("last.pt")
                say(f"saved step {step}; the same command resumes")
        raise
    finally:
        batches.close()
        bar.close()
        log.close()
        run.close()
    say(f"stopped at step {step}; the same command resumes")
    return {"step": step, "stopped": True}


def due(step: int, every: int, cfg: Config) -> bool:
    """True every so many steps (0: never), and at the last one."""
    return step == cfg.max_steps or (step > 0 and every > 0 and step % every == 0)


def should_stop(deadline: float) -> bool:
    return STOP.is_set() or time.monotonic() > deadline


class Samples(Dataset):
    """Sample i of a run is a function of the seed and i alone, whatever the ranks, workers and restarts."""

    def __init__(self, train_set: Any, cfg: Config) -> None:
        self.train_set = train_set
        self.cfg = cfg

    def __getitem__(self, index: int) -> dict:
        rng = np.random.default_rng([self.cfg.seed, index])
        step, position = divmod(index, self.cfg.batch_size)
        for _ in range(200):  # after an unreadable file, draw again
            try:
                return make_sample(self.train_set, self.cfg, step, position, rng)
            except data.BadFile as error:
                data.warn_once(f"left out: {error}")
        raise UserError(f"{self.cfg.data}: hardly any training file can be read")


def load_batches(train_set: Any, cfg: Config, first_step: int, device: torch.device) -> Generator[dict]:
    """This rank's micro-batches from `first_step` on: of every WORLD in a row, it takes the RANK-th."""
    size = cfg.batch_size // (WORLD * cfg.grad_accum)
    starts = range(first_step * cfg.batch_size + RANK * size, cfg.max_steps * cfg.batch_size, WORLD * size)
    loader = DataLoader(
        Samples(train_set, cfg),
        batch_sampler=(list(range(start, start + size)) for start in starts),
        num_workers=cfg.num_workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=data.ignore_signals,  # the rank must outlive a signal to save, and so must its loader
    )
    batches = iter(loader)
    try:
        for batch in batches:
            yield {key: x.to(device, non_blocking=True) if torch.is_tensor(x) else x for key, x in batch.items()}
    finally:
        if hasattr(batches, "_shutdown_workers"):
            batches._shutdown_workers()  # they ignore SIGTERM, so an exit would wait for them for ever


def evaluate(
    model: nn.Module, items: list, cfg: Config, facts: dict, device: torch.device, deadline: float = math.inf
) -> tuple[dict, np.ndarray]:
    """The metrics of the validation items, in float32, and a preview. Each rank scores its share."""
    if cfg.debug:
        items = items[:8]
    if WORLD > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)  # score the BatchNorm statistics that are saved
    model.eval()
    allow_tf32(False)
    scored = data.interleave(gather(score_share, model, items, cfg, facts, device, deadline))
    allow_tf32(cfg.mode == "train")
    model.train()

    rows = [row for row, _ in scored]
    if cfg.mode == "eval" and cfg.output and RANK == 0:
        save_scores(Path(cfg.output), items, rows, facts)
    metrics = data.plain(summarize(rows, facts))
    has_sound_weights = all(parameter.isfinite().all() for parameter in model.parameters())
    if not has_sound_weights or not math.isfinite(metrics.get("val_loss", 0)):
        metrics[BEST_METRIC] = math.nan  # NaN answers, once rounded to pixels or labels, would still get a score
    return metrics, data.stack_rows([picture for _, picture in scored if picture is not None])


@torch.no_grad()
def score_share(model: Any, items: list, cfg: Config, facts: dict, device: torch.device, deadline: float) -> list:
    preview_every = math.ceil(len(items) / 6)  # the preview has six rows
    share = []
    for i, loaded in run.read_share(read_item, items, cfg, facts):
        if should_stop(deadline):
            raise KeyboardInterrupt
        if isinstance(loaded, data.BadFile):
            raise loaded
        row, pictures = score(model, items[i], i, cfg, device, loaded)
        share.append((row, data.picture_row(pictures) if i % preview_every == 0 else None))
    return share


# ---- Devices and ranks


def set_up_device(cfg: Config) -> torch.device:
    """Choose this rank's device, and join the other ranks."""
    store = data.meet_ranks() if WORLD > 1 else None
    device = torch.device("cpu")
    if data.takes_cuda(cfg, TASK, store):  # if not, it says why
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        allow_tf32(cfg.mode == "train")
        torch.backends.cudnn.benchmark = cfg.mode == "train"
    if WORLD > 1:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=RANK,
            world_size=WORLD,
            device_id=device if device.type == "cuda" else None,
            timeout=datetime.timedelta(hours=12),  # a rank may wait out another's evaluation, or its long video
        )
    return device


def allow_tf32(allowed: bool) -> None:
    """TF32 keeps 10 of float32's 23 bits on a GPU: enough to train, but not to score."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def choose_dtype(cfg: Config, device: torch.device) -> torch.dtype:
    if cfg.dtype != "auto":
        return getattr(torch, cfg.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def distribute(objective: nn.Module, device: torch.device) -> nn.Module:
    """Wrap the objective so that its backward pass averages the gradients over the ranks."""
    wrapped = DDP(objective, gradient_as_bucket_view=True)
    wrapped.broadcast_buffers = False  # only evaluation reads BatchNorm's statistics, and it sends them itself
    if device.type == "cpu" and WORLD > 2:  # a sum of two has no order
        wrapped.register_comm_hook(None, mean_in_rank_order)
    return wrapped


def mean_in_rank_order(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP regroups its buckets after a start, which reorders an all-reduce's sums. This keeps a resume exact."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(WORLD)]
    dist.all_gather(parts, bucket.buffer())
    result: torch.futures.Future[Tensor] = torch.futures.Future()
    result.set_result(functools.reduce(torch.add, parts) / WORLD)
    return result


def mean_over_ranks(scalars: dict[str, Tensor]) -> dict[str, float]:
    means = torch.stack(list(scalars.values())) / WORLD
    if WORLD > 1:
        dist.all_reduce(means)
    return dict(zip(scalars, means.tolist()))


# ---- Checkpoints and the command line


def read_checkpoint(path: Path) -> dict:
    with run.reading(path):
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    return run.complete(models.from_authors(state), path)


def restore(state: dict, path: Path, given: dict, device: torch.device) -> tuple[Any, Config]:
    """A checkpoint's model, ready to answer, and its settings under those that were given."""
    cfg = run.settings_of(state, given)
    model = build_model(cfg, state["facts"], pretrained=False).to(device).eval()
    models.load_weights(model, state["model"], path)
    allow_tf32(False)
    return model, cfg


def load(ckpt: str | Path = "pretrained", device: str = "cpu", **settings: object) -> tuple[Any, Config]:
    """For use from Python: the model and the settings of a checkpoint, as predict has them."""
    path = run.path_of(ckpt)
    return restore(read_checkpoint(path), path, settings | {"mode": "predict"}, torch.device(device))


def eval_or_predict(given: dict, device: torch.device) -> dict | None:
    path, state = run.choose_checkpoint(Config(**given))
    model, cfg = restore(state, path, given, device)
    if cfg.mode == "predict":
        with torch.no_grad(), run.predicting(cfg):
            predict(model, cfg, state["facts"], device)
        return None
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    _, items, _ = load_data(cfg)
    run.check_validation(read_item, items, cfg, state["facts"])
    metrics, _ = evaluate(model, items, cfg, state["facts"], device, deadline)
    return {"step": state["step"]} | metrics


def main() -> None:
    with run.from_command_line() as cfg:
        device = set_up_device(cfg)
        torch.set_anomaly_enabled(cfg.debug)
        result = train(cfg, device) if cfg.mode == "train" else eval_or_predict(run.given, device)
        run.report(cfg, result)
    if WORLD > 1:
        dist.barrier()
        dist.destroy_process_group()  # not after an error: NCCL would wait for the other ranks


# The run's folder, name, lock and records, and the choice of a checkpoint.
run = data.Run(
    __file__, Config, TASK, BEST_METRIC, HIGHER_IS_BETTER, OPERATIONAL, MODEL_SETTINGS, FIXED_FACTS, read_checkpoint
)
__getattr__ = configurator.moved_names(globals())  # names that now live in other files

if __name__ == "__main__":
    main()
