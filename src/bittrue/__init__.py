"""A tensor core in software. The names in __init__.pyi are the public API; docs/api.md describes them."""

import lazy_loader

# Each is loaded on first use, so that importing bittrue imports neither NumPy, LLVM nor torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
