"""The classical statistics of a linear fit, for independent normal noise."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from gramfit.linalg.lapack import compute_column_norms
from gramfit.solvers.least_squares.solve import LinearSolution
from gramfit.solvers.least_squares.system import NormalEquations
from gramfit.utils.threads import generate_row_slices
from gramfit.utils.typing import Floats
from gramfit.utils.validation import check_confidence_level


@dataclass(frozen=True, eq=False)
class Statistics:
    """The statistics of one target of a :class:`LinearNeuron`.

    Arrays have an entry for each weight, with the intercept first. A value that the data does not determine is NaN.

    Attributes
    ----------
    weights : ndarray of shape (n_weights,)
        The intercept, if there is one, then the coefficients: statsmodels' ``params``.
    standard_errors : ndarray of shape (n_weights,)
        Standard errors of `weights`: statsmodels' ``bse``.
    t_values : ndarray of shape (n_weights,)
        `weights` divided by `standard_errors`.
    p_values : ndarray of shape (n_weights,)
        Two-sided p values for the hypothesis that a weight is zero.
    intervals : ndarray of shape (n_weights, 2)
        Lower and upper confidence limits.
    level : float
        Confidence level of `intervals`.
    examples : float
        Number of training samples, N; with ``frequency_weights=True``, their total weight.
    parameters : float
        Rank of the design matrix including the intercept; under a penalty, the trace of the hat matrix.
    degrees_of_freedom : float
        `examples` minus `parameters`, or 0 if that is negative.
    sigma : float
        Estimated standard deviation of the noise.
    error : float
        Half the mean squared training error, ε.
    r_squared : float
        Coefficient of determination: about the mean of y if there is an intercept, else about zero.
    adjusted_r_squared : float
        `r_squared` adjusted for the degrees of freedom.
    f_value : float
        F statistic for the hypothesis that every weight but the intercept is zero.
    f_p_value : float
        The p value of `f_value`.

    See Also
    --------
    LinearNeuron.statistics : Computes this record.
    LinearNeuron.summary : The same values as a table.
    """

    weights: Floats
    standard_errors: Floats
    t_values: Floats
    p_values: Floats
    intervals: Floats
    level: float
    examples: float
    parameters: float
    degrees_of_freedom: float
    sigma: float
    error: float
    r_squared: float
    adjusted_r_squared: float
    f_value: float
    f_p_value: float


@dataclass(frozen=True)
class LinearInference:
    """Under a penalty, the covariance σ²(C + αI)⁻¹ is the Bayesian one, which accounts for the shrinkage."""

    equations: NormalEquations
    solution: LinearSolution
    sample_count: float

    @property
    def degrees_of_freedom(self) -> float:
        return max(self.sample_count - self.equations.effective_parameter_count, 0.0)

    @property
    def noise_std(self) -> Floats:
        return self.solution.residual_norms / math.sqrt(self.degrees_of_freedom or math.nan)

    def compute_t_quantile(self, level: float) -> float:
        """Return the half-width of a confidence interval in standard errors."""
        check_confidence_level(level)
        return -float(special.stdtrit(self.degrees_of_freedom or math.nan, (1 - level) / 2))

    def _whiten_unit_vectors(self, features: slice) -> Floats:
        unit_vectors = np.eye(features.stop - features.start, self.equations.statistics.feature_count, features.start)
        return self.equations.whiten_rows(unit_vectors, is_exact=True)

    def compute_covariance(self, target_index: int) -> Floats:
        equations = self.equations
        feature_count = equations.statistics.feature_count
        G = self._whiten_unit_vectors(slice(0, feature_count))
        if equations.fit_intercept:
            G = np.vstack([equations.whiten_rows(equations.center_rows(np.zeros((1, feature_count)))), G])
        G[np.isinf(G).any(axis=1)] = np.nan
        unit_covariance = G @ G.T
        unit_covariance[0, 0] += equations.intercept_variance
        return unit_covariance * self.noise_std[target_index] ** 2

    def _compute_unit_standard_errors(self) -> Floats:
        """Return the standard errors for unit noise, without storing the covariance matrix."""
        feature_count = self.equations.statistics.feature_count
        feature_slices = generate_row_slices(feature_count, feature_count // 8)
        blocks = [compute_column_norms(self._whiten_unit_vectors(features).T) for features in feature_slices]
        if self.equations.fit_intercept:
            blocks.insert(0, self.equations.compute_prediction_std(np.zeros((1, feature_count))))
        errors = np.concatenate(blocks)
        return np.where(np.isinf(errors), np.nan, errors)

    def compute_statistics(self, target_index: int, level: float) -> Statistics:
        equations = self.equations
        degrees_of_freedom = self.degrees_of_freedom or math.nan
        model_degrees_of_freedom = (equations.effective_parameter_count - equations.intercept_count) or math.nan
        weights = np.array(self.solution.coef[:, target_index])
        if equations.fit_intercept:
            weights = np.append(self.solution.intercept[target_index], weights)
        residual_norm = self.solution.residual_norms[target_index]
        with np.errstate(all="ignore"):
            standard_errors = self._compute_unit_standard_errors() * self.noise_std[target_index]
            t_values = weights / standard_errors
            half_widths = self.compute_t_quantile(level) * standard_errors
            unexplained_fraction = (residual_norm / equations.compute_target_norms()[target_index]) ** 2
            total_degrees_of_freedom = self.sample_count - equations.intercept_count
            f_value = (1 / unexplained_fraction - 1) * degrees_of_freedom / model_degrees_of_freedom
            return Statistics(
                weights=weights,
                standard_errors=standard_errors,
                t_values=t_values,
                p_values=2 * special.stdtr(degrees_of_freedom, -np.abs(t_values)),
                intervals=np.column_stack([weights - half_widths, weights + half_widths]),
                level=level,
                examples=self.sample_count,
                parameters=equations.effective_parameter_count,
                degrees_of_freedom=self.degrees_of_freedom,
                sigma=float(self.noise_std[target_index]),
                error=float(residual_norm**2 / (2 * equations.statistics.total_weight)),
                r_squared=float(1 - unexplained_fraction),
                adjusted_r_squared=float(1 - unexplained_fraction * total_degrees_of_freedom / degrees_of_freedom),
                f_value=float(f_value),
                f_p_value=float(special.fdtrc(model_degrees_of_freedom, degrees_of_freedom, max(f_value, 0.0))),
            )
