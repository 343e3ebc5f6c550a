"""The training script with a planted fault: fused steps skip the hooks in which sharding waits."""

from harness.device import pretrain
from paddle_fp4.nn import fused_steps

assert hasattr(fused_steps, "run_pre_hooks")
fused_steps.run_pre_hooks = lambda layer, x: x
pretrain.main()
