"""Formats, recipes, flags and the steps of a linear layer. Nothing here imports Paddle."""
