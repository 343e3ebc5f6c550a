"""The error for input that the user can correct."""


class ConfigError(ValueError):
    """A config, argument or file that cannot be used. Commands show it as one line, with no traceback."""
