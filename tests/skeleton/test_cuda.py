"""The CUDA path, as far as a machine without a GPU can follow it."""

import contextlib
import datetime
import functools
import json
import sys
import typing
from unittest import mock

import pytest
import torch
from helpers import ROOT, SCRIPTS, finish, last_json, refusal, rows, start, torchrun
from tiny_data import save, scene

import configurator
import data
import models

# Beside every choice of `model`.
VARIANTS = {
    "harmonizer": ["--model=efficientnet --weights= --loss=dynamic"],
    "homography": ["--loss=bihome", "--model=zhang --loss=triplet", "--loss=photometric"],
    "panoptic": [
        "--detail=0 --boundary_loss=plain --boundary_scales=2 --snap=1 --shots=1",
        "--stage=2 --student=adapter --width=1 --shots=1",
        "--stage=2 --backbone=none --width=2 --pixel_scale=0.7 --mirror=true --shots=1",
    ],
    "shape": ["--rig=moss --shapes=4 --size=32 --model=mossnet --passes=2 --jitter=0.1"],
}
SMALL = {"shape": "--size=48"}


def test_every_model_trains_scores_and_predicts_under_cudas_rules_and_a_step_never_waits(tiny):
    for time in range(2):
        save(f"in/{time}.png", scene(0, 48, time))
    runs = {}
    for script in map(tiny, SCRIPTS):
        choices = typing.get_args(typing.get_type_hints(script.module.Config).get("model"))
        variants = [f"--model={choice}" for choice in choices] or [""]
        for variant in variants + VARIANTS.get(script.task, []):
            flags = [*script.flags, *SMALL.get(script.task, "").split(), *variant.split()]
            predict_flags = [*script.predict_flags("in"), f"--output=result{len(runs)}"]
            runs[f"{script.path.stem} {variant}"] = script.path.stem, flags, predict_flags
    out, _ = finish(start([sys.executable, ROOT / "tests/pretend_cuda.py", json.dumps(runs)]))
    assert last_json(out) == dict.fromkeys(runs, 0)


def test_a_backward_pass_stays_on_its_device_and_reaches_every_parameter(script, monkeypatch):
    """On the meta device, mixing in a CPU tensor or reading a value raises, as it would fail or stall on CUDA."""
    module = script.module
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # which has no meta form
    cfg = module.Config(**configurator.parse(module.Config, script.flags))
    train_set, _, facts = module.load_data(cfg, {})
    objective = module.Objective(module.build_model(cfg, facts, False), cfg).to("meta")
    sampler = functools.partial(module.make_sample, train_set, cfg)
    with data.load_batches(sampler, cfg, 0, torch.device("meta")) as batches:
        objective(next(batches))["loss"].backward()
    assert all(parameter.grad is not None for parameter in objective.parameters() if parameter.requires_grad)


def test_nccl_gets_its_device_and_hours_to_wait(tiny, monkeypatch):
    module, join = tiny("train_shape").module, mock.Mock()
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(module, "WORLD", 2)
    monkeypatch.setattr(module.dist, "init_process_group", join)
    with (
        mock.patch.object(module.data, "meet_ranks", return_value=None),
        mock.patch.multiple(torch.cuda, device_count=lambda: 2, is_available=lambda: True, set_device=mock.Mock()),
    ):
        device = module.set_up_device(module.Config(mode="eval"))
    assert join.call_args.args == ("nccl",) and join.call_args.kwargs["device_id"] == device == torch.device("cuda", 1)
    assert join.call_args.kwargs["timeout"] > datetime.timedelta(hours=2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("flag", ["--dtype=bfloat16", "--dtype=float16", "--compile"])
def test_on_every_gpu_of_this_machine(script, flag):
    gpus = torch.cuda.device_count()
    flags = [*script.flags, flag, "--device=cuda", f"--batch_size={2 * gpus}", "--max_steps=30", "--out_dir=run"]
    out, _ = finish(start([*torchrun(gpus), script.path, *flags]))
    on_cpu = script.eval("--ckpt=run/last.pt", "--device=cpu")
    assert last_json(out)["val_loss"] == pytest.approx(on_cpu["val_loss"], rel=0.02)


def test_cuda_without_a_usable_gpu_is_refused_and_auto_takes_the_cpu(tiny, monkeypatch, capsys):
    script = tiny("train_template")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # as with a driver that is too old
    assert "needs a GPU for each rank: 0 usable" in refusal(script.train, "--device=cuda")
    assert script.module.set_up_device(script.module.Config()).type == "cpu"
    assert "using the CPU: 0 usable" in capsys.readouterr().err


def test_float32_is_never_tf32(tiny, monkeypatch):
    script, seen = tiny("train_shape"), set()
    schedule = script.module.schedule

    def watched(*args):
        seen.add(torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
        return schedule(*args)

    monkeypatch.setattr(script.module, "schedule", watched)
    torch.backends.cudnn.allow_tf32 = True  # torch's default
    script.train("--dtype=float32")
    torch.backends.cudnn.allow_tf32 = True
    script.module.load()
    assert seen == {False} and not torch.backends.cudnn.allow_tf32


def test_compile_keeps_the_backward_pass_of_full_precision_in_float32(tiny, monkeypatch):
    script = tiny("train_template")
    matrix = torch.randn(8, 8)

    class Objective(torch.nn.Module):
        def __init__(self, model, cfg):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(8, 8))

        def forward(self, batch):
            return {"loss": models.full_precision(torch.mm)(self.weight, matrix).sum()}

    monkeypatch.setattr(script.module, "Objective", Objective)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))  # needs no compiler
    monkeypatch.setattr(torch._functorch.config, "backward_pass_autocast", "same_as_forward")  # torch's default
    script.train("--compile", "--dtype=bfloat16", "--max_steps=1", "--out_dir=run")
    assert rows("run")[0]["grad_norm"] == pytest.approx(8**0.5 * matrix.sum(1).norm().item(), rel=1e-6)


def test_machines_that_disagree_on_the_device_are_refused(monkeypatch):
    store = torch.distributed.HashStore()
    monkeypatch.setattr(torch.distributed, "rendezvous", lambda _: iter([(store, 0, 1)]))
    monkeypatch.setattr(data.uuid, "uuid4", lambda: mock.Mock(hex="start"))
    data.meet_ranks(torch.device("cuda"))
    with pytest.raises(configurator.UserError, match="only some of the machines"):
        data.meet_ranks(torch.device("cpu"))
