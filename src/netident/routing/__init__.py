"""From what users hand over (files, folders, modules) to the strongest way of comparing them."""

import lazy_loader

# `inspect` and `reduce` read a side, and should not pay for the comparison.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
