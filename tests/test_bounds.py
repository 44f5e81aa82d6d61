import math

import pytest

from gramfit.bounds import cover_count, cover_fraction, expected_errors, vapnik_term, vc_dimension


@pytest.mark.parametrize("parameters", [1, 3, 400, 5000])
def test_half_of_all_labelings_are_separable_at_twice_the_parameter_count(parameters):
    assert cover_fraction(2 * parameters, parameters) == pytest.approx(0.5)
    assert cover_count(2 * parameters, parameters) == 2 ** (2 * parameters - 1)
    assert cover_fraction(parameters, parameters) == cover_fraction(parameters, parameters + 5) == 1


def test_cover_fraction_of_many_points_matches_cover_count():
    assert cover_fraction(1200, 580) == pytest.approx(cover_count(1200, 580) / 2**1200)


def test_expected_errors_with_intercept():
    assert expected_errors(20, 5) == pytest.approx((7 / 20, 189 / 260))
    assert expected_errors(10**9, 5, noise=3) == pytest.approx((4.5, 4.5))
    assert expected_errors(7, 5)[1] == math.inf
    assert expected_errors(7, 5, noise=0) == (0, 0)


def test_rounding_error_does_not_increase_vc_dimension():
    assert vc_dimension(0.75 + 1e-9, 4) == 4
    assert vc_dimension(0.751, 4) == 5


def test_vapnik_term_is_infinite_once_capacity_reaches_row_count():
    assert vapnik_term(10, 10) == vapnik_term(10, 1000) == math.inf


@pytest.mark.parametrize(
    ("function", "arguments", "parameter_name"),
    [
        (cover_count, (0, 2), "rows"),
        (cover_fraction, (4, 1.5), "parameters"),
        (vapnik_term, (9, 2, 1), "risk"),
        (vapnik_term, (9, 0), "capacity"),
    ],
)
def test_invalid_arguments_are_rejected(function, arguments, parameter_name):
    with pytest.raises(ValueError, match=f"{parameter_name} must be"):
        function(*arguments)
