"""Errors that name their cause. An inconclusive search is a result, not an error."""

import importlib
from types import ModuleType


class NetidentError(Exception):
    """Base of every error that netident raises on purpose."""


class InputError(NetidentError, ValueError):
    """A file, array or option cannot be used."""


class MismatchError(InputError):
    """Two models take or give tensors that cannot be paired."""


class OracleError(NetidentError):
    """The function being queried misbehaved."""


class TooLargeError(InputError):
    """A file that asks for more memory than a limit allows."""


class MissingExtraError(NetidentError, ImportError):
    """A feature needs an optional dependency that is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f'In a clone of netident, run: pip install ".[{extra}]"'
        ) from error
