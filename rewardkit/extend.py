"""The types that a plug-in is written with. `extend.pyi` lists them, and each is imported on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("rewardkit", __file__)
