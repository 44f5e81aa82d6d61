"""The records in which a fit reports how close it is to the optimum."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Certificate:
    """The result of a float64 optimality check of a fitted model on all training samples.

    With several class pairs, `violation` is their maximum and the objectives are their sums.

    Attributes
    ----------
    converged : bool
        Whether the KKT conditions hold within `tol`.
    violation : float
        The largest violation of the KKT conditions, in units of the decision value.
    primal : float
        The primal objective of the fitted model, ½‖w‖² + C·Σ slack.
    dual : float
        The dual objective of the fitted coefficients.
    convex : bool
        Whether the kernel is known to be positive semidefinite. If so, the optimum lies between `dual` and
        `primal`. If not, the solution is a stationary point and may not be the global optimum.
    reason : {"converged", "max_iter", "max_time", "stall", "imported"}
        Why the solver stopped. A model loaded from a LIBSVM file was not checked, and has "imported".

    See Also
    --------
    LinearCertificate : The certificate of a least-squares fit.
    ApproximateCertificate : The certificate of a Nyström model.
    """

    converged: bool
    violation: float
    primal: float
    dual: float
    convex: bool
    reason: str

    @property
    def gap(self) -> float:
        """The duality gap, ``primal - dual``.

        Returns
        -------
        float
            For a convex problem, an upper bound on how much lower any model's objective can be.
        """
        return self.primal - self.dual


@dataclass(frozen=True)
class LinearCertificate(Certificate):
    """The result of the optimality check of a least-squares fit.

    With several targets, the objectives are their sums and the other values are their maxima.

    Attributes
    ----------
    converged : bool
        Whether `violation` is at most 1e-9, and the gap is a negligible fraction of the targets' sum of squares.
    violation : float
        The largest entry of the gradient, relative to the terms that cancel in it.
    primal : float
        The objective, ½Σ weight·(y − f(x))² + ½α‖w‖².
    dual : float
        The minimum of the objective, primal − ½gᵀH⁻¹g, for the gradient g and the Hessian H.
    convex : bool
        Whether the problem is known to be convex.
    reason : str
        "converged", or why the solver stopped early.
    condition : float
        The condition number of the standardized columns: how much they amplify rounding errors.
    rounding : float
        An estimate of the relative error of the standardized weights.
    passes : int
        The number of passes over the training samples.

    See Also
    --------
    Certificate : The certificate of a support vector machine.
    """

    condition: float
    rounding: float
    passes: int


@dataclass(frozen=True)
class ApproximateCertificate(Certificate):
    """The result of a float64 check, on all training samples, of a model whose w is restricted to a basis.

    The best model on that basis has an objective between `dual` and `primal`. The exact kernel model's may be lower.

    Attributes
    ----------
    converged : bool
        Whether `violation` is at most `tol`.
    violation : float
        The duality gap as a fraction of `primal`, for the worst class or target.
    primal : float
        The primal objective of the fitted model.
    dual : float
        A lower bound on the objective of any model on the same basis.
    convex : bool
        Whether the problem is known to be convex.
    reason : {"converged", "max_iter", "max_time", "stall"}
        Why the solver stopped.
    basis : int
        The number of landmarks that the model uses.
    rows : int
        The number of training samples.
    passes : int
        The number of passes over the training samples.
    approximate : bool, default=True
        Always True.

    See Also
    --------
    Certificate : The certificate of an exact support vector machine.
    """

    basis: int
    rows: int
    passes: int
    approximate: bool = True


def combine_certificates(certificates: Sequence[Certificate]) -> Certificate:
    """Return the certificate of a model that consists of independent problems."""
    worst = max(certificates, key=lambda certificate: (not certificate.converged, certificate.violation))
    return Certificate(
        converged=worst.converged,
        violation=max(certificate.violation for certificate in certificates),
        primal=sum(certificate.primal for certificate in certificates),
        dual=sum(certificate.dual for certificate in certificates),
        convex=worst.convex,
        reason=worst.reason,
    )
