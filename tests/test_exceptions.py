import copy
import pickle

import pytest

from gramfit.exceptions import (
    ConflictingLabelsError,
    InvalidCellsWarning,
    Message,
    NonFiniteInputError,
    Remedy,
    format_message,
    get_message,
    prefix_message,
)

MESSAGE = Message("{-200} may be a code.", Remedy.DECLARE_MISSING_CODE, "Use NaN.", code=-200.0)
TEMPLATES = {Remedy.DECLARE_MISSING_CODE: "Pass --missing={code:g}."}


def test_a_template_replaces_only_the_advice():
    assert str(ValueError(MESSAGE)) == "{-200} may be a code. Use NaN."
    assert format_message(ValueError(MESSAGE), TEMPLATES) == "{-200} may be a code. Pass --missing=-200."
    assert format_message(MESSAGE, {}) == "{-200} may be a code. Use NaN."
    assert format_message(OSError(2, "Absent"), TEMPLATES) == "[Errno 2] Absent"


def test_a_prefix_preserves_the_remedy():
    message = prefix_message("It failed.", ValueError(MESSAGE))
    assert format_message(message, TEMPLATES) == "It failed. {-200} may be a code. Pass --missing=-200."
    assert prefix_message("It failed.", ValueError("Retry.")) == "It failed. Retry."


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_typed_facts_survive_copying_and_pickling(duplicate):
    message = get_message(duplicate(ValueError(MESSAGE)))
    assert (message, vars(message)) == (MESSAGE, vars(MESSAGE))
    assert duplicate(ConflictingLabelsError(3, 5)).row_indices == (3, 5)
    assert duplicate(InvalidCellsWarning("Invalid.", "age")).column_name == "age"
    error = duplicate(NonFiniteInputError("Infinity.", 3, 5, float("inf")))
    assert (str(error), error.row_index, error.column_index, error.value) == ("Infinity.", 3, 5, float("inf"))
