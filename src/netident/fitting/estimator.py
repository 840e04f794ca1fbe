"""`fit` as a scikit-learn estimator."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from netident.activations import ActivationLike
from netident.arrays import DEFAULT_SEED, Floats
from netident.errors import import_extra
from netident.fitting.table_fit import fit

import_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin  # noqa: E402
from sklearn.exceptions import ConvergenceWarning  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402


class NetworkRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """The smallest network that explains the data. The options are those of `netident.fit`.

    A fit that is no success still predicts, with its best network, after a `ConvergenceWarning`.

    Attributes:
        result_: The `Fit`, with its verdict and standard errors.
        network_: The fitted `Network`.
    """

    def __init__(
        self,
        *,
        activation: ActivationLike | None = None,
        depth: int | None = None,
        noise: ArrayLike | None = None,
        effort: float = 1.0,
        timeout: float | None = None,
        tolerance: float | None = None,
        device: str | None = None,
        random_state: Any = DEFAULT_SEED,
    ) -> None:
        self.activation = activation
        self.depth = depth
        self.noise = noise
        self.effort = effort
        self.timeout = timeout
        self.tolerance = tolerance
        self.device = device
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        inputs, targets = validate_data(self, X, y, multi_output=True, y_numeric=True)
        options = self.get_params()
        seed = options.pop("random_state")
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(1 << 31)
        self.result_ = fit(inputs, targets, rng=seed, **options)
        self.network_ = self.result_.network
        self._output_shape = targets.shape[1:]
        if not self.result_.success:
            warnings.warn(self.result_.message, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        return self.network_(validate_data(self, X, reset=False)).reshape(-1, *self._output_shape)
