from datetime import datetime

import numpy as np
import polars as pl
import pytest

from gramfit.exceptions import InvalidCellsWarning, Remedy, get_message
from gramfit.preprocessing.encoders import TableEncoder
from gramfit.tables.table import Column, ColumnFormat, NamedTable, NoteKind
from gramfit.tables.type_inference import FormatTracker, parse_table

NAN = np.nan


def create_table(*cells, user_format=None, **other_columns):
    cells_by_name = {"v": cells} | other_columns
    columns = [Column(name, pl.Series(texts, dtype=pl.String)) for name, texts in cells_by_name.items()]
    return NamedTable("file", columns, user_format=user_format or ColumnFormat())


def parse_cells(*cells, **options):
    return parse_table(create_table(*cells, **options)).columns[0]


def parse_after_training(training_cells, *cells):
    encoder = TableEncoder.fit(parse_table(create_table(*training_cells)))
    return encoder.parse_columns(create_table(*cells)).columns[0].values


def compute_epoch_days(year, month, day):
    return (datetime(year, month, day) - datetime(1970, 1, 1)).total_seconds() / 86_400


def get_remedy(error):
    return getattr(get_message(error), "remedy", None)


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-2", "0.25"],
        ["1.2345E+03", " -2 ", ".25"],
        ["1234,5", "-2", "0,25"],
        ["1,234.5", "(2)", "0.25"],
        ["1.234,5", "2-", ",25"],
        ["1\u00a0234,5", "−2", "0,25"],
        ["1'234.5", "-２", "0.25"],
        ["1234.5%", "-2 %", "0.25%"],
        ["$1,234.50", "-$2", "$0.25"],
        ["1234,5 kg", "-2 kg", "0,25"],
        ["1234.5", "-2", "0,25"],
    ],
    ids=repr,
)
def test_number_formats(cells):
    assert parse_cells(*cells).values.tolist() == [1234.5, -2, 0.25]


@pytest.mark.parametrize("token", ["?", "***", "NA", "n/a", "-", "#DIV/0!", "NaN", "inf", None, " ", "about 3", "1_0"])
def test_a_token_among_numbers_is_a_missing_value(token):
    np.testing.assert_array_equal(parse_cells("1", "2.5", token, "4").values, [1, 2.5, NAN, 4])


@pytest.mark.parametrize(
    "cells",
    [
        ["EU", "NA", "None"],
        ["+", "-"],
        ["1st", "2nd", "3rd"],
        ["10-19", "20-29"],
        ["1", "2", "many", "many"],
        ["1.2.3"],
    ],
    ids=repr,
)
def test_non_numeric_texts_are_categories(cells):
    assert parse_cells(*cells).format.kind == "text"


def test_an_ambiguous_separator_follows_the_file_or_the_option():
    assert parse_cells("1,234", "5,678", other=["2.5", "1"]).values.tolist() == [1234, 5678]
    assert parse_cells("1,234", "5,678", other=["2,5", "1"]).values.tolist() == [1.234, 5.678]
    assert parse_cells("1.234", "5.678", other=["2,5", "1"]).values.tolist() == [1234, 5678]
    assert parse_cells("1.234", "5.678").values.tolist() == [1.234, 5.678]
    assert parse_cells("1,234", user_format=ColumnFormat(decimal_separator=".")).values.tolist() == [1234]
    assert parse_cells("1.234", user_format=ColumnFormat(decimal_separator=",")).values.tolist() == [1234]
    assert parse_cells(*(f"{number:,}" for number in range(500, 9000, 200))).values.max() == 8900


@pytest.mark.parametrize(
    ("cells", "message", "remedy"),
    [
        (["12", "1,234"], "Row index 1: .* '1,234', .* decimals or thousands", Remedy.SET_DECIMAL_SEPARATOR),
        (["1,5", "2.5", "1,234"], "Write all its numbers the same way", None),
        (["3 kg", "400 g"], "in one unit", Remedy.UNIFY_UNITS),
        (["12%", "0.5"], "in one unit", Remedy.UNIFY_UNITS),
        (["01/02/2024", "03/04/2024"], "Row index 0: .* day or month", Remedy.SET_DATE_ORDER),
        (["31/01/2024", "01/31/2024"], "Write all its dates the same way", Remedy.UNIFY_DATE_ORDER),
    ],
)
def test_unresolved_ambiguity_raises(cells, message, remedy):
    with pytest.raises(ValueError, match=message) as raised:
        parse_cells(*cells)
    assert get_remedy(raised.value) is remedy
    assert "--" not in str(raised.value)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "2024-02-03"],
        ["2024/1/31", "2024/2/3"],
        ["31/01/2024", "03/02/2024"],
        ["1/31/24", "2/3/24"],
        ["31.01.2024", "3.2.2024"],
        ["31 Jan 2024", "03-Feb-24"],
        ["January 31st, 2024", "Sat, Feb 3, 2024"],
        ["2024-01-31T02:00:00+02:00", "2024-02-03 12:00 AM"],
    ],
    ids=repr,
)
def test_date_formats(cells):
    assert parse_cells(*cells).values.tolist() == pytest.approx(
        [compute_epoch_days(2024, 1, 31), compute_epoch_days(2024, 2, 3)], abs=1e-9
    )


def test_times_months_and_booleans():
    assert parse_cells("06:00", "6:00:00 pm").values.tolist() == [0.25, 0.75]
    assert parse_cells("2024-03", "Apr 2024").values.tolist() == [
        compute_epoch_days(2024, 3, 1),
        compute_epoch_days(2024, 4, 1),
    ]
    assert parse_cells("01/02/2024", user_format=ColumnFormat(date_order="mdy")).values.tolist() == [
        compute_epoch_days(2024, 1, 2)
    ]
    np.testing.assert_array_equal(parse_cells("TRUE", "no", None, "Yes").values, [1, 0, NAN, 1])


@pytest.mark.parametrize(
    ("training_cells", "cell", "value"),
    [
        (["2,5", "3"], "1,234", 1.234),
        (["1,234.5", "3"], "1,234", 1234),
        (["1.234,5", "3"], "1.234", 1234),
        (["2,5", "3"], "2.5", 2.5),
        (["2.5", "3"], "2,5", 2.5),
        (["31/01/2024", "01/01/2024"], "03/02/2024", compute_epoch_days(2024, 2, 3)),
        (["01/31/2024", "01/01/2024"], "03/02/2024", compute_epoch_days(2024, 3, 2)),
        (["01/31/2024", "01/01/2024"], "25/02/2024", compute_epoch_days(2024, 2, 25)),
        (["2024-01-31", "2024-01-01"], "45322", compute_epoch_days(2024, 1, 31)),
        (["yes", "no"], "1", 1),
        (["1", "0"], "true", 1),
        (["1", "2", "3", "lost"], "lost", NAN),
        ([*"1234567", "-999"], "-999.0", NAN),
        (["1", "2"], None, NAN),
    ],
)
def test_one_new_row_is_read_as_in_training(training_cells, cell, value):
    np.testing.assert_array_equal(parse_after_training(training_cells, cell), [value])


@pytest.mark.parametrize(
    ("training_cells", "cell", "message", "remedy"),
    [
        (["2.5", "3"], "1,234", "decimals or thousands", Remedy.SET_DECIMAL_SEPARATOR),
        (["2,5", "3"], "1.234", "decimals or thousands", Remedy.SET_DECIMAL_SEPARATOR),
        (["2024-01-31", "2024-01-01"], "03/02/2024", "day or month", Remedy.SET_DATE_ORDER),
        (["2024-01-31", "2024-01-01"], "7", "not a date", None),
        (["1", "2"], "red", "not a number", Remedy.DECLARE_MISSING_TOKEN),
        (["1", "2"], "2024-01-31", "not a number", None),
        (["12%", "15%"], "0.12", "its unit was '%'", None),
        (["1 kg", "2 kg"], "3 lb", "its unit was 'kg'", None),
    ],
)
def test_a_new_row_that_could_be_misread_raises(training_cells, cell, message, remedy):
    with pytest.raises(ValueError, match=message) as raised:
        parse_after_training(training_cells, cell)
    assert get_remedy(raised.value) is remedy


def test_an_invalid_cell_in_a_new_file_warns():
    with pytest.warns(InvalidCellsWarning, match="Row index 2: column 'v' contains 'l0'") as caught:
        np.testing.assert_array_equal(parse_after_training(["1", "2"], "3", "4", "l0"), [3, 4, NAN])
    assert caught[0].message.column_name == "v"


def test_missing_value_codes():
    cells = [*"1234567", "-200", "-200"]
    table = parse_table(create_table(*cells))
    assert table.columns[0].values[-1] == -200
    [note] = table.notes
    assert note.kind is NoteKind.SUSPECTED_MISSING_CODE
    assert (note.message.remedy, note.message.values) == (Remedy.DECLARE_MISSING_CODE, {"code": -200})
    assert np.isnan(parse_cells(*cells, user_format=ColumnFormat(missing_tokens=("-200",))).values[-1])
    assert np.isnan(parse_cells(*cells, b=cells, c=cells).values[-1])
    assert parse_cells(*cells, b=cells, c=cells, user_format=ColumnFormat(missing_tokens=("",))).values[-1] == -200
    assert not parse_table(create_table(*map(str, range(-200, 200, 10)), "-200")).notes


def parse_chunks(*chunks):
    tracker = FormatTracker()
    tables = [create_table(*cells) for cells in chunks]
    return [tracker.parse_columns(table, table.columns, [ColumnFormat()])[0].values.tolist() for table in tables]


def test_later_chunks_follow_the_format_of_earlier_ones():
    assert parse_chunks(["2,5"], ["1,234"]) == [[2.5], [1.234]]
    assert parse_chunks(["01/31/2024"], ["03/02/2024"])[1] == [compute_epoch_days(2024, 3, 2)]


@pytest.mark.parametrize(
    ("chunks", "remedy"),
    [
        ([["2,5"], ["2.5"]], Remedy.UNIFY_DECIMAL_SEPARATOR),
        ([["01/31/2024"], ["31/01/2024"]], Remedy.UNIFY_DATE_ORDER),
    ],
)
def test_a_chunk_that_contradicts_earlier_ones_raises(chunks, remedy):
    with pytest.raises(ValueError, match=chunks[1][0]) as raised:
        parse_chunks(*chunks)
    assert get_remedy(raised.value) is remedy
