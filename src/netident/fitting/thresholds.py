"""The numbers that decide the verdict of `fit`."""

# In standard deviations of an output.
EXACT = 1e-13
"""Residuals of this size are the rounding of float64 in sums over tens of neurons."""
EXACT_CHECK = 1e-9
"""The most that an exact fit may miss a held-out row by. Ill-conditioned weights cost digits
away from the fitted rows, while an approximation by other neurons stays far above this."""
EXACT_FIT = EXACT_CHECK / 100
"""A fit this close is held to `EXACT_CHECK`, with room for its worst row."""
FAINT_NOISE = 1e-3
"""Residuals below this need no further rows to show that they are noise: whatever they hide is
too small to change which neurons there are."""
MOST_NOISE = 1 / 3
"""Above this, a tenth of the variance is unexplained. Only the caller can say that it is noise."""

# In standard deviations of the statistic concerned.
PATTERN_LIMIT = 4.5
"""By which residuals must stand out from noise to count as misfit. Five statistics are tried. If
they are normal, noise passes this in one of them about once in 50,000 tables."""
OUTLIER_LIMIT = 10.0
"""Of the noise. Normal noise stays within 6 on a million rows; the rest is for heavier tails."""
CHANCE_LIMIT = 4.0
"""Of a mean of squares. Chance alone passes it about once in 30,000 tables."""
ERROR_SIGMAS = 4.0
"""Standard errors that must fit inside the accuracy claimed for an identified neuron."""

# Shares.
ORDINARY_SHARE = 0.98
"""Of the rows, the closest, from which the noise is measured when outliers are sought."""
MOST_OUTLIERS = 0.2
"""Of the held-out rows. If more are far off, the network is wrong and not the rows."""
PIVOTAL_LEVERAGE = 0.99
"""The fit passes through such a row whatever its value, so the row checks nothing."""
RELATIVE_LIMIT = 0.25
"""A neuron is undetermined if its weights in or out have errors of this share of their length.
Four such errors would make it vanish."""

# In fitted values for each parameter.
FEWEST_VALUES, SPARE_VALUES = 2, 30
"""With under two a parameter and 30 more, a noisy fit leaves too little to measure noise by."""
CRAMPED_VALUES = 6
"""What a stage of the search asks for. With fewer, a larger network could not have been found."""
SOAKED_VALUES = 8
"""A flexible fit soaks up the plain part of any misfit, so these many do not help to show it."""
