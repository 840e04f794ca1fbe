from .grouping import Grouping as Grouping
from .grouping import group_files as group_files
from .routes import compare as compare
