"""What is redundant in a network, and what its function determines."""

import lazy_loader

# Recovery and comparison import single modules of this package, and should not pay for the rest.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
