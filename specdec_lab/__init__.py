"""Speculative decoding. Start with `reference.py`, which is all of the idea, then `decode.py`."""

import lazy_loader

# `__init__.pyi` lists the exports. Each is imported on first use, so decoding loads no tool.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
