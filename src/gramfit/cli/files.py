"""The commands' input and output files."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from gramfit.cli.console import print_line
from gramfit.cli.options import FormatOptions
from gramfit.io.decoding import ReadOptions
from gramfit.io.reader import TableReader
from gramfit.tables.table import ColumnFormat
from gramfit.utils.files import check_writable, write_atomically
from gramfit.utils.formatting import quote_text

MODEL_SUFFIX = ".gramfit"
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_DECIMAL_SEPARATORS = {None: "", "point": ".", "comma": ","}


def create_table_reader(path: Path, options: FormatOptions, expected_names: Sequence[str]) -> TableReader:
    """`expected_names` are column names that help to find the header and the sheet."""
    separator = options.separator
    if separator is not None:
        separator = _NAMED_SEPARATORS.get(separator.lower(), separator)
        if len(separator) != 1 or separator in '"\r\n':
            raise ValueError(f"--separator is {quote_text(separator)}. Pass one character, or tab or space.")
    column_format = ColumnFormat(
        decimal_separator=_DECIMAL_SEPARATORS[options.decimal],
        date_order=str(options.dates or ""),
        missing_tokens=tuple(token.strip() for token in options.missing or ()),
    )
    read_options = ReadOptions(
        encoding=options.encoding,
        separator=separator,
        sheet=options.sheet,
        header=options.header,
        format=column_format,
        expected_names=expected_names,
    )
    return TableReader(path, read_options)


def check_output_paths(output_paths: Sequence[Path | None], input_paths: Sequence[Path]) -> None:
    """Raise before the work if writing an output would fail, or would destroy an input or another output."""
    paths = [path for path in output_paths if path is not None]
    for path in paths:
        check_writable(path)
        for input_path in input_paths:
            if path.is_file() and input_path.is_file() and path.samefile(input_path):
                raise ValueError(f"The output would overwrite the input {input_path}. Choose another output path.")
            is_inside_input = input_path.is_dir() and path.resolve().is_relative_to(input_path.resolve())
            if is_inside_input and path.suffix != MODEL_SUFFIX:  # the reader skips model files
                raise ValueError(
                    f"{path} would become a partition of the input {input_path}. Write it to another directory."
                )
    if len({path.resolve() for path in paths}) < len(paths) and not paths[0].is_char_device():
        raise ValueError(f"Two outputs would both be written to {paths[0]}. Choose different paths.")


def write_csv_output(chunks: Iterable[bytes], output_path: Path | None) -> None:
    """Write CSV text atomically to `output_path`, or incrementally to standard output."""
    if output_path is not None:
        write_atomically(output_path, chunks)
        return
    for chunk in chunks:
        if sys.stdout.isatty():
            for line in chunk.decode().split("\n")[:-1]:
                print_line(line)
        else:
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
