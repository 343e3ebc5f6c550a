"""Texts, the windows drawn from them, and lists of recipes. None of this needs Paddle."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import pre_tokenizers

from harness.launcher import rank_environment
from paddle_fp4.cli import inputs
from paddle_fp4.cli.inputs import Passage
from paddle_fp4.cli.tasks import corpus
from paddle_fp4.config.errors import ConfigError


def test_prompts_are_read_but_not_learnt(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"Src": "Q", "TGT": "A"}\n\n{"text": "T"}\n')
    text = corpus.tokenize(inputs.read_passages(str(tmp_path / "data.jsonl")), str.encode)
    assert np.array(text.window(0, 99)).tolist() == [list(b"Q\nA\n\nT\n\n"), [-100, -100, *b"A\n\nT\n\n"]]


def test_plain_text_is_drawn_evenly_by_the_seed():
    data = np.random.default_rng(0).integers(1, 128, 5000).astype("uint8").tobytes()
    text = corpus.tokenize([Passage(data[:77].decode()), Passage(data[77:].decode())], str.encode)
    training, held_out = corpus.split_windows(text, "", length=16, batch=4, steps=5, seed=7)
    # Stored runs resume on these very batches.
    starts = (np.random.default_rng(7).random(20) * (4500 - 16)).astype(int)
    assert [bytes(window["labels"].tolist()) for window in training] == [data[s + 1 : s + 17] for s in starts]
    assert held_out.starts.tolist() == np.linspace(4500, 4983, 28).astype(int).tolist()


def test_the_windows_are_exactly_those_with_a_target():
    lengths = np.random.default_rng(0).integers(0, [60, 4], (40, 2))
    passages = [Passage(c * n, c == "t") for pair in lengths for c, n in zip("st", pair, strict=True)]
    passages.append(Passage("t"))
    whole = "".join(passage.text for passage in passages)
    training, held_out = corpus.split_windows(corpus.tokenize(passages, str.encode), "", 8, 4, 3000, 0)
    boundary = len(whole) - len(whole) // 10
    useful = {start for start in range(len(whole) - 8) if "t" in whole[start + 1 : start + 9]}
    assert set(training.starts) == {start for start in useful if start + 8 < boundary}
    assert set(held_out.starts) <= {start for start in useful if start >= boundary}
    assert held_out.count_targets(0, 4) == sum(whole[s + 1 : s + 9].count("t") for s in held_out.starts[:4])


def test_a_text_that_is_nearly_all_one_prompt_is_refused():
    text = corpus.tokenize([Passage("s" * 999, False), Passage("t")], str.encode)
    with pytest.raises(ConfigError, match="the training part of it has nothing to predict"):
        corpus.split_windows(text, "it", 8, 4, 1, 0)


@pytest.mark.parametrize(
    ("name", "encoding"), [("a.txt", "utf-8"), ("a.txt", "utf-16"), ("a.jsonl", "utf-8")]
)
def test_long_text_is_cut_where_a_tokenizer_cuts_it(tmp_path, name, encoding):
    text = "".join(f"Ligne {n},  第{n}行.\n\n  " for n in range(15000))
    content = json.dumps({"text": text}) if name.endswith("l") else (text + "\n\n").replace("\n", "\r\n")
    (tmp_path / name).write_bytes(content.encode(encoding))
    pieces = [passage.text for passage in inputs.read_passages(str(tmp_path / name))]
    assert len(pieces) > 1 and "".join(pieces) == text + "\n\n"

    def words(text):
        return [word for word, _ in pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)]

    left, right = pieces[0][-50:], pieces[1][:50]
    assert words(left) + words(right) == words(left + right)


PEAK_GROWTH = """
import pathlib, re, sys
from paddle_fp4.cli import inputs
from paddle_fp4.cli.tasks import corpus

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

before = peak()
inputs.check_text(sys.argv[1])
text = corpus.tokenize(inputs.read_passages(sys.argv[1]), str.encode)
windows, _ = corpus.split_windows(text, "", 128, 8, 250, 0)
windows.count_targets(0, len(windows))
print(peak() - before)
"""


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_text_takes_under_three_bytes_a_byte(tmp_path, name):
    # One emoji makes Python hold a whole string at four bytes a character.
    line = json.dumps({"src": "some words " * 40, "tgt": "more words 🙂" * 20}, ensure_ascii=False) + "\n"
    (tmp_path / name).write_text(line * 20_000)
    command = [sys.executable, "-c", PEAK_GROWTH, tmp_path / name]
    growth = int(subprocess.check_output(command, env=rank_environment()))
    assert growth < 3 * (tmp_path / name).stat().st_size


def test_a_recipes_own_lists_may_hold_commas():
    variants = inputs.parse_recipes(
        "OFF, nvfp4:skip=layers.0,Layers.3,fp4:skip=a,b:dge=0,fp4:overrides=up=fp8,down=fp4:dge=0,fp8"
    )
    assert [list(variant.values()) for variant in variants.values()] == [
        ["off"],
        ["nvfp4", ("layers.0", "Layers.3")],
        ["fp4", ("a", "b"), False],
        ["fp4", {"up": "fp8", "down": "fp4:dge=0"}],
        ["fp8"],
    ]
    with pytest.raises(ConfigError, match="fp5"):
        inputs.parse_recipes("fp4:skip=a:dge=0,fp5")


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("off fp4", ["off", "fp4"]),
        ("fp4:skip=q_proj k_proj off", ["fp4:skip=q_proj,k_proj", "off"]),
        (" fp4 : clip = 0.97 , fp8 ", ["fp4:clip=0.97", "fp8"]),
        ('fp4:overrides={ "a": "fp8", "b": "off" }', ['fp4:overrides={"a":"fp8","b":"off"}']),
    ],
)
def test_a_space_between_names_separates_them(text, labels):
    assert list(inputs.parse_recipes(text)) == labels


@pytest.mark.parametrize("name", ["a.ndjson", "a.JSONL", "a.json", "a.jsonlines", "a.txt", "a.jsonl.1", "a"])
def test_records_are_read_as_records_or_with_a_warning(tmp_path, caplog, name):
    (tmp_path / name).write_text('{"text": "T"}')
    (passage,) = inputs.read_passages(str(tmp_path / name))
    is_plain = name in ("a.txt", "a.jsonl.1", "a")
    assert passage.text == ('{"text": "T"}' if is_plain else "T\n\n")
    assert ("is read as plain text" in caplog.text) == is_plain


def test_a_compressed_text_gets_the_way_out(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "T"}'))
    with pytest.raises(ConfigError, match=r"is compressed.*<\(zcat"):
        inputs.check_text(str(tmp_path / "a.jsonl.gz"))
