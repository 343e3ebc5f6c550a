"""nvfp4's operands for the weight gradient: balanced by token, rotated, and quantized along the tokens.

The Hadamard transform mixes 16 tokens, so each one's rounding error grows with the largest of them. A token
may be large in one operand and still add little to the product, as padding does. So each token is first
scaled up in one operand and down in the other, until it is equally large in both.
"""

from __future__ import annotations

from dataclasses import dataclass

from paddle_fp4.core.operand import Operand
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.quantize import Noise, quantized_operand
from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor


@dataclass(frozen=True)
class Unrotated:
    """One operand before its rotation, which needs the other operand's amaxes too."""

    values: Array  # [features, tokens]
    amaxes: Array  # [tokens], as int32 bits


def transpose_for_rotation(ops: Ops, x: Matrix) -> Unrotated:
    if isinstance(x, QuantizedTensor):
        out = x.run_expand(expansion="values", transpose=True, dtype=x.dtype, amaxes=True)
    else:
        out = Source(x).run(ops, "evaluate", {}, transpose=True, amaxes=True)
    return Unrotated(out["out"], out["row_amaxes"])


def rotated_operands(
    ops: Ops, scheme: Scheme, x: Unrotated, grad: Unrotated, noise: Noise | None
) -> tuple[Operand, Operand]:
    """Return the input's operand and the gradient's."""
    assert scheme.gradient is not None
    factors = ops.run("balance", {"input_amaxes": x.amaxes, "gradient_amaxes": grad.amaxes})
    rotated_x = Source(x.values, "hadamard", factors=factors["input_factors"])
    rotated_grad = Source(grad.values, "hadamard", factors=factors["gradient_factors"])
    # The gradient was also rounded for the input's gradient. This rounding must use other random bits.
    noise = noise and noise._replace(salt=noise.salt ^ 1)
    grad_operand = quantized_operand(ops, rotated_grad, scheme.gradient, noise)
    return quantized_operand(ops, rotated_x, scheme.input[-1]), grad_operand
