"""Models and policies from files and from other tools."""

from jaxbellman.io.files import load, save
from jaxbellman.io.policies import load_policies
from jaxbellman.io.tools import from_mdptoolbox, from_quantecon

__all__ = ["from_mdptoolbox", "from_quantecon", "load", "load_policies", "save"]
