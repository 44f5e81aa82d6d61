import pytest

from gramfit.utils.formatting import escape_control_characters, format_linear_function, format_table


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\x1b[2J\n", r"a\x1b[2J\n"),
        ("\u202eb\u2028", r"\u202eb\u2028"),
        ("\udc80", r"\udc80"),
        ("גיל\xa0å", "גיל\xa0å"),
    ],
    ids=ascii,
)
def test_only_control_characters_are_escaped(text, expected):
    assert escape_control_characters(text) == expected


@pytest.mark.parametrize(
    ("intercept", "coefficients", "expected"),
    [(0, [], "0"), (0, [-1, 0.5], "-a + 0.5*b"), (1 / 3, [-0.0, -2], "0.333 + 0*a - 2*b")],
)
def test_linear_function_signs(intercept, coefficients, expected):
    assert format_linear_function(intercept, coefficients, "ab"[: len(coefficients)], 3) == expected


def test_table_alignment():
    assert format_table([["a", "10", "x"], ["bcd", "2", "yz"]], left_columns=(0, 2)) == "a    10  x\nbcd   2  yz"
