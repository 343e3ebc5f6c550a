from .argparser import PdArgumentParser
from .trainer import Trainer
from .training_args import TrainingArguments

__all__ = ["PdArgumentParser", "Trainer", "TrainingArguments"]
