"""PaddleFormers' own launcher, as it runs after `paddle-fp4 enable`."""

from paddleformers.cli.launcher import launch

from paddle_fp4.nlp.startup import watch
from tests.formers.qwen3 import run_without_paddlefleet

watch()
run_without_paddlefleet()
launch()
