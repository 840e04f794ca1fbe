"""Whether a fit explains its rows down to their noise, and whether they determine it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.fitting.chain import Chain
from netident.fitting.linearised import Linearised
from netident.fitting.residuals import pattern_score, rows_to_see_misfit
from netident.fitting.rows import StandardRows
from netident.fitting.thresholds import (
    CHANCE_LIMIT,
    CRAMPED_VALUES,
    EXACT_CHECK,
    EXACT_FIT,
    FAINT_NOISE,
    FEWEST_VALUES,
    MOST_NOISE,
    MOST_OUTLIERS,
    ORDINARY_SHARE,
    OUTLIER_LIMIT,
    PATTERN_LIMIT,
    PIVOTAL_LEVERAGE,
    SOAKED_VALUES,
    SPARE_VALUES,
)
from netident.fitting.uncertainty import undetermined_neurons
from netident.network import Network
from netident.network.outcome import Status


class Shortfall(NamedTuple):
    """Why a fit is no success, as a sentence with a next step."""

    status: Status
    reason: str


class Checked(NamedTuple):
    """Every row of the table against the finished network.

    Attributes:
        residuals: In standard units.
        magnitudes: Each target's size, over the root mean square of its column.
        fitted: The indices of the rows that were fitted, in the order in which they were.
        locate: Names a row by its index.
    """

    residuals: Floats
    magnitudes: Floats
    fitted: Ints
    held_out: Ints
    locate: Callable[[int], str]


@dataclass(frozen=True, eq=False)
class Assessment:
    """What the fitted rows say about a chain, all in standard units.

    Attributes:
        stated: Whether `rows.floor` is noise that the caller vouches for.
    """

    chain: Chain
    rows: StandardRows
    stated: bool
    seed: int

    @cached_property
    def model(self) -> Linearised:
        return Linearised(*self._problem)

    @cached_property
    def covariance_root(self) -> Floats:
        return self.model.covariance_root()

    @cached_property
    def undetermined(self) -> list[Bools]:
        return undetermined_neurons(self.model, self.covariance_root)

    @cached_property
    def noise(self) -> Floats:
        """Each output's standard deviation of noise, if its residuals are noise."""
        return self.rows.misfit(self.chain) / np.sqrt(1 - self.model.leverage.mean(axis=0))

    @property
    def exact(self) -> bool:
        return bool((self.rows.misfit(self.chain) < EXACT_FIT).all())

    @cached_property
    def patterned(self) -> bool:
        generator = np.random.default_rng(self.seed)
        return not self.exact and pattern_score(*self._problem, generator) > PATTERN_LIMIT

    @property
    def explains(self) -> bool:
        """Whether nothing is left in the residuals for a better fit to find."""
        if self.stated and not self.exact:
            margin = np.sqrt(1 + CHANCE_LIMIT * np.sqrt(2 / len(self.rows)))
            return bool((self.noise <= margin * self.rows.floor).all())
        return not self.patterned

    @property
    def n_undetermined(self) -> int:
        return sum(int(layer.sum()) for layer in self.undetermined)

    @property
    def mostly_determined(self) -> bool:
        return 2 * self.n_undetermined <= sum(self.chain.widths)

    def objection(self, table: Checked) -> Shortfall | None:
        """The first reason not to call the fit a success."""
        return (
            self._unexplained()
            or self._suspect_row(table)
            or self._fails_held_out(table.residuals[table.held_out])
            or self._unsupported()
        )

    def _unexplained(self) -> Shortfall | None:
        if self.explains:
            return None
        fault = "exceed the stated noise" if self.stated else "follow a pattern: they are no noise"
        left = f"The residuals, {self.noise.max():.1e} of the output's spread, {fault}."
        if self._cramped:
            advice = "The data are no such network, or too few to find a larger one. Add rows."
            return Shortfall(Status.TOO_FEW_ROWS, f"{left} {advice}")
        advice = "The data may be no such network. Try another activation or depth, or more effort."
        return Shortfall(Status.NO_FIT, f"{left} {advice}")

    def _suspect_row(self, table: Checked) -> Shortfall | None:
        """An outlier either stands out from the fit, or has bent the fit to itself."""
        squares = np.sort((self.model.noise / self.model.weights) ** 2, axis=0)
        ordinary = np.sqrt(squares[: max(1, int(ORDINARY_SHARE * len(squares)))].mean(axis=0))
        noise = np.maximum(np.maximum(ordinary, self.rows.floor), EXACT_CHECK / OUTLIER_LIMIT)
        # Rounding to significant digits grows with the value.
        distances = (np.abs(table.residuals) / noise / np.maximum(table.magnitudes, 1)).max(axis=1)
        # A fit that passes through its own rows and misses many others has no outlier to blame.
        if np.mean(distances[table.held_out] > OUTLIER_LIMIT) > MOST_OUTLIERS:
            return Shortfall(Status.TOO_FEW_ROWS, "The network misses the held-out rows. Add rows.")
        row, leverage = int(distances.argmax()), self.model.leverage.max(axis=1)
        far, faults = distances[row] > OUTLIER_LIMIT, []
        if far:
            faults.append(
                f"The value at {table.locate(row)} lies {distances[row]:.3g} times the noise from "
                "the fit."
            )
        # With few rows to a parameter, all those at the edge of the data have such leverage.
        if self.n_undetermined and (
            far or (leverage.max() > PIVOTAL_LEVERAGE and not self._cramped)
        ):
            places = ", ".join(map(table.locate, table.fitted[np.argsort(-leverage)[:3]].tolist()))
            faults.append(f"Part of the network rests on single rows: {places}.")
        advice = "Look for an outlier there. If there is none, add rows like these."
        return Shortfall(Status.NO_FIT, " ".join([*faults, advice])) if faults else None

    def _fails_held_out(self, residuals: Floats) -> Shortfall | None:
        if (excess := self._held_out_excess(residuals)) <= 1:
            return None
        return Shortfall(
            Status.TOO_FEW_ROWS,
            f"The network does {excess:.3g} times worse on held-out rows than noise would "
            "explain. Add rows.",
        )

    def _unsupported(self) -> Shortfall | None:
        """Cases where the rows raise no objection only because they could not."""
        values, level = self.rows.targets.size, self.noise.max()
        if not self.exact and values < FEWEST_VALUES * self.chain.size + SPARE_VALUES:
            return Shortfall(
                Status.TOO_FEW_ROWS,
                f"{values:,} fitted values cannot tell noise from the misfit of "
                f"{self.chain.size:,} parameters. Add rows.",
            )
        if not self.mostly_determined:
            return Shortfall(
                Status.TOO_FEW_ROWS,
                f"The network matches the rows, but they leave {self.n_undetermined} of its "
                f"{sum(self.chain.widths)} neurons undetermined. Either there are too few rows for "
                "their noise, or it only approximates a function that is no such network.",
            )
        if self.stated or level < FAINT_NOISE:
            return None
        advice = "If you know that the noise is this large, state it with the option noise."
        if level > MOST_NOISE:
            return Shortfall(
                Status.NO_FIT, f"{level:.0%} of the output's spread is unexplained. {advice}"
            )
        soaked = SOAKED_VALUES * self.chain.size // len(self.noise)
        if len(self.rows) < (needed := rows_to_see_misfit(self.rows.inputs.shape[1]) + soaked):
            return Shortfall(
                Status.TOO_FEW_ROWS,
                f"Residuals of {level:.1e} of the output's spread may be noise or misfit: it "
                f"takes {needed + needed // 9:,} rows to tell. {advice}",
            )
        return None

    def _held_out_excess(self, held_out: Floats) -> float:
        """The held-out error over the most that noise, estimation and chance account for."""
        if self.exact and not self.stated:
            return float(np.abs(held_out).max() / EXACT_CHECK)
        share = min(self.model.leverage.mean(), 0.5)
        squares = self.model.noise**2 + np.finfo(float).tiny
        scatter = np.clip((squares / squares.mean(axis=0)).std(axis=0), np.sqrt(2), 4)
        chance = 1 + CHANCE_LIMIT * scatter / np.sqrt(len(held_out))
        noise = self.rows.floor if self.stated else self.noise
        allowed = noise * np.sqrt((1 + 2 * share / (1 - share)) * chance)
        error = np.sqrt((held_out**2).mean(axis=0))
        return float((error / np.maximum(allowed, EXACT_CHECK / 10)).max())

    @property
    def _cramped(self) -> bool:
        return self.rows.targets.size < CRAMPED_VALUES * self.chain.size

    @property
    def _problem(self) -> tuple[Network, Floats, Floats, Floats]:
        return (
            self.chain.network,
            self.rows.inputs,
            self.rows.targets,
            self.rows.weights(self.chain),
        )
