"""PaddleFormers' stages other than SFT: DPO, and ERNIE's pretraining."""

import json
import math
import sys
from types import SimpleNamespace
from unittest import mock

import paddle
import pytest

from harness import launcher
from tests.formers.runs import LORA, OFFLINE, ON_CPU, PRELOAD, losses, train, write_config

# PaddleFormers' DPO wraps a reference model with fleet, and so needs two ranks for one.
IN_FULL = {"fp4_recipe": "fp4", "nproc": 2, "on_device": True, "tensor_model_parallel_size": 2}


@pytest.mark.parametrize("keys", [IN_FULL, {"fp4_recipe": "fp8"} | LORA], ids=["full", "lora"])
def test_dpo_starts_at_ln_2(inputs, tmp_path, keys):
    answers = {"response": [["It is 40."], ["I would rather not say."]], "sort": [1, 0]}
    rows = ({"src": [f"What is {number}?"], "tgt": []} | answers for number in range(16))
    data = tmp_path / "pairs.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = keys | {f"{use}_dataset_path": str(data) for use in ("train", "eval")}
    keys |= {"stage": "DPO", "max_steps": 2, "max_seq_len": 128, "max_prompt_len": 64, "sft_loss_ratio": 0.0}
    first, second = losses(train(inputs, "llama", tmp_path / "out", **keys))
    assert first == pytest.approx(math.log(2), abs=1e-5) and second < first


def pretrain_ernie(config):
    """The stage's own parsing, and its MLP under a Trainer. The rest of it needs a GPU."""
    sys.modules["paddle.incubate.fp8"] = mock.Mock()
    from paddleformers.cli.train import tuner
    from paddleformers.cli.train.ernie_pretrain import workflow
    from paddleformers.cli.train.ernie_pretrain.models.ernie import ErnieMoEConfig, modeling
    from paddleformers.trainer import Trainer

    from paddle_fp4.config.errors import ConfigError
    from paddle_fp4.integrations.script import hook

    class ParsedError(Exception):
        """Ends the stage where it first uses its new arguments."""

    def stop(*_):
        raise ParsedError(sys._getframe(1).f_locals["args"])

    class Model(paddle.nn.Layer):
        def __init__(self, **keys):
            super().__init__()
            self.mlp = modeling.ErnieMLP(ErnieMoEConfig(hidden_size=32, intermediate_size=32, **keys))

        def forward(self, x):
            return (self.mlp(x).square().mean(),)

    def trained(**keys):
        samples = [{"x": paddle.ones([4, 32]).numpy()}] * 8
        trainer = Trainer(
            Model(fuse_attn_ffn=True, fuse_linear=True, **keys), args=args, train_dataset=samples
        )
        trainer.train()
        return [(type(layer).__name__, layer.recipe.name) for layer in trainer.model.mlp.children()]

    hook().activate()
    workflow.setup_logger_output_file = stop
    sys.argv[1:] = ["train", str(config)]
    with pytest.raises(ParsedError) as ending:
        tuner.run_tuner()
    (args,) = ending.value.args
    assert type(args).__name__ == "AllArguments" and trained() == [("FusedLinear", "nvfp4")] * 2

    modeling.MemEfficientFp8FusedMlpFunc = SimpleNamespace(
        apply=lambda x, up, down: (x @ up)[..., :32] @ down
    )
    with pytest.raises(ConfigError, match=r"mlp\.up_gate_proj .*mlp\.down_proj .*Set use_fp8_mlp: false"):
        trained(use_fp8_mlp=True)


def test_ernies_pretraining_keeps_the_keys_and_stops_under_its_own_fp8(inputs, tmp_path):
    keys = ON_CPU | {"stage": "ernie_pretrain", "fp4_recipe": "nvfp4", "max_steps": 1}
    config = write_config(inputs, "ernie4_5", tmp_path / "out", keys)
    launcher.call(pretrain_ernie, config, nproc=1, env=OFFLINE, preload=PRELOAD)
