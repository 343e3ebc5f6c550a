"""The parts of a training case, such as "o2+mg+tp+sp".

A part is arguments of pretrain.py, with three exceptions: `ranks` and `replicas` multiply from part to part,
and a key that starts with FLAGS_ is an environment variable.
"""

from __future__ import annotations

from typing import Any

GLOBAL_BATCH = 4  # sequences in a micro-batch, over all replicas
BASE: dict[str, Any] = {
    "ranks": 1,
    "replicas": 1,
    "device": "npu",
    "do_train": True,
    "max_steps": 4,
    "gradient_accumulation_steps": 2,
    "learning_rate": 2e-3,
    # Far above rounding errors, which Adam would otherwise scale up to whole steps.
    "adam_epsilon": 1e-4,
    "per_device_eval_batch_size": GLOBAL_BATCH,
    "logging_steps": 1,
    "disable_tqdm": True,
    "report_to": "none",
    "save_strategy": "no",
}
_REPLICAS = {"ranks": 2, "replicas": 2}
_SHARDS = _REPLICAS | {"sharding_parallel_degree": 2}

PARTS: dict[str, dict[str, Any]] = {
    # Precision
    "fp32": {},
    "o1": {"bf16": True, "fp16_opt_level": "O1"},
    "o2": {"bf16": True, "fp16_opt_level": "O2"},
    "h1": {"fp16": True, "fp16_opt_level": "O1"},
    "h2": {"fp16": True, "fp16_opt_level": "O2"},
    "overflow": {"scale_loss": 2**21, "max_steps": 14},
    "mg": {"amp_master_grad": True},
    # The model and the run
    "rc": {"recompute": True},
    "fused": {"fused": True},
    "tied": {"tied": True},
    # At the usual rate, most of an adapter's first matrix would move by less than one bf16 step.
    "lora": {"lora": True, "learning_rate": 0.008},
    "eval": {"do_eval": True},
    "save": {"save_strategy": "steps", "save_steps": 2},
    "uc": {"unified_checkpoint": True},
    "nostride": {"FLAGS_use_stride_kernel": 0},
    # MC2 wants an inner size of 256 on each rank.
    "wide": {"hidden": 512, "inner": 512, "layers": 1, "learning_rate": 5e-4},
    # Memory. "long" has Llama-3-8B's ratio of tokens to width at 8,192 tokens.
    "long": {"length": 128, "hidden": 256, "inner": 896, "layers": 8}
    | {"max_steps": 2, "gradient_accumulation_steps": 1},
    "longer": {"length": 512},
    "deep": {"layers": 32},
    "micro4": {"gradient_accumulation_steps": 4},
    # Tensor parallelism
    "tp": {"ranks": 2, "tensor_parallel_degree": 2},
    "sp": {"sequence_parallel": True},
    "logits": {"split_logits": True},
    "tpfast": {"tensor_parallel_config": "enable_mp_async_allreduce enable_mp_skip_c_identity"},
    "delay": {"tensor_parallel_config": "enable_delay_scale_loss"},
    "mc2": {"FLAGS_NPU_MC2": 1},
    "mc2rc": {"FLAGS_NPU_MC2": 1, "FLAGS_NPU_MC2_Recompute": 1},
    # Data parallelism and sharding. The Trainer refuses some overlaps if it logs every step.
    "dp": _REPLICAS,
    "s1": _SHARDS | {"sharding": "stage1"},
    "s2": _SHARDS | {"sharding": "stage2"},
    "s3": _SHARDS | {"sharding": "stage3"},
    "split": {"sharding_parallel_config": "split_param"},
    "overlap": {"sharding_parallel_config": "enable_stage1_overlap"},
    "tfusion": {"sharding_parallel_config": "enable_stage1_tensor_fusion"},
    "release": {"sharding_parallel_config": "enable_release_grads"},
    "bcast": {"sharding_parallel_config": "enable_stage1_broadcast_overlap", "logging_steps": 2},
    "gather": {"sharding_parallel_config": "enable_stage1_allgather_overlap", "logging_steps": 2},
    "overlap2": {"sharding_parallel_config": "enable_stage2_overlap", "logging_steps": 2},
    # Pipelines
    "pp": {"ranks": 2, "pipeline_parallel_degree": 2},
    "ppshard": {"pipeline_parallel_config": "enable_sharding_comm_overlap"},
    "ppwhole": {"pipeline_parallel_config": "disable_partial_send_recv"},
    "pprelease": {"pipeline_parallel_config": "enable_release_grads"},
    # This package's keys, which a stock run leaves out
    "opt": {"fp4_optimizer": True},
    "g8": {"fp4_optimizer": True, "fp4_weight_gradient": "fp8"},
}


# The parts that change the starting weights, what a rank quantizes, or the update. The others change only the
# precision, or when and where the same sums are taken.
_CHANGING_THE_RESULT = ("fused", "tied", "lora", "eval", "wide", "tp", "sp", "dp", "s1", "pp", "opt", "g8")


def cpu_case(case: str) -> str:
    """Return the case that trains as `case` does, but in fp32 and with nothing that a CPU lacks."""
    parts = ["s1" if part in ("s2", "s3") else part for part in case.split("+")]
    parts = [part for part in parts if part in _CHANGING_THE_RESULT]
    if "pp" in parts and "tp" in parts:
        parts.append("ppwhole")  # gloo can't send a part of a tensor
    return "+".join(["fp32", *parts])


def keys_of(case: str) -> dict[str, Any]:
    keys = dict(BASE)
    for part in case.split("+"):
        for key, value in PARTS[part].items():
            if key in ("ranks", "replicas"):
                keys[key] *= value
            elif key.endswith("_config") and key in keys:
                keys[key] += f" {value}"
            else:
                keys[key] = value
    keys["per_device_train_batch_size"] = GLOBAL_BATCH // keys.pop("replicas")
    return keys
