import bz2
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from oracle import get_data_path
from sklearn.datasets import load_svmlight_file

from gramfit.exceptions import Remedy, get_message
from gramfit.io import csv
from gramfit.io.decoding import ReadOptions
from gramfit.io.reader import read_table
from gramfit.preprocessing.dataset import create_dataset
from gramfit.tables.table import MAX_COLUMNS, NoteKind, SourceLocation
from gramfit.tables.type_inference import parse_table

HEADER = "a,b,kind\n"
ROWS = "1.5,-2,x y\n3,4e2,NA\n0.25,7,x y\n8,1,z\n"
CLEAN = HEADER + ROWS
EXPECTED = {"a": [1.5, 3, 0.25, 8], "b": [-2, 400, 7, 1], "kind": ["x y", "NA", "x y", "z"]}


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "data", ReadOptions(**options))

    return write_and_read


def parse_to_lists(table):
    def convert_to_list(column):
        texts, codes = column.factorized
        return [texts[code] for code in codes] if column.values is None else column.values.tolist()

    return {column.name: convert_to_list(column) for column in parse_table(table).columns}


def create_workbook(**sheets):
    with pd.ExcelWriter(content := io.BytesIO(), engine="xlsxwriter") as writer:
        for name, rows in sheets.items():
            cells = pd.DataFrame([dict(enumerate(row)) for row in rows])
            cells.to_excel(writer, sheet_name=name, header=False, index=False)
    return content.getvalue()


SHEET_ROWS = [list(EXPECTED), *zip(*EXPECTED.values(), strict=True)]
VARIANTS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "Windows, quoted": CLEAN.replace("x y", '"x y"').replace("\n", "\r\n\r\n"),
    "Windows, spaces": CLEAN.replace(",", "  ").replace("\n", "\r\n"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
    **{f"separator {separator!r}": CLEAN.replace(",", separator) for separator in [";", "\t", "|", " , ", ", ", "   "]},
    "spaces and quotes": CLEAN.replace("x y", '"x y"').replace(",", " "),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "declared separator": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "no last line end": CLEAN.rstrip(),
    "quoted": '"a","b","kind"\n"1.5","-2","x y"\n' + ROWS.partition("\n")[2],
    "title": "My data\n" + CLEAN,
    "padded title": "My data,,\n,,\n" + CLEAN,
    "export details": "Exported:,2024-01-31\nBy:,Dana\n" + CLEAN,
    "a table above": "site,height,code\nNorth,2.5,17\n\n" + CLEAN,
    "group names": "Sizes,Sizes,Class\n" + CLEAN,
    "units": HEADER + "kg,m/s,\n" + ROWS,
    "units that are signs": HEADER + "-,$,\n" + ROWS,
    "underlined": HEADER + "--,--,--\n" + ROWS,
    "comment header": "# made today\n# " + CLEAN,
    "two files joined": CLEAN.replace("0.25", HEADER + "0.25"),
    "total": CLEAN + "Total,406,\n",
    "bare sums": CLEAN + "12.75,406,\n",
    "footnotes": CLEAN + "\nSource: a survey\n* estimated\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "notes in the margin": CLEAN.replace("kind\n", "kind,,Notes:\n").replace("NA\n", "NA,,checked twice\n"),
    "workbook": create_workbook(empty=[], data=[["My data"], [], *SHEET_ROWS, [], ["Source: a survey"]]),
    "Parquet": pd.DataFrame(EXPECTED).to_parquet(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_of_one_table_are_read_alike(read_content, name):
    assert parse_to_lists(read_content(VARIANTS[name])) == EXPECTED


def test_every_skipped_line_has_a_note(read_content):
    table = read_content(f"Title\n{HEADER}kg,m,\n\n{ROWS}Total,406,\n")
    notes = table.notes[1:]
    assert [(note.kind, note.count, note.location) for note in notes] == [
        (NoteKind.PREAMBLE, 1, SourceLocation(table.source, 2)),
        (NoteKind.SUBHEADER, 1, SourceLocation(table.source, 3)),
        (NoteKind.EMPTY_ROWS, 1, None),
        (NoteKind.FOOTER, 1, SourceLocation(table.source, 9)),
    ]
    assert list(map(str, notes)) == [
        "Skipped 1 line of titles or notes above line 2.",
        "Skipped line 3, which holds units or more names.",
        "Skipped 1 empty row.",
        "Skipped 1 line of totals or notes from line 9: 'Total 406'.",
    ]


@pytest.mark.parametrize(
    ("content", "names", "row_count"),
    [
        (ROWS, ["column 1", "column 2", "column 3"], 4),
        ("1 2 3\n4 5 6\n", ["column 1", "column 2", "column 3"], 2),
        ("1,5;2,5\n3,5;4\n", ["column 1", "column 2"], 2),
        ("p,x\ne,y\np,y\ne,x\np,x\ne,y\n", ["column 1", "column 2"], 6),
        ("class,cap\ne,y\np,y\ne,x\np,x\ne,y\n", ["class", "cap"], 5),
        ("0,1,2\n5,3,9\n2,8,1\n", ["0", "1", "2"], 2),
        ("land,2019,2020\nSE,1.5,2\nIL,3,4\n", ["land", "2019", "2020"], 2),
        (",a,b\n0,1,2\n1,3,4\n", ["column 1", "a", "b"], 2),
        ('"a" "b"\n"1" 5 6\n"2" 7 8\n"3" 9 9\n', ["column 1", "a", "b"], 3),
        ("a,a,b\n1,2,3\n", ["a", "a (2)", "b"], 1),
        ("width\n1,5\n2\n", ["width"], 2),
        ('a,size\n1,5" nail\n2,6" nail\n3,x\n', ["a", "size"], 3),
        ("a,grade\n1,Average\n2,Good\n3,Average\n", ["a", "grade"], 3),
        ("a,b\n1,x\nslip,y\n3,x\n4,y\n5,x\n", ["a", "b"], 5),
        ("name,a,b\nAnn,1,2\nBo,3,4\nZed Smith,,\n", ["name", "a", "b"], 3),
        ("x,y\n1,1\n1,1\n2,2\n4,4\n8,8\n", ["x", "y"], 5),
        ("400nm,5HT\n1,2\n3,4\n", ["400nm", "5HT"], 2),
        ("10:30 1.5\n11:45 2\n", ["column 1", "column 2"], 2),
        ("a,b,c\n1,2,x\n3,4,y\n,,x\n", ["a", "b", "c"], 3),
    ],
    ids=repr,
)
def test_header_is_distinguished_from_data(read_content, content, names, row_count):
    table = read_content(content)
    assert ([column.name for column in table.columns], len(table)) == (names, row_count)


def test_options_override_detection(read_content):
    assert list(parse_to_lists(read_content("7,9\n1,2\n3,4\n", header=1))) == ["7", "9"]
    assert len(read_content(CLEAN, header=0)) == 5
    assert list(parse_to_lists(read_content("by,Dana\nx,y\n1,2\n3,4\n", expected_names=["y"]))) == ["x", "y"]
    assert parse_to_lists(read_content("a:b\n1:2\n", separator=":")) == {"a": [1], "b": [2]}
    assert list(parse_to_lists(read_content("גיל,b\n1,2\n".encode("cp1255"), encoding="cp1255"))) == ["גיל", "b"]


def test_non_ascii_text_on_the_last_line_determines_the_encoding(read_content):
    assert parse_to_lists(read_content("a,b\n" + "1,plain\n" * 50_000 + "2,Borås\n"))["b"][-1] == "Borås"


@pytest.mark.parametrize(
    ("encoding", "text", "kind"),
    [
        ("ascii", "plain", NoteKind.ASCII_TEXT),
        ("utf-8", "Borås", NoteKind.UNICODE_TEXT),
        ("utf-16-be", "Borås", NoteKind.UNICODE_TEXT),
        ("utf-32", "Borås", NoteKind.UNICODE_TEXT),
        ("cp1250", "Zażółć gęślą jaźń", NoteKind.LEGACY_TEXT),
        ("cp1251", "Нижний Новгород", NoteKind.LEGACY_TEXT),
        ("cp1252", "Växjö och Borås", NoteKind.LEGACY_TEXT),
        ("cp1253", "Θεσσαλονίκη και Ηράκλειο", NoteKind.LEGACY_TEXT),
        ("cp1254", "Eskişehir ve Diyarbakır", NoteKind.LEGACY_TEXT),
        ("cp1256", "القاهرة والرياض", NoteKind.LEGACY_TEXT),
        ("cp1257", "Klaipėda ir Panevėžys", NoteKind.LEGACY_TEXT),
        ("koi8-r", "Нижний Новгород", NoteKind.LEGACY_TEXT),
        ("cp949", "서울특별시 강남구", NoteKind.LEGACY_TEXT),
        ("big5", "臺北市的天氣很好", NoteKind.LEGACY_TEXT),
        ("euc_jp", "さいたま市の田中さん", NoteKind.LEGACY_TEXT),
        ("cp1255", "תל אביב יפו", NoteKind.LEGACY_TEXT),
        ("cp932", "名古屋の田中太郎", NoteKind.LEGACY_TEXT),
        ("gb18030", "北京市的天气很好", NoteKind.LEGACY_TEXT),
    ],
)
def test_common_encodings_are_detected(read_content, encoding, text, kind):
    table = read_content(f"a,b\n1,{text}\n2,x\n3,{text}\n4,x\n".encode(encoding))
    assert parse_to_lists(table)["b"] == [text, "x", text, "x"]
    assert table.notes[0].kind is kind
    assert table.notes[0].is_routine == (kind is not NoteKind.LEGACY_TEXT)


@pytest.mark.parametrize("encoding", [None, "cp1250", "cp1251"])
@pytest.mark.parametrize(("template", "unit"), [("£{}", "£"), ("¥{}", "¥"), ("{} m²", "m2"), ("{} m³", "m3")])
def test_a_misdecoded_symbol_keeps_the_column_numeric(read_content, encoding, template, unit):
    content = "a,b\n" + "".join(f"{template.format(value)},x\n" for value in (3, 4.5, 7))
    column = parse_table(read_content(content.encode("cp1252"), encoding=encoding)).columns[0]
    assert (column.name, column.values.tolist(), column.format.unit) == ("a", [3, 4.5, 7], unit)


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_rejected(read_content, encoding):
    with pytest.raises(ValueError, match=f"no encoding '{encoding}'"):
        read_content(CLEAN, encoding=encoding)


def test_sheets_are_chosen_by_name_or_by_their_columns(read_content):
    content = create_workbook(first=[["p", "q"], [1, 2]], second=SHEET_ROWS)
    for options in {"sheet": "Second"}, {"sheet": "2"}, {"expected_names": ["kind"]}:
        assert parse_to_lists(read_content(content, **options)) == EXPECTED
    with pytest.raises(ValueError, match=r"'first', 'second'\. Choose one") as raised:
        read_content(content)
    assert get_message(raised.value).remedy is Remedy.SET_SHEET
    with pytest.raises(ValueError, match="no sheet 'third'"):
        read_content(content, sheet="third")


def test_a_workbook_keeps_its_digits_and_distinguishes_numbers_from_text(read_content):
    rows = [["a", "b", "c", "d"], [1.25e-12, 1.234, "1.234", "2,5"], [1 / 3, 2.345, "2.345", "3,5"]]
    columns = parse_to_lists(read_content(create_workbook(data=rows)))
    assert columns["a"] == pytest.approx([1.25e-12, 1 / 3], rel=1e-15, abs=0)
    assert (columns["b"], columns["d"]) == ([1.234, 2.345], [2.5, 3.5])


@pytest.mark.parametrize("last_line", ["", "?,1,z\n", "1.5,2.5,z\n", "\n", "Total,9,\n"])
def test_typed_parsing_of_large_files_gives_the_same_table(read_content, monkeypatch, last_line):
    content = HEADER + "".join(f"{row / 8},{row % 7},k{row % 3}\n" for row in range(500)) + last_line
    expected = parse_to_lists(read_content(content))
    monkeypatch.setattr(csv, "_MAX_UNTYPED_BYTES", 0)
    np.testing.assert_equal(parse_to_lists(read_content(content)), expected)


@pytest.mark.parametrize("note", ["x", 'bare " mark'])
def test_line_numbers_count_empty_lines_and_quoted_line_ends(read_content, note):
    assert read_content(f'title\na,b\n\n1,"two\nlines"\n\n2,{note}\n').get_location(1).position == "line 7"


@pytest.mark.parametrize(
    ("name", "shape", "target", "labeled_count", "first_target"),
    [
        ("AirQualityUCI.csv", (9357, 15), "C6H6(GT)", 8991, 11.9),
        ("Concrete_Data.xls", (1030, 9), None, 1030, 79.98611076),
        ("ENB2012_data.xlsx", (768, 10), "Y1", 768, 15.55),
        ("auto-mpg.data", (398, 9), "1", 398, 18),
        ("titanic.csv", (891, 12), "Survived", 891, 0),
        ("penguins.csv", (344, 8), "body_mass_g", 342, 3750),
        ("penguins_raw.csv", (344, 17), "Body Mass (g)", 342, 3750),
        ("GLB.Ts+dSST.csv", (143, 19), "J-D", 142, -0.16),
        ("smhi-opendata_Boras.csv", (53174, 4), "Lufttemperatur", 53174, -0.5),
        ("knesset25_utf8.csv", (1216, 47), "מצביעים", 1216, 549),
        ("knesset19_cp1255.csv", (1184, 40), "מצביעים", 1184, 217),
    ],
)
def test_real_files(name, shape, target, labeled_count, first_target):
    table = read_table(get_data_path(f"messy/{name}"))
    dataset = create_dataset(table, target)
    assert ((len(table), len(table.columns)), len(dataset)) == (shape, labeled_count)
    assert dataset.target.numbers[0] == pytest.approx(first_target)


def test_libsvm_text_with_comments_and_irregular_spacing(read_content):
    table = read_content("\ufeff# a comment\n-1\r\n+1 qid:3 3:2.5\t1:-1 # why\n\n2 2:1e-3 \n\n")
    assert table.matrix.toarray().tolist() == [[0, 0, 0, 0], [0, -1, 0, 2.5], [0, 0, 0.001, 0]]
    assert table.labels.get_finite_numbers().tolist() == [-1, 1, 2]
    assert table.get_location(2).position == "line 5"
    assert read_content("1:4 2:5\n2:6\n").labels is None


@pytest.mark.parametrize("name", ["heart_scale", "svmguide3.gz", "reuters.gz"])
def test_real_libsvm_files_read_as_in_scikit_learn(name):
    path = get_data_path(f"libsvm/{name}")
    table = read_table(path)
    X, y = load_svmlight_file(path)
    assert (table.matrix[:, 1:] != X).nnz == 0
    np.testing.assert_array_equal(table.labels.numbers, y)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (",,\n,,\n", "only empty cells"),
        ("a,b\n", "no rows"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "line 3: the line has 3 cells"),
        ("a,b,\n1,2,\n3,4,5,\n6,7,\n8,9,\n", "line 3: the line has 4 cells"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3: the line has 2 cells"),
        pytest.param("a,b\n" + "1,2\n" * 500 + "3,4,5\n", "line 502: the line has 3", id="late long line"),
        pytest.param("a,b\n" + "1,2\n" * 500 + "3\n", "line 502: the line has 1", id="late short line"),
        ('a,b\n1,2\n3,"x\n4,5\n', "line 3: a quotation mark"),
        pytest.param("1," * MAX_COLUMNS + "1\n", "the limit is 100,000", id="too wide"),
        pytest.param(bytes(range(256)) * 9, "is not text", id="binary"),
        pytest.param(gzip.compress(CLEAN.encode())[:-9], "damaged gzip", id="truncated gzip"),
        pytest.param(VARIANTS["workbook"][:-99], "cannot be read as a workbook", id="truncated workbook"),
        pytest.param(VARIANTS["Parquet"][:-99], "damaged Parquet", id="truncated Parquet"),
        *(
            (f"1 1:2\n1 {field}\n", f"line 2: '{field}' is not")
            for field in ["1:nan", "1:1_0", "x:1", "-1:1", "3", "2:"]
        ),
        ("1 1:2\n1 2:1 2:3\n", "line 2: '2:3' repeats"),
        ("1 1:2\n2:1\n", "line 2: .* Add its label"),
        ("1 99999999999:1\n", "line 1: .* past the last index"),
    ],
)
def test_unreadable_files_name_the_location(read_content, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(content)
