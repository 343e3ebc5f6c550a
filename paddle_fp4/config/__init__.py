"""Turns the environment, config files and command lines into frozen `Settings`, which callers pass down."""
