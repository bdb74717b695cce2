"""Models and policies from files and from other tools."""

from jaxbellman.io.files import load, load_policies

__all__ = ["load", "load_policies"]
