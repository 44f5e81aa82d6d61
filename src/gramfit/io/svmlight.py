"""LIBSVM text: each line has a label, and then index:value for each nonzero feature."""

import io
import re

import numpy as np
import polars as pl
from scipy import sparse

from gramfit.tables.table import Column, IndexedTable, NoteKind, ReadNote, SourceLocation
from gramfit.utils.formatting import quote_text
from gramfit.utils.typing import Array, Mask

MAX_FEATURE_INDEX = 2**24
_SAMPLE_BYTES = 2**20
_LEADING_FIELDS = re.compile(r"\s*([^\s,;]+\s+)?(qid:\d+\s+)?-?\d+:[^\s,;:]*(\s+[^\s,;]+)*\s*$")
_SINGLE_NUMBER = re.compile(r"\s*[-+.\d][-+.\deE]*\s*$")


def is_svmlight(content: bytes) -> bool:
    """Return whether the first line that is more than a comment or a label has index:value fields."""
    lines = (line.partition("#")[0] for line in io.StringIO(content[:_SAMPLE_BYTES].decode(errors="ignore")))
    first_line = next((line for line in lines if line.strip() and not _SINGLE_NUMBER.match(line)), "")
    fields = first_line.split(maxsplit=8)[:8]
    feature_fields = fields if fields and ":" in fields[0] else fields[1:]
    # A line of a table may start with a time of day, but its other fields have no colons.
    pair_count = sum(1 for field in feature_fields if ":" in field)
    return 2 * pair_count > len(feature_fields) and bool(_LEADING_FIELDS.match(" ".join(fields[:4])))


def _split_feature_fields(lines: pl.DataFrame, *, has_labels: bool) -> pl.DataFrame:
    """Return one row for each feature, with the columns row, field, index (-1 if invalid) and value."""
    field = pl.col("field")
    index_and_value = field.str.splitn(":", 2).struct
    return (
        lines.lazy()
        .select(field.list.slice(1 if has_labels else 0))
        .with_row_index("row")
        .filter(field.list.len() > 0)
        .explode("field")
        .filter(~field.str.starts_with("qid:"))
        .with_columns(
            index=index_and_value[0].cast(pl.Int64, strict=False).fill_null(-1),
            value=index_and_value[1].cast(pl.Float64, strict=False),
        )
        .collect()
    )


def parse_svmlight(text: str, source: str, line_offset: int = 0) -> IndexedTable:
    """Parse `text`, which follows `line_offset` lines of the file `source`.

    Comments, empty lines and qid fields are skipped. Labels may be omitted, but then on every line.
    """
    lines = (
        pl.DataFrame({"text": text.split("\n")})
        .select(field=pl.col("text").str.replace("#.*", "").str.extract_all(r"\S+"))
        .with_row_index("line", offset=1)
        .filter(pl.col("field").list.len() > 0)
    )
    line_numbers = lines["line"].to_numpy()

    def get_location(row_index: int) -> SourceLocation:
        return SourceLocation(source, line_offset + int(line_numbers[row_index]))

    def check_fields(invalid_mask: Mask, row_indices: Array, fields: pl.Series, problem: str) -> None:
        if invalid_mask.any():
            first = int(invalid_mask.argmax())
            raise ValueError(f"{get_location(row_indices[first])}: {quote_text(fields[first])} {problem}.")

    first_fields = lines["field"].list.first()
    unlabeled_mask = first_fields.str.contains(":", literal=True).to_numpy()
    labels = None
    if not unlabeled_mask.all():
        problem = "comes first, where other lines have a label. Add its label"
        check_fields(unlabeled_mask, np.arange(len(lines)), first_fields, problem)
        labels = Column("label", first_fields, get_location)

    features = _split_feature_fields(lines, has_labels=labels is not None)
    row_indices = features["row"].to_numpy()
    indices = features["index"].to_numpy()
    values = features["value"].to_numpy()
    problem = "is not an integer index, a colon and a finite number. Write a feature like 3:0.25"
    check_fields((indices < 0) | ~np.isfinite(values), row_indices, features["field"], problem)
    problem = f"is past the last index, {MAX_FEATURE_INDEX}. Renumber the features"
    check_fields(indices > MAX_FEATURE_INDEX, row_indices, features["field"], problem)
    matrix = sparse.csr_array((values, (row_indices, indices)), shape=(len(lines), int(indices.max(initial=0)) + 1))
    if matrix.nnz < len(values):
        is_first = features.select(pl.struct("row", "index").is_first_distinct()).to_series().to_numpy()
        check_fields(~is_first, row_indices, features["field"], "repeats an index of its line. Keep one of them")
    index_base = 0 if (indices == 0).any() else 1
    notes = [ReadNote(NoteKind.LIBSVM_TEXT, "Read as LIBSVM text.")]
    return IndexedTable(source, matrix, get_location, labels, index_base, notes)
