"""Shape sensing: the 3D centreline of a continuum robot from one fixed camera.

The paper (Shentu et al., "MoSS", RA-L 2024) learns from measured shapes. Each pixel votes, and a curve is fitted:

    python train_shape.py config/shape_paper_cpu.py                     # small, on renderings; or give --data
    python train_shape.py config/shape_moss_real.py --data=MoSS-Real

Ours, the default, learns from renderings of a rig (a calibrated camera and its robot). It regresses a first curve,
and corrects it a few times from a strip: the picture resampled along the curve's projection.

    python train_shape.py                                               # the MoSS data sets' rig
    python train_shape.py config/shape_cpu.py --rig=rig.json            # your rig; docs/shape.md says how
    torchrun --nproc_per_node=4 train_shape.py config/shape_gpu.py --rig=rig.json
    python train_shape.py --mode=predict --input=frames --output=result
"""

import contextlib
import datetime
import functools
import io
import math
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

import configurator
import data
import migrate
import models
from configurator import Amount, Beta, Count, Share, UserError, Whole
from data import save_scores

TASK = "shape"
BEST_METRIC = "mers_mm"  # chooses best.pt
HIGHER_IS_BETTER = False


@dataclass
class Config:
    # The paper
    model: Literal["direct", "mossnet"] = "direct"  # direct: ours, a regression; mossnet: the paper's votes
    width: Count = 16  # of the first layer; published: 64
    degree: Count = 6  # of the polynomial; published: 4
    size: Count = 96  # the first network sees a size x size copy
    loss: Literal["distance", "mse"] = "distance"  # mean distance, or the published squared errors
    vote_stride: Literal[1, 2, 4, 8] = 2  # mossnet: pixels between votes; published: 1
    vote_weight: Amount = 0.0  # mossnet: of the votes' mean distance from the fitted curve
    jitter: Share = 0.0  # random change of brightness, contrast, saturation and hue; real footage wants 0.1
    # Ours
    rig: str = ""  # a rig's JSON, or moss; empty: init_from's rig, else MoSS's, or none if data is given
    simulator: Literal["varied", "grey"] = "varied"  # grey: one look
    shapes: Count = 3000  # different ones to render
    backgrounds: str = ""  # a folder of photos, such as the empty rig, beside the generated backgrounds
    passes: Whole = 3  # with a rig: how often the curve is corrected from a strip of the picture along it
    zoom: Count = 2  # the strips are cut from a copy whose side is zoom times size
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
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of AdamW; one_cycle sets the first itself
    schedule: Literal["cosine", "one_cycle"] = "cosine"  # one_cycle: torch's OneCycleLR, as published
    warmup_steps: Whole = 100  # of the cosine schedule; linear
    weight_decay: Amount = 0.01  # decoupled
    grad_clip: Amount = 1.0  # largest gradient norm; 0: no limit
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto: half precision on CUDA only
    seed: Whole = 0  # of the first weights and of every sample
    debug: bool = False  # anomaly detection, tracebacks and a short evaluation, in a run folder of its own
    # Operational
    mode: Literal["train", "eval", "predict"] = "train"  # eval and predict start from a checkpoint's settings
    out_dir: str = ""  # empty: out/<script>/<presets and flags>-<hash of settings and source>
    ckpt: str = ""  # for eval and predict: a file, or pretrained; empty: the only one that can be meant
    max_minutes: Amount = 0.0  # save and stop after this long; 0: no limit
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto: CUDA if every rank can have a GPU
    compile: bool = False  # torch.compile the training step
    num_workers: Whole = 0  # loader processes for each rank
    cache_dir: str = ""  # keep decoded samples here, and empty it yourself; empty: they last for one job
    log_every: Whole = 50  # steps; 0: only at the end
    eval_every: Whole = 2500  # steps; 0: only at the end
    save_every: Whole = 1000  # steps; 0: only with an evaluation or a stop
    keep_every: Whole = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, a video, or a folder of them
    output: str = ""  # the folder that predict, or eval, writes to
    straight: bool = False  # predict: only draw the rig's straight robot on the photos, to check a calibration


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL, "straight"}
# --init_from brings these along.
MODEL_SETTINGS = ("model", "width", "vote_stride", "degree", "size", "simulator", "passes", "zoom")
FIXED_FACTS: tuple[str, ...] = ("rig",)  # facts about the data that may not change when a run resumes

# ---- The paper: labelled frames, and losses on the fitted curve. Nothing tells a pixel what to vote for

LOSS_SCALE = 100  # as published; a distance then reads in centimetres
KEY_POINTS = slice(5, None, 5)  # of a curve's 51, the ten that the paper scores: s = 0.1, 0.2, ..., 1


def curve_terms(miss: Tensor, loss: str) -> dict[str, Tensor]:
    """The three published terms, of the difference [B, 51, 3] from the true curves."""
    errors = miss.square().mean(2) if loss == "mse" else miss.norm(dim=2)
    errors = LOSS_SCALE * errors  # [B, 51]
    return {
        "key_points": errors[:, KEY_POINTS].mean(),
        "tip": errors[:, -1].mean(),
        "dense": errors.mean(),
    }


def one_cycle(step: int, steps: int, peak_lr: float, beta2: float) -> dict:
    """With the constants of torch's OneCycleLR."""
    peak = 0.3 * steps - 1
    if step < peak:
        from_peak = 1 - step / peak
        floor = 1 / 25
    else:
        from_peak = (step - peak) / (steps - 1 - peak)
        floor = 1 / 25e4
    height = (1 + math.cos(math.pi * from_peak)) / 2  # 1 at the peak, 0 at both ends
    lr = peak_lr * (floor + (1 - floor) * height)
    beta1 = 0.95 - 0.1 * height
    return {"lr": lr, "betas": (beta1, beta2)}


# ---- Ours: renderings of the rig. Their masks also supervise each models.StripReader, the network of one correction

THRESHOLD_SCENES = 320  # that set the threshold for `ok`


@models.full_precision
def band_loss(mask: Tensor, has_mask: Tensor, strip: models.Strip) -> Tensor:
    """L1 on the middle and the width, in radii, of the band that the robot covers in each part of a strip."""
    reader = models.StripReader
    covered = F.grid_sample(mask, strip.grid, align_corners=False)  # [B, 1, ROWS, COLUMNS]
    profiles = covered.reshape(len(covered), reader.PARTS, -1, reader.COLUMNS).mean(2)  # [B, PARTS, COLUMNS]
    across = torch.linspace(-reader.REACH, reader.REACH, reader.COLUMNS, device=mask.device)
    width = profiles.sum(2) * (across[1] - across[0])  # 2 where the curve is right
    middle = (profiles * across).sum(2) / (profiles.sum(2) + 0.1)  # 0 beyond the robot's ends
    errors = (strip.band - torch.stack([middle, width - 2], 1)).abs()
    return 10 * (errors.mean((1, 2)) * has_mask).mean()


@models.full_precision
def on_robot_loss(mask: Tensor, labelled: Tensor, rig: Any, strip: models.Strip) -> Tensor:
    """Cross-entropy on whether most of the corrected curve lies on a robot. A labelled frame always counts as yes."""
    grid = models.view_grid(rig, strip.curve.detach())[:, None]  # [B, 1, 51, 2]
    covered = F.grid_sample(mask, grid, align_corners=False).mean((1, 2, 3))
    is_on_robot = (covered > 0.5) | labelled
    return F.binary_cross_entropy_with_logits(strip.on_robot, is_on_robot.float())


@torch.no_grad()
def calibrate(model: models.ShapeModel, train_set: Any, cfg: Config, device: torch.device) -> dict:
    """Before each evaluation: the on_robot logit above which a curve is ok. A thin robot's logits are all lower."""
    if not model.readers:
        return {}
    scenes = train_set._replace(shapes=cfg.shapes, frames=[])  # of training, so none of them is scored
    sampler = functools.partial(make_sample, scenes, replace(cfg, jitter=0))
    shown = []  # the logits of scenes with a robot
    hidden = []  # and of every scene without its robot
    for start in range(0, 32 if cfg.debug else THRESHOLD_SCENES, 32):
        batch = data.draw_batch(sampler, cfg.seed, cfg.batch_size, 32, start)
        batch = {key: value.to(device) for key, value in batch.items()}
        logits = model.read(data.robot_images(batch)).strips[-1].on_robot
        shown += logits[batch["simulated"]].tolist()
        batch["geometry"].zero_()
        hidden += model.read(data.robot_images(batch)).strips[-1].on_robot.tolist()
    passes_most_robots = min(np.quantile(shown, 0.1), model.SURE_LOGIT)
    refuses_empty_scenes = np.quantile(hidden, 0.99)
    return {"threshold": float(max(passes_most_robots, refuses_empty_scenes))}


# ---- Both methods: the model, the data, a step and its optimiser

SIMULATED_VALIDATION = 300  # frames


def build_network(cfg: Config) -> nn.Module:
    """Any module that maps images [B, 3, size, size] to a polynomial's coefficients [B, terms, 3] can stand here."""
    if cfg.model == "mossnet":
        if cfg.size % 16 or cfg.width % 2:
            raise UserError("--model=mossnet needs an even width, and a size that is a multiple of 16")
        return models.MoSSNet(cfg.width, cfg.degree, cfg.size, cfg.vote_stride)
    if cfg.vote_weight or cfg.vote_stride != Config.vote_stride:
        raise UserError("--vote_weight and --vote_stride are for --model=mossnet; leave them at their defaults")
    return models.CurveRegressor(cfg.width, cfg.degree, cfg.size)


def build_model(cfg: Config, facts: dict, pretrained: bool) -> models.ShapeModel:
    """The network, inside the wrapper that turns its coefficients into points in metres and corrects them."""
    return models.ShapeModel(build_network(cfg), facts, cfg.passes, cfg.zoom, cfg.width, cfg.degree)


def view_size(cfg: Config, rig: object) -> int:
    """The side of the picture that the model takes."""
    return cfg.size * cfg.zoom if rig and cfg.passes else cfg.size


def framing(cfg: Config, facts: dict) -> data.Framing:
    rig = models.rig_from_facts(facts)
    unfiltered = cfg.model == "mossnet" and not rig
    return data.Framing(view_size(cfg, rig), rig, cfg.crop, facts["lengths"], facts["is_moss"], unfiltered)


def load_data(cfg: Config, known: dict) -> tuple[data.RobotSet | None, list, dict]:
    """The training set, the validation items, and the `facts` that models.ShapeModel lists. `known`: a checkpoint's."""
    if cfg.straight:
        raise UserError("--straight draws on a photo: add --mode=predict --input=PHOTO --output=FOLDER")
    if cfg.schedule == "one_cycle" and cfg.warmup_steps not in (0, Config.warmup_steps):
        raise UserError("--warmup_steps is for --schedule=cosine; one_cycle rises for 30 % of the run")
    is_grey = cfg.simulator == "grey"
    frames: list[data.RobotFrame] = []
    if cfg.data:
        frames, val = data.load_splits(data.find_robot_frames, cfg)
    elif cfg.val_data:
        _, val = data.load_splits(data.find_robot_frames, replace(cfg, mode="eval"))  # training has no frames
    else:
        val = data.simulated_frames(SIMULATED_VALIDATION, cfg.backgrounds, is_grey)
    if cfg.mode != "train":
        data.check_same_rig(cfg.rig, known)
        return None, val, {}

    rig = data.choose_rig(cfg.rig, known, cfg.crop, default=None if cfg.data else data.MOSS_RIG)
    if cfg.backgrounds and (is_grey or not rig):
        raise UserError("--backgrounds need --simulator=varied, which needs --rig when --data is given")
    facts = data.facts_of_rig(rig) if rig else data.facts_of_labels(frames, cfg.unit)
    photos, _ = data.find_robot_backgrounds(cfg.backgrounds)
    shapes = cfg.shapes if cfg.data else min(cfg.shapes, cfg.max_samples or cfg.shapes)
    return data.RobotSet(framing(cfg, facts), frames, cfg.unit, shapes, photos, is_grey), val, facts


def make_sample(train_set: Any, cfg: Config, step: int, position: int, rng: np.random.Generator) -> dict:
    sample = train_set.sample(rng)
    if cfg.jitter:
        sample["jitter"] = rng.uniform(-cfg.jitter, cfg.jitter, 4).astype(np.float32)
    return sample


def total(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack([term.double() for term in terms]).sum()


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: Any, cfg: Config) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images = data.robot_images(batch, has_labels=bool(self.cfg.data))  # data.RobotSet lists the batch's keys
        reading = self.model.read(images)  # a models.ShapeReading
        misses = [curve - batch["curve"] for curve in reading.curves]  # each [B, 51, 3], metres
        rig = self.model.rig
        if rig:  # some renderings are empty, and have no curve to learn
            has_robot = batch["simulated"] | batch["labelled"]
            misses = [miss * has_robot[:, None, None] for miss in misses]

        # The paper's terms, on the last curve.
        terms = curve_terms(misses[-1], self.cfg.loss)
        if reading.votes and self.cfg.vote_weight:  # 0 in the published recipes
            terms["votes"] = self.cfg.vote_weight * reading.votes.residuals.mean()

        # Ours: the same on each earlier curve, and two terms on the renderings' masks.
        for number, miss in enumerate(misses[:-1], 1):
            terms[f"before_strip_{number}"] = total(curve_terms(miss, self.cfg.loss).values())
        if reading.strips:
            mask = batch["geometry"][:, :1] / 255  # [B, 1, H, W]
            terms["band"] = total(band_loss(mask, batch["simulated"], strip) for strip in reading.strips)
            terms["on_robot"] = total(on_robot_loss(mask, batch["labelled"], rig, strip) for strip in reading.strips)
        return {"loss": total(terms.values()), **terms}


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    others = []
    matrices = []
    for name, parameter in model.named_parameters():
        is_hidden_matrix = name.startswith("readers.") and parameter.ndim > 1 and ".last." not in name
        if parameter.requires_grad and is_hidden_matrix:
            matrices.append(parameter)
        elif parameter.requires_grad:
            others.append(parameter)
    if not matrices:
        return torch.optim.AdamW(others, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)
    # With Muon, the strips' faint cues for depth are learnt about as soon as the strong ones.
    groups: list[dict] = [{"params": others}, {"params": matrices, "muon": True, "like_adamw": True}]
    return models.Muon(groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    if cfg.schedule == "one_cycle":
        return one_cycle(step, cfg.max_steps, cfg.lr, cfg.betas[1])
    decay = (1 + math.cos(math.pi * step / cfg.max_steps)) / 2
    warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
    return {"lr": cfg.lr * decay * warmup}


# ---- Evaluate


def read_item(frame: data.RobotFrame | data.SimulatedFrame, cfg: Config, facts: dict) -> tuple:
    """A validation item's view (the model's input, uint8 [size, size, 3]) and its curve."""
    seen = framing(cfg, facts)
    if isinstance(frame, data.SimulatedFrame):
        return data.render_robot_frame(frame, seen.rig, seen.size)
    return data.read_robot_frame(frame, seen, cfg.unit)


def errors_mm(curve: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """The paper's mean errors of the robot's shape (MERS) and of its tip (MERT), and its largest error."""
    distances = 1000 * np.linalg.norm(curve - truth, axis=1)[KEY_POINTS]  # [10]
    return {
        "mers_mm": distances.mean(),
        "mert_mm": distances[-1],
        "max_mm": distances.max(),
    }


def score(model: models.ShapeModel, frame: Any, index: int, cfg: Config, device: torch.device, loaded: tuple) -> tuple:
    """The scores of one validation item, and its pictures for the preview, by title."""
    view, truth = loaded
    reading = model.read(models.to_tensor(view, device))
    curves = [curve[0].cpu().numpy() for curve in reading.curves]
    curve = curves[-1]
    ok = model.is_ok(reading)
    if cfg.mode == "eval" and cfg.output:
        data.write_json(Path(cfg.output, f"{frame.name}.json"), {"points_mm": 1000 * curve, "ok": ok})

    row = errors_mm(curve, truth)
    row["ok_share"] = float(ok)
    row["val_loss"] = LOSS_SCALE * np.linalg.norm(curve - truth, axis=1).mean()
    if model.readers:
        row["first_mers_mm"] = errors_mm(curves[0], truth)["mers_mm"]  # before the strips
    baseline = errors_mm(model.mean_curve.cpu().numpy(), truth)
    row["baseline_mers_mm"] = baseline["mers_mm"]
    row["baseline_mert_mm"] = baseline["mert_mm"]

    if model.rig:
        whole = (0, 0, len(view), len(view))
        view = data.draw_robot(view, whole, model.rig, curve, "red")
    pictures = {"image": view}
    if reading.votes:
        pictures["votes' weight"] = models.to_image(reading.votes.weight)
        pictures["votes' arc length"] = models.to_image(reading.votes.s)
    pictures["result (red) and truth (green)"] = data.plot_curves([curve, truth], 160)
    return row, pictures


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    metrics = {key: np.mean([row[key] for row in rows]) for key in rows[0]}
    metrics["max_mm"] = np.max([row["max_mm"] for row in rows])
    return metrics


# ---- Predict


@torch.no_grad()
def sense_shape(
    model: models.ShapeModel, cfg: Config, image: np.ndarray, name: Path | str = "the image"
) -> tuple[np.ndarray, bool]:
    """A frame, uint8 RGB [H, W, 3], to 51 points in millimetres from base to tip, and whether to trust them."""
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise UserError(f"{name} must be uint8 RGB [H, W, 3], not {image.dtype} {list(image.shape)}")
    view, box = framing(cfg, model.facts).view(image, name)
    if box is None:
        data.warn_once(f"not ok: {data.rig_misfit(model.rig, image)}")
    reading = model.read(models.to_tensor(view, model.mean_curve.device))
    points_mm = 1000 * reading.curves[-1][0].cpu().numpy()
    return points_mm, box is not None and model.is_ok(reading)


def predict(model: models.ShapeModel, cfg: Config, facts: dict, device: torch.device) -> None:
    from predict.shape import draw_straight_robots, sense_files

    if cfg.straight:
        rig = data.choose_rig(cfg.rig, facts, cfg.crop, default=None)
        draw_straight_robots(rig, cfg.input, cfg.output)
    else:
        data.check_same_rig(cfg.rig, facts)
        sense_files(functools.partial(sense_shape, model, cfg), framing(cfg, facts), cfg.input, cfg.output)


# ---- Train: from here on, all the scripts are the same

RANK = int(os.environ.get("RANK", 0))  # torchrun sets these two
WORLD = int(os.environ.get("WORLD_SIZE", 1))
RUNS = Path("out", Path(__file__).stem)
SOURCES = data.loaded_sources(Path(__file__))  # this file, and the modules that it has imported
PATIENCE = 25  # steps in a row with a NaN before the run gives up; float16's scaler needs up to 16 to find its range


def train(given: dict, device: torch.device, cleanup: contextlib.ExitStack) -> dict:
    """Train to max_steps, or until told to stop. `given` holds the command line's settings."""
    cfg = Config(**given)
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    out, state = open_run(given, cleanup)  # the folder, and its last checkpoint: empty if the run is new
    step = state.get("step", 0)
    skipped = state.get("skipped", 0)
    history = state.get("history", [])  # one row for each evaluation

    # A resumed run has its own settings, and a new one those of the network that it starts from.
    start = state or (read_checkpoint(cfg.init_from) if cfg.init_from else {})
    if start.get("retired"):
        raise UserError(f"{out if state else cfg.init_from}: {start['retired']}")
    inherited = identity(start.get("config", {}))
    if not state:
        inherited = {key: inherited[key] for key in MODEL_SETTINGS if key in inherited}
    cfg = Config(**inherited | given)

    # Data. A bad validation file stops the run now, and not in an hour.
    train_set, val_items, facts = load_data(cfg, start.get("facts", {}))
    digests = data.digest_files(identity(asdict(cfg))) if RANK == 0 else {}
    if state:
        check_same_run(out, state, cfg, data.plain(facts), digests)
    elif (cfg.data or cfg.val_data) and not cfg.debug:
        read = functools.partial(read_item, cfg=cfg, facts=facts)
        data.check_files(read, val_items[RANK::WORLD], cfg.num_workers)
    facts = state.get("facts", data.plain(facts))

    # Model. DDP and compile wrap the objective, so `model` stays the bare network that is scored and saved.
    torch.manual_seed(cfg.seed)
    model = build_model(cfg, facts, pretrained=not start)
    if start:
        models.load_weights(model, start, adopt=not state)
    if device.type == "cuda" and WORLD > 1:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    objective = Objective(model, cfg).to(device)
    if any(row["step"] == cfg.max_steps for row in history):
        data.say(f"{out}: has finished, so it is only scored again")
        metrics, _ = evaluate(model, val_items, cfg, facts, device)
        return {"step": step, **metrics, "out_dir": str(out)}

    # Optimiser and precision. Each group follows the schedule at its own multiple of cfg.lr, unless it has "fixed_lr".
    optimizer = build_optimizer(model, cfg)
    owned = set(model.parameters())
    if others := [weight for weight in objective.parameters() if weight.requires_grad and weight not in owned]:
        optimizer.add_param_group({"params": others})  # such as a critic's
    multiples = [group["lr"] / (cfg.lr or 1) for group in optimizer.param_groups]
    dtype = torch.float32 if cfg.dtype == "auto" else getattr(torch, cfg.dtype)
    if cfg.dtype == "auto" and device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)  # otherwise it does nothing
    if state:
        objective.load_state_dict(state["extras"], strict=False)
        optimizer.load_state_dict(state["optimizer"])
        scaler.load_state_dict(state["scaler"] or scaler.state_dict())
    ddp: Any = DDP(objective, gradient_as_bucket_view=True) if WORLD > 1 else objective
    ddp.broadcast_buffers = False  # only evaluation reads BatchNorm's statistics
    torch._functorch.config.backward_pass_autocast = "off"  # or compile would undo models.full_precision backwards
    forward = torch.compile(ddp) if cfg.compile else ddp

    def best_score() -> float | None:
        scores = [row[BEST_METRIC] for row in history if math.isfinite(row[BEST_METRIC])]
        return (max if HIGHER_IS_BETTER else min)(scores, default=None)

    def save(name: str) -> None:
        if RANK > 0:
            return
        extras = {key: x for key, x in objective.state_dict().items() if not key.startswith("model.")}
        checkpoint = {"format": 1, "release": data.RELEASE, "task": TASK, "step": step, "config": asdict(cfg)}
        checkpoint |= {"facts": facts, "model": model.state_dict(), "extras": extras}
        checkpoint |= {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict(), "skipped": skipped}
        checkpoint |= {"history": history, "best": best_score(), "digests": digests}
        content = io.BytesIO()  # on a file, torch.save would report a full disk obscurely
        torch.save(checkpoint, content)
        data.write_bytes(out / name, content.getvalue())  # under another name, synced, and then renamed

    def due(every: int) -> bool:
        return step == cfg.max_steps or (step > 0 and every > 0 and step % every == 0)

    stop = data.stop_on_signals()  # Ctrl-C and its like now finish the step, save and leave
    sampler = functools.partial(make_sample, train_set, cfg)
    batches = cleanup.enter_context(data.load_batches(sampler, cfg, step, device))
    save("last.pt")
    log = cleanup.enter_context(data.Log(out, step, history, asdict(cfg), SOURCES, BEST_METRIC))
    size = sum(weight.numel() for weight in owned)
    data.say(f"{out}: from step {step}, {size:,} parameters, {WORLD} rank(s), {device.type}, {dtype}")
    failures = 0  # steps in a row that met a NaN

    while True:
        # Evaluate, unless the checkpoint that we resumed from already has this step's scores.
        if due(cfg.eval_every) and not any(row["step"] == step for row in history):
            with log.paused():
                for buffer in model.buffers() if WORLD > 1 else ():
                    dist.broadcast(buffer, 0)  # score the BatchNorm statistics that are saved
                facts |= calibrate(model.eval(), train_set, cfg, device)
                metrics, preview = evaluate(model, val_items, cfg, facts, device)
                model.train()
            log.write("val", step, metrics, preview)
            earlier_best = best_score()
            history.append({"step": step} | metrics)
            if best_score() != earlier_best:
                save("best.pt")
            save("last.pt")
        if step == cfg.max_steps:
            return history[-1] | {"out_dir": str(out)}

        # This step's data, seed and learning rate. All three follow from `step`, so a resume is exact.
        micro_batches = [next(batches) for _ in range(cfg.grad_accum)]
        torch.manual_seed(hash((cfg.seed, step, RANK)) % 2**32)  # for dropout
        settings = schedule(step, cfg, history)
        for group, multiple in zip(optimizer.param_groups, multiples):
            if not group.get("fixed_lr"):
                group.update(settings, lr=settings["lr"] * multiple)

        # Forward and backward.
        statistics = [buffer.clone() for buffer in objective.buffers()]  # BatchNorm's, which a NaN would ruin
        totals: dict[str, Tensor] = {}
        for batch in micro_batches:
            ddp.require_backward_grad_sync = batch is micro_batches[-1]  # average over the ranks once a step
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                terms = forward(batch)
            scaler.scale(terms["loss"] / cfg.grad_accum).backward()
            for name, term in terms.items():
                totals[name] = totals.get(name, 0) + term.detach().float() / cfg.grad_accum
        scaler.unscale_(optimizer)
        totals["grad_norm"] = nn.utils.clip_grad_norm_(objective.parameters(), cfg.grad_clip or math.inf)

        # The ranks agree on the figures and on whether to stop. This is the step's one wait for the device.
        wants_to_stop = stop.is_set() or time.monotonic() > deadline
        totals["stop"] = torch.full((), float(wants_to_stop), device=device)
        means = torch.stack(list(totals.values())) / WORLD
        if WORLD > 1:
            dist.all_reduce(means)
        figures = dict(zip(totals, means.tolist()))
        stopping = figures.pop("stop") > 0

        # Update the weights, or skip the step on every rank if any of them met a NaN.
        if math.isfinite(sum(figures.values())):
            optimizer.step()
            failures = 0
        else:
            for buffer, before in zip(objective.buffers(), statistics):
                buffer.copy_(before)
            failures += 1
            skipped += 1
        scaler.update()
        optimizer.zero_grad()
        step += 1
        if failures == min(PATIENCE, cfg.max_steps):
            raise UserError(f"no finite loss since step {step - failures}; resume with a lower --lr, --out_dir={out}")

        # Log and save. A save comes before each evaluation, so a kill during one loses nothing.
        log.add(figures)
        if due(cfg.log_every):
            log.write_means(step, lr=optimizer.param_groups[0]["lr"], skipped=skipped)
        if cfg.keep_every and step % cfg.keep_every == 0:
            save(f"step_{step:07}.pt")
        if stopping or due(cfg.save_every) or due(cfg.eval_every):
            save("last.pt")
        if stopping:
            return {"step": step, "stopped": True}


@torch.no_grad()
def evaluate(model: Any, items: list, cfg: Config, facts: dict, device: torch.device) -> tuple[dict, list]:
    """The metrics of the validation items, in float32, and six rows of pictures. Each rank scores its share."""
    model.eval()
    items = items[:8] if cfg.debug else items
    preview_every = math.ceil(len(items) / 6)
    share = []
    read = functools.partial(read_item, cfg=cfg, facts=facts)
    with data.read_ahead(read, items[RANK::WORLD], cfg.num_workers) as contents:
        for loaded, i in zip(contents, range(RANK, len(items), WORLD)):
            row, pictures = score(model, items[i], i, cfg, device, loaded)
            share.append((i, row, data.titled_row(pictures) if i % preview_every == 0 else None))
    shares = [share] * WORLD
    if WORLD > 1:
        dist.all_gather_object(shares, share)
    results = sorted(result for part in shares for result in part)  # in the items' order
    rows = [row for _, row, _ in results]

    if cfg.mode == "eval" and cfg.output and RANK == 0:
        save_scores(Path(cfg.output), items, rows, facts)
    metrics = data.plain(summarize(rows, facts))
    has_sound_weights = all(weight.isfinite().all() for weight in model.parameters())
    if not has_sound_weights or not math.isfinite(metrics.get("val_loss", 0)):
        metrics[BEST_METRIC] = math.nan  # NaN answers, once rounded to pixels or labels, would still get a score
    return metrics, [preview for _, _, preview in results[::preview_every]]


def identity(settings: dict) -> dict:
    """Those of the settings that make a run what it is."""
    names = vars(Config()).keys() - OPERATIONAL
    return {key: settings[key] for key in sorted(settings) if key in names}


def open_run(given: dict, cleanup: contextlib.ExitStack) -> tuple[Path, dict]:
    """Rank 0 locks the run's folder, and sends its last checkpoint to the others."""
    cfg = Config(**given)
    out = data.name_run(RUNS, identity(given), SOURCES)  # so the same command resumes, and an edit starts afresh
    if cfg.out_dir:
        out = Path(cfg.out_dir, "debug" if cfg.debug else "")
    found: list[dict] = [{}]
    if RANK == 0:
        try:
            cleanup.enter_context(FileLock(out / ".lock", timeout=0))
        except TimeoutError as error:
            raise UserError(f"{out}: another run is using it; stop that, or choose another --out_dir") from error
        if (out / "last.pt").exists():
            found = [read_checkpoint(out / "last.pt")]
        elif any((out / name).exists() for name in ("best.pt", "config.py", "metrics.jsonl", "source")):
            raise UserError(f"{out}: holds a run's files but no last.pt; choose another --out_dir")
    cleanup.enter_context(data.sample_cache(out, cfg.cache_dir))
    if WORLD > 1:
        dist.broadcast_object_list(found)
    never_began = found[0].get("step") == 0 and "optimizer" in found[0]  # so mended data or settings are welcome
    return out, {} if never_began else found[0]


def check_same_run(out: Path, state: dict, cfg: Config, facts: dict, digests: dict) -> None:
    """A run goes on only as it began. Its length may change, and the rate of the steps that are left."""
    if "optimizer" not in state:
        raise UserError(f"{out / 'last.pt'}: lacks the optimiser's state, so it cannot resume; use it as --init_from")
    if state["step"] > cfg.max_steps:
        raise UserError(f"{out}: is at step {state['step']}, past --max_steps={cfg.max_steps}")
    may_change = {"max_steps", "lr"} if state["step"] < cfg.max_steps else {"max_steps"}
    began = identity(state["config"])
    changes = [f"{key}={began[key]!r}" for key in began if key not in may_change and getattr(cfg, key) != began[key]]
    changes += [f"other files in --{key}" for key in digests if state["digests"].get(key, digests[key]) != digests[key]]
    changes += [f"other {key}" for key in FIXED_FACTS if data.plain(state["facts"].get(key)) != facts.get(key)]
    if changes:
        raise UserError(f"{out}: holds a run with {', '.join(changes)}; choose another --out_dir")


def read_checkpoint(name: str | Path) -> dict:
    path = Path(models.__file__).parent / f"weights/{TASK}.pt" if name == "pretrained" else Path(name)
    with data.opening_checkpoint(path):
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    return migrate.upgrade(state, TASK, path)


def restore(state: dict, given: dict, device: str | torch.device) -> tuple[Any, Config]:
    """A checkpoint's model, ready to answer, and its settings under those that were given."""
    torch.backends.cudnn.allow_tf32 = False  # as in set_up_device
    inherited: dict = identity(state["config"]) | {"debug": False}
    if "data" in given:
        inherited["val_data"] = ""  # new data has a new validation set
    cfg = Config(**inherited | given)
    model = state["network"]() if "network" in state else build_model(cfg, state["facts"], pretrained=False)
    models.load_weights(model, state)
    return model.to(device).eval(), cfg


def load(ckpt: str | Path = "pretrained", device: str = "cpu", **settings: object) -> tuple[Any, Config]:
    """For use from Python: the model and the settings of a checkpoint, as predict has them."""
    return restore(read_checkpoint(ckpt), settings | {"mode": "predict"}, device)


def set_up_device(cfg: Config) -> torch.device:
    """Choose this rank's device, and join the other ranks."""
    torch.backends.cudnn.allow_tf32 = False  # TF32 keeps 10 of float32's 23 bits: too few for geometry and scores
    torch.backends.cudnn.benchmark = cfg.mode == "train"
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cpu")
    if cfg.device != "cpu" and gpus >= ranks_here:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        data.point_to_gpu_preset(TASK, cfg.mode)
    elif cfg.device == "cuda":
        raise UserError(f"--device=cuda needs a GPU for each rank: {gpus} usable for {ranks_here}")
    elif cfg.device == "auto":
        data.say(f"using the CPU: {gpus} usable GPU(s) for {ranks_here} rank(s)")
    if WORLD > 1:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=data.meet_ranks(device),
            rank=RANK,
            world_size=WORLD,
            device_id=device if device.type == "cuda" else None,
            timeout=datetime.timedelta(hours=12),  # a rank may wait out another's evaluation, or its long video
        )
    return device


def main() -> None:
    with data.plain_errors(), contextlib.ExitStack() as cleanup:
        given = configurator.parse(Config, sys.argv[1:])
        cfg = Config(**given)
        torch.set_anomaly_enabled(cfg.debug)
        if cfg.mode == "predict" and not cfg.output:
            raise UserError("predict needs --output=FOLDER")
        device = set_up_device(cfg)
        result = {}
        if cfg.mode == "train":
            result = train(given, device, cleanup)
        else:
            name = cfg.ckpt or data.only_checkpoint(RUNS, cfg.out_dir, cfg.mode)
            state = read_checkpoint(name)
            data.say(f"using {name}, step {state['step']}")
            model, cfg = restore(state, given, device)
        if cfg.mode == "eval":
            _, items, _ = load_data(cfg, state["facts"])
            with data.writing_results(cfg.output, cfg.data, cfg.val_data):
                metrics, _ = evaluate(model, items, cfg, state["facts"], device)
            result = {"step": state["step"], **metrics}
        if cfg.mode == "predict":
            with data.writing_results(cfg.output), torch.no_grad():
                predict(model, cfg, state["facts"], device)
            data.say(f"wrote {cfg.output}")
        if result and RANK == 0:
            print(data.to_json(result))
        if not math.isfinite(result.get(BEST_METRIC, 0)):
            raise UserError(f"the model's {BEST_METRIC} is nan; try a lower --lr or --dtype=float32")
        if WORLD > 1:
            dist.barrier()
            dist.destroy_process_group()  # not after an error: NCCL would wait for the other ranks


if __name__ == "__main__":
    main()
