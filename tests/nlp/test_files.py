import argparse
import json

import pytest

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.files import read_config, read_text
from paddle_fp4.config.keys import config_to_arguments

TEXT = "première ligne\n第二行\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]
CONFIG = {"fp4_recipe": "off", "fp4_dge": False, "max_steps": 3, "output_dir": "résultats 1"}
YAML = "fp4_recipe: off\nfp4_dge: false\nmax_steps: 3\noutput_dir: résultats 1\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_way_of_saving_reads_the_same(tmp_path, encoding, newline):
    for name, text in {"a b é.txt": TEXT, "c.JSON": json.dumps(CONFIG, indent=1), "c.yml": YAML}.items():
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a b é.txt") == TEXT
    assert read_config(tmp_path / "c.JSON") == read_config(tmp_path / "c.yml") == CONFIG


ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20))
REFUSED = {
    "comma.json": ('{\n"a": 1,\n"b" 2\n}', r"comma.json, line 3: broken JSON"),
    "tab.yaml": ("a: 1\nb:\n\t- 2\n", r"tab.yaml, line 3: broken YAML"),
    "code.yaml": ("a: !!python/name:os.getcwd\n", r"code.yaml, line 1: broken YAML"),
    "empty.yaml": ("", "must hold keys and values"),
    "list.json": ("[1]", "must hold keys and values"),
    "twice.json": ('{"a": 1, "a": 2}', "a is set twice"),
    "twice.yaml": ("a: 1\na: 2\n", "a is set twice"),
    "big.json": ('{"a": "' + "x" * 2**20 + '"}', "over the limit of 1,048,576 bytes"),
    "deep.json": ('{"a": ' + "[" * 32 + "]" * 32 + "}", "more than 32 levels"),
    "abyss.json": ("[" * 500_000, "more than 32 levels"),
    "abyss.yaml": ("[" * 500_000, "more than 32 levels"),
    "loop.yaml": ("a: &a [*a]\n", "more than 32 levels"),
    "aliases.yaml": (ALIAS_BOMB, "aliases expand"),
    "config.toml": ("a = 1", "must end in .json, .yaml, .yml"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_configs_are_refused_with_the_cause(tmp_path, name):
    text, message = REFUSED[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_config(tmp_path / name)


def test_32_levels_are_allowed(tmp_path):
    text = '{"a": ' + "[" * 31 + "1" + "]" * 31 + "}"
    for name in ("deep.json", "deep.yaml"):
        (tmp_path / name).write_text(text)
        assert read_config(tmp_path / name) == json.loads(text)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\ncafé\n".encode("cp1252"), "line 2: not UTF-8"),
        (b"a\n" * 99_999 + b"\xff", "line 100000: not UTF-8"),
        (TEXT.encode("utf-16")[:-1], "Save it as UTF-8"),
        (bytes(64), "line 1: not UTF-8"),
        *((TEXT.encode(name), "line 1: not UTF-8") for name in ("utf-16-le", "utf-16-be", "utf-32")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_encodings_are_not_guessed(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_text(tmp_path / "text")


@pytest.mark.parametrize(
    ("typed", "number"),
    [
        ("0100", 100),
        ("-010", -10),
        ("10_000", 10000),
        ("0x10", 16),
        ("1.10", 1.1),
        ("1.0e-4", 1e-4),
        ("7", 7),
    ],
)
def test_a_yaml_number_is_decimal_and_keeps_its_spelling_as_a_name(tmp_path, typed, number):
    (tmp_path / "c.yaml").write_text(f"size: {typed}\noutput_dir: {typed}\n")
    config = read_config(tmp_path / "c.yaml")
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=type(number))
    parser.add_argument("--output_dir")
    assert json.loads(json.dumps(config))["size"] == number
    assert vars(parser.parse_args(config_to_arguments(config, parser))) == {
        "size": number,
        "output_dir": typed,
    }


@pytest.mark.parametrize("typed", ["2024_01_05", "2024-01-05", "12:30", "1_0.5", "20240105_1200"])
def test_dates_and_times_in_yaml_are_text(tmp_path, typed):
    (tmp_path / "c.yaml").write_text(f"output_dir: {typed}\n")
    assert read_config(tmp_path / "c.yaml") == {"output_dir": typed}
