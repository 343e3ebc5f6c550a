"""PaddleFormers 1.2, whose Llama and ERNIE are made of Paddle's and fleet's own linears."""

from paddle_fp4.integrations.libraries.rows import Library, StackedExperts

PADDLEFORMERS = Library(
    "paddleformers",
    experts={"paddleformers.nn.experts.MoeExperts": StackedExperts("gate_up_proj", "down_proj")},
)
