"""The training script with a planted fault: fused steps skip the hooks in which sharding waits."""

from harness.device import pretrain
from paddle_fp4.nn import blocks

assert hasattr(blocks, "run_pre_hooks")
blocks.run_pre_hooks = lambda layer, x: x
pretrain.main()
