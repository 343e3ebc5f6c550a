"""The FP4 keys of `paddleformers-cli train CONFIG key=value`, as far as the parsed arguments."""

import sys

import pytest

from harness import launcher
from paddle_fp4.config.errors import ConfigError
from tests.formers.runs import OFFLINE, ON_CPU, PRELOAD, write_config

# The config's last lines, the arguments after it, and the keys that they give.
READ = [
    ("fp4_switch_step: 0100", [], {"fp4_switch_step": 100}),
    ("", ["fp4_switch_step=0100", "fp4_recipe=off"], {"fp4_switch_step": 100, "fp4_recipe": "off"}),
    ("fp4_recipe: fp4:dge=0", ["fp4_dge=1"], {"fp4_recipe": "fp4", "fp4_dge": True}),
    ("FLAGS_FP4_RECIPE: nvfp4", ["fp4_recipe=fp8"], {"fp4_recipe": "fp8"}),
    ("fp4_recipe: fp8\nfp4_clip: 0.9", ["fp4_clip=null"], {"fp4_recipe": "fp8"}),
    ("fp4_skip: [a]", ["fp4_skip=[b,c]"], {"fp4_skip": ("b", "c")}),
    ("fp4_overrides: {a: fp8}", ["fp4_overrides={b: off}"], {"fp4_overrides": {"b": "off"}}),
    ("fp4_recipe: fp8\nseed: 1\nseed: 2", [], {"fp4_recipe": "fp8"}),
]
REFUSED = [
    ("fp4_recipe: nvfp4_qat\nfp4_recipe: off", [], "utf-8", "fp4_recipe is set twice"),
    ("", ["--fp4_recipe", "fp8"], "utf-8", "takes keys as fp4_recipe=VALUE"),
    ("", ["fp4_freeze"], "utf-8", "takes keys as fp4_freeze=VALUE"),
    ("fp4_recipe: fp8", [], "utf-16", "Save it as UTF-8"),
]


def parse_each(config):
    from paddleformers.cli.hparams import parser

    from paddle_fp4.nlp.startup import watch

    stock = config.read_text()

    def parsed(lines, words, encoding="utf-8"):
        config.write_text(stock + lines, encoding)
        sys.argv[1:] = ["train", str(config), *words]
        return parser.get_train_args(parser.read_args())[-1]

    del sys.modules["paddle_fp4.cli"]  # The harness imports it, and the hook stands back for our commands.
    watch()
    assert parsed("seed: 1\nseed: 2", []).seed == 2 and not watch().is_active
    for lines, words, keys in READ:
        assert parsed(lines, words).fp4_keys == keys
    for lines, words, encoding, message in REFUSED:
        with pytest.raises(ConfigError, match=message):
            parsed(lines, words, encoding)
    watch().given.note_applied({"fp4_recipe": "fp8"})  # as a Trainer would, or the process fails at its exit


def test_the_commands_keys_follow_the_manuals_rules(inputs, tmp_path):
    config = write_config(inputs, "llama", tmp_path / "out", ON_CPU)
    launcher.call(parse_each, config, nproc=1, env=OFFLINE, preload=PRELOAD)
