"""Model assessment: held-out errors, learning curves, feature importance and structural risk."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
