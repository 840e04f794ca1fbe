"""`netident activation`."""

from netident.activations.identifiable import identifiable_activation
from netident.activations.identifiable.construction import DEFAULT_EPSILON
from netident.cli.options import Plot
from netident.cli.report import Report
from netident.cli.writing import Writer

_GUARANTEE = """\
Two layered networks with this activation, free of clones and of dead or constant neurons,
compute the same function only if they are the same up to the order of their neurons
(Vlačić and Bölcskei, Theorem 3). That concerns the ideal, infinite sum: in floating point,
different networks can still agree."""


def run(name: str, *, epsilon: float = DEFAULT_EPSILON, plot: Plot = None) -> Report:
    """Build an activation under which clone-free layered networks are identifiable.

    The first line printed names it wherever an activation is asked for.

    Args:
        name: The bounded activation to stay close to: clipped_relu, sigmoid, tanh, arctan,
            softsign, isru, clipped_identity or soft_clipping. Parameters go in brackets,
            as in "isru(2)".
        epsilon: How close, over the whole line.
    """
    sigma = identifiable_activation(name, epsilon=epsilon)
    series, measured = sigma.series, sigma.measured_error()
    files = Writer()
    files.plot(plot, sigma)
    text = f"""\
{sigma.spec}

sigma(x) = C + sum over all integers k of c_k * tanh(alpha * (x - s_k))
s_k = beta * (k + pi**-b(k)), where b(k) is 2k for k > 0 and 1 - 2k otherwise

alpha           {series.alpha:.6g}
beta            {series.beta:.6g}
C               {series.constant:.9g}
error bound     {sigma.error_bound:.3e}  proved, on the whole line
measured error  {measured:.3e}  the largest at {len(sigma.sample_points()):,} points

{_GUARANTEE}"""
    data = {
        "activation": sigma.spec,
        "target": sigma.target.spec,
        "epsilon": sigma.epsilon,
        "alpha": series.alpha,
        "beta": series.beta,
        "constant": series.constant,
        "error_bound": sigma.error_bound,
        "measured_error": measured,
        "guarantee": _GUARANTEE.replace("\n", " "),
    }
    return files.report(text, data)
