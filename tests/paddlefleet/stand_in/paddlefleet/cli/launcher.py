"""What `paddlefleet-cli train FILE KEY=VALUE...` starts on each rank. It prints its linears' recipes."""

import sys
from pathlib import Path

import yaml

from ..trainer import PdArgumentParser, Trainer, TrainingArguments
from ..transformer.mlp import MLP
from ..transformer.transformer_config import TransformerConfig


def launch():
    _, _, path, *overrides = sys.argv
    config = yaml.safe_load(Path(path).read_text()) | dict(word.split("=", 1) for word in overrides)
    args, unknown = PdArgumentParser([TrainingArguments]).parse_dict(config, return_unknown_ars=True)
    if unknown:
        raise ValueError(f"unknown keys: {unknown}")
    trainer = Trainer(MLP(TransformerConfig(lambda weight: None, fp8=args.fp8)), args)
    trainer.train()
    print("trained under", [layer.recipe.name for layer in trainer.model.children()])
