"""The numbers that decide the verdicts of `verify` and `twin`."""

DEVIATIONS = 8.0
"""The tolerance, in standard deviations of rounding noise. A normal error passes that once in
10**15, so an honest copy stays inside it on all 2**26 outputs that a probe set can hold."""
CLEAR_MISS = 4.0
"""Tolerances by which a probe must be off to fail. Less may be a runtime that sums in an unlucky
order, since the noise is an estimate and no bound."""
CANCELLING = 8.0
"""Times the original's tolerance: the most that a copy may gain by cancelling large terms. Without
a cap, adding and subtracting a huge term would make any copy pass."""
NOISIER = 1.5
"""A copy whose own noise is this much larger gets its own tolerance. Reordering moves it less."""
DROWNED = 0.25
"""Of an output's size: narrowing casts that can move it this far may do more than round. The worst
case of an ordinary cast to bfloat16 stays below this."""
COARSE_SHARE, FINE_SHARE = 0.05, 1e-3
"""Of an output's interquartile range, and of its whole range, which takes over where it saturates.
A match within either follows the output's course. A coarser one would suit other functions too."""
CONSTANT_SHARE = 1e-12
"""An output that varies by less than this share of its size varies by float64 rounding alone."""
FEWEST_PRINTED = 5
"""Significant digits. `%g` prints six, and spreadsheets as few as five; a shorter number has
dropped trailing zeros."""
FEWEST_DECIMALS = 2
"""Decimal places that outputs which are all zero are taken to have. They show none, and a dead
copy must not pass for one that prints whole numbers."""

CONTRAST = 1e4
"""A twin differs at its witness by this many times what it may differ on the points, so that the
gap is no mere extrapolation of their rounding."""
OVER_ROUNDING = 100.0
"""And by this many times the bound on rounding there, so that `gap` is right to two digits."""
RANK_CUTOFF = 1e-11
"""A pivot of the Jacobian, or of its Gram matrix, below this counts as zero. Columns have length
one, and rounding leaves pivots up to 1e-12 among 3,200 of them."""
ON_KINK = 1e-12
"""Of a neuron's largest preactivation. A point this near a kink may lie on either side, so its
derivatives show nothing."""
