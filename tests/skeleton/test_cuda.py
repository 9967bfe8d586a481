"""The CUDA path, as far as a machine without a GPU can follow it."""

import contextlib
import datetime
import json
import sys
import typing
from unittest import mock

import pytest
import torch
from helpers import ROOT, finish, last_json, refusal, start, torchrun
from tiny_data import save, scene

import configurator

# Beside every choice of `model`.
VARIANTS = {
    "harmonizer": ["--loss=dynamic"],
    "homography": ["--loss=bihome", "--model=zhang --loss=triplet", "--loss=photometric"],
    "panoptic": ["--detail=0", "--stage=2", "--stage=2 --backbone=none"],
}
SMALL = {"interp": "--taps=3", "shape": "--size=48"}


def test_every_model_trains_scores_and_predicts_under_cudas_rules_and_a_step_never_waits(script):
    choices = typing.get_args(typing.get_type_hints(script.module.Config).get("model"))
    variants = [f"--model={choice}" for choice in choices] or [""]
    variants += VARIANTS.get(script.task, [])
    flags = [[*script.flags, *SMALL.get(script.task, "").split(), *variant.split()] for variant in variants]
    for time in range(2):
        save(f"in/{time}.png", scene(0, 48, time))
    arguments = [script.path.stem, json.dumps(flags), json.dumps(script.predict_flags("in"))]
    out, _ = finish(start([sys.executable, ROOT / "tests/pretend_cuda.py", *arguments]))
    assert dict(zip(variants, last_json(out))) == dict.fromkeys(variants, 0)


def test_a_backward_pass_stays_on_its_device_and_reaches_every_parameter(script, monkeypatch):
    """On the meta device, mixing in a CPU tensor or reading a value raises, as it would fail or stall on CUDA."""
    module = script.module
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # which has no meta form
    cfg = module.Config(**configurator.parse(module.Config, script.flags))
    train_set, _, facts = module.load_data(cfg, {})
    objective = module.Objective(module.build_model(cfg, facts, False), cfg).to("meta")
    objective(next(module.load_batches(train_set, cfg, 0, torch.device("meta"))))["loss"].backward()
    assert all(parameter.grad is not None for parameter in objective.parameters() if parameter.requires_grad)


def test_a_missing_gpu_and_an_old_driver_are_told_apart(tiny, monkeypatch, capsys):
    script = tiny("train_shape")
    assert "needs a GPU for each rank: 0 GPU(s)" in refusal(script.train, "--device=cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "driver" in refusal(script.train, "--device=cuda")
    assert script.module.set_up_device(script.module.Config()).type == "cpu"
    assert "CUDA cannot start on the 4 GPU(s)" in capsys.readouterr().err


def test_nccl_gets_its_device_and_hours_to_wait(tiny, monkeypatch):
    module, join = tiny("train_shape").module, mock.Mock()
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(module, "WORLD", 2)
    monkeypatch.setattr(module.dist, "init_process_group", join)
    with (
        mock.patch.object(module, "allow_tf32"),
        mock.patch.object(module.data, "meet_ranks", return_value=None),
        mock.patch.multiple(torch.cuda, device_count=lambda: 2, is_available=lambda: True, set_device=mock.Mock()),
    ):
        device = module.set_up_device(module.Config(mode="eval"))
    assert join.call_args.args == ("nccl",) and join.call_args.kwargs["device_id"] == device == torch.device("cuda", 1)
    assert join.call_args.kwargs["timeout"] > datetime.timedelta(hours=2)


def test_evaluation_runs_without_tf32_and_training_gets_it_back(tiny, monkeypatch):
    script, seen = tiny("train_shape"), {}

    def watch(name):
        function = getattr(script.module, name)

        def watched(*args):
            seen[name] = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
            return function(*args)

        monkeypatch.setattr(script.module, name, watched)

    watch("score")
    watch("schedule")
    script.train("--eval_every=2")
    assert seen == {"score": (False, False), "schedule": (True, True)}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("flag", ["--dtype=bfloat16", "--dtype=float16", "--compile"])
def test_on_every_gpu_of_this_machine(script, flag):
    gpus = torch.cuda.device_count()
    flags = [*script.flags, flag, "--device=cuda", f"--batch_size={2 * gpus}", "--max_steps=30", "--out_dir=run"]
    out, _ = finish(start([*torchrun(gpus), script.path, *flags]))
    on_cpu = script.eval("--ckpt=run/last.pt", "--device=cpu")
    assert last_json(out)["val_loss"] == pytest.approx(on_cpu["val_loss"], rel=0.02)


def test_a_model_loaded_from_python_answers_without_tf32(tiny):
    module = tiny("train_shape").module
    module.allow_tf32(True)
    module.load()
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_one_machine_without_cuda_takes_all_to_the_cpu_and_is_named(tiny, monkeypatch, capsys):
    store = torch.distributed.HashStore()
    store.set("cuda/1", "CUDA cannot start on node2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("toolbox.process.why_no_cuda", lambda: "")
    module = tiny("train_shape").module
    assert not module.data.takes_cuda(module.Config(), "shape", store) and "node2" in capsys.readouterr().err
