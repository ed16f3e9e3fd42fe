"""The version of bittrue, as pyproject.toml gave it at installation."""

from importlib.metadata import version

__version__ = version("bittrue")
