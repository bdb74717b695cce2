"""Run an experiment from a config, store it as it goes, and read it back."""

import lazy_loader

# Reading results needs no JAX, and running them needs no Matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
