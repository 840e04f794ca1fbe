from tests.manual.pages.reduce import prepare

__all__ = ["prepare"]
