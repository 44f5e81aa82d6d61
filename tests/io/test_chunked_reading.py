import gzip
import pickle

import pandas as pd
import pytest

from gramfit.exceptions import Remedy, get_message
from gramfit.io import reader as reader_module
from gramfit.io.decoding import ReadOptions
from gramfit.io.reader import TableReader, read_table
from gramfit.preprocessing.dataset import create_dataset
from gramfit.tables.conversion import concatenate_tables
from gramfit.tables.table import NoteKind, SourceLocation

ROW_COUNT = 600
FRAME = pd.DataFrame({"a": range(ROW_COUNT), "b": [3, 1, 4] * 200, "town": ["Växjö", "Borås", "Oslo,\nN"] * 200})
TEXT = FRAME.to_csv(index=False, lineterminator="\n")
SINGLE_LINE_TEXT = TEXT.replace('"Oslo,\nN"', "Oslo")
CONTENTS = {
    "UTF-8": TEXT.encode(),
    "byte order mark": TEXT.encode("utf-8-sig"),
    "cp1252": TEXT.encode("cp1252"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 without a byte order mark": TEXT.encode("utf-16-be"),
    "gzip": gzip.compress(TEXT.encode()),
    "CRLF": SINGLE_LINE_TEXT.replace("\n", "\r\n").encode(),
    "CR": SINGLE_LINE_TEXT.replace("\n", "\r").encode(),
    "bare quotes": TEXT.replace("Borås", 'B"s').encode(),
    "totals": f"Title\n\n{TEXT}{FRAME.a.sum()},{FRAME.b.sum()},\n".encode(),
    "Parquet": FRAME.to_parquet(),
}


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    # The size is prime, so that some chunk boundaries fall inside a character and inside CRLF.
    monkeypatch.setattr(reader_module, "get_chunk_bytes", lambda: 211)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


def get_texts(table):
    return {column.name: [column.get_text(index) for index in range(len(table))] for column in table.columns}


@pytest.mark.parametrize("name", CONTENTS)
def test_the_whole_table_is_the_concatenation_of_its_chunks(path, name):
    path.write_bytes(CONTENTS[name])
    expected = read_table(path)
    reader = TableReader(path)
    tables = [chunk.table for chunk in reader]
    assert len(tables) > 10
    assert reader.row_count == len(expected) == ROW_COUNT
    assert get_texts(concatenate_tables(tables)) == get_texts(expected)
    assert reader.notes == expected.notes
    for row_index in 0, 301, ROW_COUNT - 1:
        assert reader.get_location(row_index) == expected.get_location(row_index)

    references = pickle.loads(pickle.dumps(reader.chunk_references))
    assert len(references) == (1 if name.startswith(("UTF-16", "gzip")) else len(tables))
    reread_tables = [table for reference in references for table in reference.read_tables()]
    assert get_texts(concatenate_tables(reread_tables)) == get_texts(expected)


def test_skipped_rows_are_counted_over_all_chunks(path):
    path.write_text("a,b\n" + "1,2\n3,5\n\n" * 1200 + "a,b\n4,4\n")
    reader = TableReader(path)
    list(reader)
    assert [(note.kind, note.count) for note in reader.notes[1:]] == [
        (NoteKind.EMPTY_ROWS, 1200),
        (NoteKind.REPEATED_HEADERS, 1),
    ]
    assert str(reader.notes[1]) == "Skipped 1,200 empty rows."


@pytest.mark.parametrize(
    ("encoding", "word", "is_seekable"),
    [("utf-8", "Borås", True), ("cp1252", "Växjö", True), ("cp949", "서울특별시", True), ("euc_jp", "さいたま", False)],
)
def test_the_first_chunk_that_is_not_ascii_determines_the_encoding(path, encoding, word, is_seekable):
    expected_words = ["plain"] * 500 + [word] * 200
    path.write_text("a,b\n" + "".join(f"{index},{text}\n" for index, text in enumerate(expected_words)), encoding)
    reader = TableReader(path)
    tables = [chunk.table for chunk in reader]
    assert get_texts(concatenate_tables(tables))["b"] == expected_words
    assert [note.kind for note in reader.notes] == [
        NoteKind.UNICODE_TEXT if encoding == "utf-8" else NoteKind.LEGACY_TEXT
    ]

    references = pickle.loads(pickle.dumps(reader.chunk_references))
    assert len(references) == (len(tables) if is_seekable else 1)
    reread_tables = [table for reference in references for table in reference.read_tables()]
    assert get_texts(concatenate_tables(reread_tables))["b"] == expected_words


def test_the_first_non_ascii_character_may_span_two_chunks(path):
    start = ("a,b\n" + "1,plain\n" * 100 + "2,").ljust(4 * 211 - 1, "x")
    path.write_text(start + "å\n" + "3,plain\n" * 100, "utf-8")
    assert get_texts(concatenate_tables([chunk.table for chunk in TableReader(path)]))["b"][100].endswith("xå")


def test_a_later_chunk_in_another_encoding_names_its_line(path):
    path.write_bytes(("a,b\n1,Växjö\n" + "1,plain\n" * 499).encode() + "2,Borås\n".encode("cp1252"))
    with pytest.raises(ValueError, match="line 502: this is not utf-8") as raised:
        list(TableReader(path))
    assert get_message(raised.value).remedy is Remedy.SET_ENCODING


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
@pytest.mark.parametrize(("byte_order", "mark"), [("le", ""), ("le", "\ufeff"), ("be", "\ufeff")])
def test_an_explicit_wide_encoding_needs_no_byte_order_mark(path, encoding, byte_order, mark):
    path.write_text(TEXT, "utf-8")
    expected = get_texts(read_table(path))
    path.write_bytes((mark + TEXT).encode(f"{encoding}-{byte_order}"))
    options = ReadOptions(encoding=encoding)
    assert get_texts(read_table(path, options)) == expected
    assert get_texts(concatenate_tables([chunk.table for chunk in TableReader(path, options)])) == expected


def test_a_truncated_last_character_names_its_line(path):
    path.write_bytes(("a,b\n" + "1,å\n" * 500).encode()[:-2])
    with pytest.raises(ValueError, match="line 501: this is not utf-8"):
        list(TableReader(path))


def test_libsvm_errors_in_a_later_chunk_name_the_line_in_the_file(path):
    path.write_text("1 1:2 2:3\n" * 500 + "1 1:x\n")
    with pytest.raises(ValueError, match="line 501: '1:x'"):
        list(TableReader(path))


def test_a_file_that_changes_between_passes_raises(path):
    path.write_text(TEXT, "utf-8")
    reader = TableReader(path)
    list(reader)
    path.write_text(TEXT + "1,2,x\n", "utf-8")
    with pytest.raises(ValueError, match="changed while it was being read"):
        list(reader.chunk_references[0].read_tables())


def test_the_first_chunk_is_reused_only_if_it_is_the_whole_file(path):
    for text, is_reused in ("a,b\n1,2\n", True), (TEXT, False):
        path.write_text(text, "utf-8")
        reader = TableReader(path)
        first_chunk = next(iter(reader))
        assert (reader.read_all(first_chunk) is first_chunk.table) == is_reused


def test_a_directory_is_one_table(path):
    partitions = {"year=2024/part-10": "y,a\n,5\n8,6\n", "year=2024/part-2": "a,y\n3,1\n", "year=2023/x": "a,y\n"}
    for name, text in (partitions | {"_SUCCESS": "ok"}).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    table = read_table(path)
    assert get_texts(table) == {"a": ["3", "5", "6"], "y": ["1", "", "8"], "year": ["2024"] * 3}
    note = create_dataset(table, "y").notes[-1]
    assert (note.kind, note.count) == (NoteKind.UNLABELED_ROWS, 1)
    assert note.location == SourceLocation(str(path / "year=2024/part-10"), 2)
    assert str(note).endswith("part-10, line 2.")
