from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configurator import Amount, Count, Share, UserError, parse
from data import as_preset


@dataclass
class Config:
    lr: Amount = 0.1
    shift: float = 0.0
    limit: Count | None = None
    max_steps: Count = 10
    share: Share = 0.5
    compile: bool = False
    out_dir: str = ""
    data: str = ""
    depth: Literal[18, 34] = 18
    betas: tuple[float, float] = (0.9, 0.99)
    freeze: tuple[str, ...] = ()


def test_values_convert_by_the_fields_type():
    Path("a.py").write_text("import math\n_half = 1 / 2\nlr = _half\nmax_steps = 1e3\n")
    flags = ["--lr=7", "--compile", "a.py", "--out_dir=2024", "--depth", "34", "--betas=0.5,0.75", "--freeze=a.b,c"]
    expected = dict(
        lr=0.5, max_steps=1000, compile=True, out_dir="2024", depth=34, betas=(0.5, 0.75), freeze=("a.b", "c")
    )
    assert repr(sorted(parse(Config, flags).items())) == repr(sorted(expected.items()))
    assert parse(Config, ["a.py", "--max-steps", "3", "--compile=False", "--out_dir=a=b"]) == dict(
        lr=0.5, max_steps=3, compile=False, out_dir="a=b"
    )


@pytest.mark.parametrize(
    "flag",
    [
        "--lr=nan",
        "--lr=-1",
        "--lr",
        "--max_steps=1.5",
        "--max_steps=0",
        "--share=2",
        "--compile=maybe",
        "--depth=50",
        "--betas=1",
    ],
)
def test_a_bad_value_names_its_flag(flag):
    with pytest.raises(UserError, match=flag):
        parse(Config, [flag])


@pytest.mark.parametrize(
    ("text", "words"), [("max_step = 1", "mean 'max_steps'"), ("lr = ", "SyntaxError"), ("lr = True", "lr")]
)
def test_a_bad_preset_is_named(text, words):
    Path("a.py").write_text(text)
    with pytest.raises(UserError, match=f"a.py.*{words}"):
        parse(Config, ["a.py"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_presets_as_windows_saves_them(encoding):
    Path("a.py").write_bytes('# résumé\r\nout_dir = "été"\r\n\r\n'.encode(encoding))
    assert parse(Config, ["a.py"]) == {"out_dir": "été"}


@settings(derandomize=True, deadline=None, database=None)
@given(st.text().filter(lambda text: not text.startswith("~/")), st.floats(0, 1e300), st.integers(1, 2**63))
def test_any_value_survives_a_flag_and_then_a_preset(tmp_path_factory, text, number, count):
    values, preset = {"data": text, "lr": number, "max_steps": count}, tmp_path_factory.getbasetemp() / "preset.py"
    preset.write_bytes(as_preset(values).encode())
    assert (
        parse(Config, [f"--{key}={value}" for key, value in values.items()]) == parse(Config, [str(preset)]) == values
    )


def test_a_setting_may_be_negative_or_optional():
    assert parse(Config, ["--shift", "-1.5", "--limit=3"]) == {"shift": -1.5, "limit": 3}
    Path("a.py").write_text("limit = None")
    assert parse(Config, ["a.py"]) == parse(Config, ["--limit=none"]) == {"limit": None}
    with pytest.raises(UserError, match="from 1 to inf"):
        parse(Config, ["--limit=0"])
