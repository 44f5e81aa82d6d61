"""A table as a supervised task: the target column, the feature columns, and the rows that have a target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gramfit.exceptions import Message, Remedy
from gramfit.preprocessing.column_encoders import compute_category_keys
from gramfit.preprocessing.target import ClassificationTarget, find_unlabeled_rows, infer_task
from gramfit.tables.table import (
    Column,
    IndexedTable,
    NamedTable,
    NoteKind,
    ReadNote,
    SourceLocation,
    Table,
    normalize_name,
)
from gramfit.utils.formatting import format_count, format_quoted_list, quote_text
from gramfit.utils.typing import Indices


@dataclass(frozen=True)
class Dataset:
    """Parsed features with their target. Every row has a target value."""

    features: Table
    target: Column
    task: str
    notes: Sequence[ReadNote] = ()
    requested_features: Sequence[str] = ()  # named by the user, so they are never dropped
    groups: Indices | None = None  # rows with the same value stay on one side of every split
    unnamed_column_count: int = 0  # the number of columns in the file, if it has no header

    def __len__(self) -> int:
        return len(self.features)

    def select_rows(self, row_indices: Indices) -> Self:
        return replace(
            self,
            features=self.features.select_rows(row_indices),
            target=self.target.select_rows(row_indices),
            groups=None if self.groups is None else self.groups[row_indices],
        )


def create_empty_target_error(source: str, name: str) -> ValueError:
    statement = f"{source}: column {quote_text(name)} has no values."
    return ValueError(Message(statement, Remedy.FILL_TARGET, "Fill it in, or choose another target."))


def create_unlabeled_note(count: int, name: str, location: SourceLocation, source: str | None = None) -> ReadNote:
    """`location` is that of the first row without a target. Its file is named only if that is a part of `source`."""
    first = location.position if source in (None, location.source) else location
    message = f"Left out {format_count(count, 'row')} without a value in {quote_text(name)}, the first at {first}."
    return ReadNote(NoteKind.UNLABELED_ROWS, message, count, location)


def _resolve_column_name(table: NamedTable, name: str, name_keys: set[str]) -> str:
    """A number from 1 stands for that column, unless it is itself a column name."""
    if normalize_name(name) not in name_keys and name.strip().isdecimal() and 1 <= int(name) <= len(table.columns):
        return table.columns[int(name) - 1].name
    return name


def select_column(table: NamedTable, name: str, purpose: str) -> Column:
    """Return one column by name or number. `purpose` is as in `NamedTable.find_columns`."""
    name_keys = {normalize_name(column.name) for column in table.columns}
    return table.find_columns([_resolve_column_name(table, name, name_keys)], purpose)[0]


def select_columns(table: NamedTable, names: Sequence[str], purpose: str) -> list[Column]:
    """Return columns by name or number. An entry that is not itself a name may be a comma-separated list."""
    name_keys = {normalize_name(column.name) for column in table.columns}
    resolved_names = []
    for entry in names:
        entry_names = [entry] if normalize_name(entry) in name_keys else filter(None, entry.split(","))
        resolved_names += [_resolve_column_name(table, name, name_keys) for name in entry_names]
    return table.find_columns(list(dict.fromkeys(resolved_names)), purpose)


def create_label_table(table: IndexedTable, name: str | None = None) -> NamedTable:
    """Return the labels of LIBSVM text as a table of one column, which the user may have called `name`."""
    if table.labels is None:
        raise ValueError(f"{table.source} has no labels. Start each line with its label.")
    if name not in (None, table.labels.name):
        statement = (
            f"{table.source} is LIBSVM text, which has no column {quote_text(name)}: "
            "its target is each line's first field."
        )
        raise ValueError(Message(statement, Remedy.OMIT_TARGET, "Pass no target name."))
    return NamedTable(table.source, [table.labels])


def _select_features(
    table: NamedTable, target_column: Column, requested_columns: Sequence[Column], dropped_columns: set[Column]
) -> list[Column]:
    if target_column in requested_columns:
        statement = f"{quote_text(target_column.name)} is the target, so it cannot be a feature."
        raise ValueError(Message(statement, Remedy.REMOVE_TARGET_FROM_FEATURES, "Remove it from the features."))
    candidates = requested_columns or table.columns
    if columns := [column for column in candidates if column is not target_column and column not in dropped_columns]:
        return columns
    start = f"{table.source} has only the column {quote_text(target_column.name)}"
    if dropped_columns:
        raise ValueError(f"{start} left, so nothing to predict it from. Drop fewer columns.")
    raise ValueError(Message(f"{start}, so nothing to predict it from.", Remedy.SET_SEPARATOR, "Check the separator."))


def _split_named_table(
    table: NamedTable, target: str | None, features: Sequence[str], drop: Sequence[str], group: str | None
) -> Dataset:
    """Return a dataset whose task is still empty, and whose rows may lack a target."""
    from gramfit.tables.type_inference import parse_table

    dropped_columns = set(select_columns(table, drop, "which is to be dropped"))
    groups = None
    if group:
        group_column = select_column(table, group, "which is to group the rows")
        groups = np.unique(compute_category_keys(group_column), return_inverse=True)[1][group_column.factorized.codes]
        dropped_columns.add(group_column)
    if target is None:
        target_column = ([column for column in table.columns if column not in dropped_columns] or table.columns)[-1]
    else:
        target_column = select_column(table, target, "which is to be the target")
    requested_columns = select_columns(table, features, "which is to be a feature")
    feature_columns = _select_features(table, target_column, requested_columns, dropped_columns)
    parsed = parse_table(table, [*feature_columns, target_column])
    return Dataset(
        features=replace(parsed, columns=parsed.columns[:-1], has_header=True),
        target=parsed.columns[-1],
        task="",
        notes=list(parsed.notes),
        requested_features=[column.name for column in requested_columns],
        groups=groups,
        unnamed_column_count=0 if table.has_header else len(table.columns),
    )


def _remove_unlabeled_rows(dataset: Dataset) -> Dataset:
    source = dataset.features.source
    unlabeled_mask = find_unlabeled_rows(dataset.target, dataset.task)
    if unlabeled_mask.all():
        raise create_empty_target_error(source, dataset.target.name)
    if not unlabeled_mask.any():
        return dataset
    location = dataset.target.get_location(int(unlabeled_mask.argmax()))
    note = create_unlabeled_note(int(unlabeled_mask.sum()), dataset.target.name, location, source)
    return replace(dataset.select_rows(np.flatnonzero(~unlabeled_mask)), notes=[*dataset.notes, note])


def _add_label_variant_note(dataset: Dataset) -> Dataset:
    column = dataset.target
    variants = sorted(set(column.factorized.texts) - set(ClassificationTarget.fit(column).labels))
    if not variants:
        return dataset
    message = f"Took {format_quoted_list(variants, 6)} in {quote_text(column.name)} as other spellings of its classes."
    return replace(dataset, notes=[*dataset.notes, ReadNote(NoteKind.LABEL_VARIANTS, message, len(variants))])


def create_dataset(
    table: Table,
    target: str | None = None,
    task: str | None = None,
    features: Sequence[str] = (),
    drop: Sequence[str] = (),
    group: str | None = None,
    *,
    prefer_regression: bool = False,
) -> Dataset:
    """Parse `table` for training. By default the last column is the target, and all the others are features."""
    from gramfit.tables.type_inference import parse_table

    if isinstance(table, NamedTable):
        dataset = _split_named_table(table, target, features, drop, group)
    elif features or drop or group:
        statement = f"{table.source} is LIBSVM text, without names."
        raise ValueError(Message(statement, Remedy.OMIT_COLUMN_SELECTION, "Do not select columns."))
    else:
        [target_column] = parse_table(create_label_table(table, target)).columns
        dataset = Dataset(table, target_column, task="", notes=list(table.notes))
    task = task or infer_task(dataset.target, prefer_regression=prefer_regression)
    dataset = _remove_unlabeled_rows(replace(dataset, task=task))
    return _add_label_variant_note(dataset) if task == ClassificationTarget.task else dataset
