"""From what users hand over (files, folders, modules) to the strongest way of comparing them."""

from netident.routing.grouping import Grouping, group_files
from netident.routing.routes import compare

__all__ = ["Grouping", "compare", "group_files"]
