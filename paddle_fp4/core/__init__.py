"""Formats, recipes, settings, and the steps of a linear and an MLP. Nothing here imports Paddle."""
