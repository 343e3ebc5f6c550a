"""PaddleFormers' own launcher, as it runs after `paddle-fp4 enable`."""

from paddleformers.cli.launcher import launch
from paddleformers.cli.train.sft import workflow

from paddle_fp4.nlp.startup import watch
from paddle_fp4.paddle_api import wrap
from tests.formers.qwen3 import run_without_paddlefleet

watch()
run_without_paddlefleet()
# The command adapts the stacks of PaddleFleet's Qwen3-MoE, which have another name than the older class's.
wrap(workflow, "get_lora_target_modules", lambda stock, model: [*stock(model), ".*mlp.experts"])
launch()
