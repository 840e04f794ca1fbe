"""What a neural network's function says about its weights."""

import lazy_loader

from netident.display import Drawable

# The stub beside this file lists the public names. Loading them on first use keeps start-up fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _as_svg(result: Drawable) -> str:
    from netident.plots import as_svg

    return as_svg(result)


Drawable.render = _as_svg
