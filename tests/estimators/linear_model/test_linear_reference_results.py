"""Worked examples, and NIST's certified problems."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import get_data_path

from gramfit import LinearNeuron, exact_steps

SCORES = [[700, 100], [680, 95], [740, 88], [640, 80]]
GRADES = [90, 87, 96, 70]
C = [[4, 2760, 363], [2760, 1909600, 250920], [363, 250920, 33169]]
U = [343, 238000, 31313]
WEIGHTS = [Fraction(-500056, 4883), Fraction(21799, 97660), Fraction(1837, 4883)]
WIDE = ([[1, 0, 1], [0, 1, 1]], [1, 3])
DEPENDENT = ([[1, 2], [2, 4], [3, 6]], [2, 3, 5])


def test_worked_example_exposes_the_normal_equations():
    model = LinearNeuron().fit(SCORES, GRADES)
    assert model.weights_.tolist() == list(map(float, WEIGHTS))
    assert_allclose(model.C_, C, rtol=1e-15)
    assert_allclose(model.u_, U, rtol=1e-15)
    assert model.error() == pytest.approx(14641 / 19532, rel=1e-14)
    assert_allclose(model.gradient(), 0, atol=1e-10)
    assert model.equation(["score", "school"], "grade", digits=2) == "grade = -1e+02 + 0.22*score + 0.38*school"
    assert model.uniqueness()


def test_error_and_gradient_of_other_weights():
    model = LinearNeuron().fit(SCORES, GRADES)
    w = np.array([1, 0.1, -0.2])
    costs = (w[0] + SCORES @ w[1:] - GRADES) ** 2 / 2
    assert_allclose(model.costs(SCORES, GRADES, w), costs)
    assert model.error(w) == pytest.approx(costs.mean(), rel=1e-13)
    assert_allclose(model.gradient(w), (C @ w - U) / 4, rtol=1e-13)
    assert_allclose(model.hessian(), np.divide(C, 4))
    with pytest.raises(ValueError, match="the intercept, then"):
        model.error([0.1, -0.2])


def test_worked_example_leave_one_out():
    model = LinearNeuron().fit(SCORES, GRADES)
    assert_allclose(model.leverages(SCORES), [6285 / 9766, 105 / 257, 9741 / 9766, 4641 / 4883], rtol=1e-13)
    assert_allclose(model.loo_residuals(SCORES, GRADES), [-242 / 59, 121 / 38, 242 / 5, -11], rtol=1e-11)
    assert model.loo_error(SCORES, GRADES) == pytest.approx(311.315387, abs=1e-6)


def test_worked_example_in_fractions():
    steps = exact_steps(SCORES, GRADES)
    assert (steps.C.tolist(), steps.u.tolist(), steps.weights.tolist()) == (C, U, WEIGHTS)
    assert steps.error == Fraction(14641, 19532)
    assert (steps.inverse @ steps.C == np.eye(3)).all()
    assert steps.determinant == round(np.linalg.det(C))
    assert all(f"{value}" in str(steps) for value in [*WEIGHTS, steps.determinant, steps.inverse[0, 0], 1909600])


@pytest.mark.parametrize(
    ("data", "fit_intercept", "weights", "error", "reason"),
    [
        (WIDE, True, "2 -1 1 0", "0", "too few examples"),
        (WIDE, False, "-1/3 5/3 4/3", "0", "too few examples"),
        (DEPENDENT, True, "1/3 3/10 3/5", "1/36", "dependent columns"),
    ],
)
def test_minimum_norm_excludes_the_intercept(data, fit_intercept, weights, error, reason):
    weights = list(map(Fraction, weights.split()))
    error = Fraction(error)
    model = LinearNeuron(fit_intercept).fit(*data)
    steps = exact_steps(*data, fit_intercept)
    assert_allclose(model.weights_, np.array(weights, float), atol=2e-15)
    assert model.error() == pytest.approx(error, abs=1e-16)
    assert model.uniqueness().reason == reason
    assert_allclose(model.C_ @ model.null_space(), 0, atol=1e-13)
    assert model.null_space().shape == steps.null_space.shape
    assert (steps.weights.tolist(), steps.error, steps.inverse) == (weights, error, None)
    assert "no inverse" in str(steps)


def test_exact_steps_parses_cells_as_written():
    steps = exact_steps([[0.1], ["2/3"], [Fraction(-1, 7)]], np.float32([0.3, 1, 0]), names=["<a>"])
    assert steps.X[:, 1].tolist() == [Fraction(1, 10), Fraction(2, 3), Fraction(-1, 7)]
    assert steps.y[0] == Fraction(3, 10)
    assert "<a>" not in steps._repr_html_()


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([[np.nan]], [1], "finite"),
        ([[1]], [np.inf], "finite"),
        ([["1/0"]], [1], "finite"),
        ([[f"1/{n}"] for n in range(1, 200)], [1] * 199, "denominator"),
        ([[1], [2]], [1], "one y for each row"),
        ([[1], [2, 3]], [1, 2], "equal length"),
        (np.ones((2, 13)), [1, 2], "up to 1000 rows and 12 columns"),
    ],
)
def test_exact_steps_rejects_invalid_input(X, y, message):
    with pytest.raises(ValueError, match=message):
        exact_steps(X, y)


def count_correct_digits(actual, expected):
    """Return the correct digits of the worst entry: decimal places, where the expected value is zero."""
    errors = [abs(mpmath.mpf(a) - b) / (abs(b) or 1) for a, b in zip(actual, expected, strict=True)]
    return float(-mpmath.log10(max(*errors, 1e-15)))


@pytest.mark.parametrize(
    "name", ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{i}" for i in range(1, 6))]
)
def test_nist(name):
    lines = get_data_path(f"nist/{name}.dat").read_text().splitlines()
    certified = [line.split()[1:] for line in lines[30:55] if line.strip().startswith("B")]
    data = np.loadtxt(lines[60:])
    fit_intercept = not name.startswith("NoInt")
    degree = len(certified) - 1 if fit_intercept else len(certified)
    y = data[:, 0]
    X = data[:, 1:] if name == "Longley" else data[:, 1:] ** np.arange(1, degree + 1)
    model = LinearNeuron(fit_intercept).fit(X, y)
    with mpmath.workdps(80):
        weights, errors = ([mpmath.mpf(row[j]) for row in certified] for j in (0, 1))
        A = mpmath.matrix((np.c_[np.ones(len(y)), X] if fit_intercept else X).tolist())
        exact = mpmath.lu_solve(A.T * A, A.T * mpmath.matrix(y.tolist()))
        assert count_correct_digits(model.weights_, exact) >= 13.5
        assert count_correct_digits(model.weights_, weights) >= count_correct_digits(exact, weights) - 0.2
        assert count_correct_digits(model.statistics().standard_errors, errors) >= (7 if name == "Filip" else 12)
    assert model.uniqueness()
    assert model.certificate_.converged
