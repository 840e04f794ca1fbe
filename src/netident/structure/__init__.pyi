from .inspection import Inspection as Inspection
from .inspection import inspect as inspect
from .reduction import Reduction as Reduction
from .reduction import reduce as reduce
