"""A singular value decomposition for matrices whose values span many digits."""

from netident.arrays import Floats


def steady_svd(matrix: Floats, *, full: bool = False) -> tuple[Floats, Floats, Floats]:
    """By QR iteration. LAPACK's quicker default, which numpy uses, can fail to converge on them."""
    from scipy.linalg import svd

    left, strengths, right = svd(matrix, full, lapack_driver="gesvd", check_finite=False)
    return left, strengths, right
