from .inspecting.inspection import Inspection as Inspection
from .inspecting.inspection import inspect as inspect
from .reducing.reduction import Reduction as Reduction
from .reducing.reduction import reduce as reduce
