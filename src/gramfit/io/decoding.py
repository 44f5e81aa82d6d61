"""The options for reading a data file, its decompression, and the transcoding of its text to UTF-8."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gramfit.exceptions import Message, Remedy
from gramfit.tables.table import ColumnFormat
from gramfit.utils.formatting import quote_text
from gramfit.utils.resources import check_data_memory

STANDARD_INPUT = Path("-")
_COMPRESSION_MODULES = {b"\x1f\x8b": gzip, b"BZh91AY": bz2, b"\xfd7zXZ": lzma}
_READ_BYTES = 2**24
_MIN_MEMORY_PER_FILE_BYTE = 3
# Among all encodings, chardet often prefers a rare one for a short file: cp874 and cp866 capture cp1252's °, £ and €.
_CANDIDATE_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "koi8-r"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
# EUC-JP is absent, as a character may have two encodings of different lengths.
_SEEKABLE_CODEC_PREFIXES = ("ascii", "utf-8", "cp125", "iso8859", "koi8", "cp932", "cp949", "gb18030", "big5")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32 LE starts like the first
_ASCII_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class ReadOptions:
    """An option that is None is detected from the file."""

    encoding: str | None = None
    separator: str | None = None  # " " stands for any run of spaces
    sheet: str | None = None  # its name, or its number from 1
    header: int | None = None  # its line number from 1, or 0 if there is none
    format: ColumnFormat = field(default_factory=ColumnFormat)
    expected_names: Sequence[str] = ()  # column names that help to find the header and the sheet


class DecompressedFile:
    """Reads a binary file, and decompresses it if it has the signature of gzip, bzip2 or xz."""

    def __init__(self, raw_file: Any, source: str) -> None:
        self.raw_file = raw_file
        self.source = source
        start = raw_file.peek(8)
        self.compression = next(
            (module for signature, module in _COMPRESSION_MODULES.items() if start.startswith(signature)), None
        )
        self._stream = self.compression.open(raw_file) if self.compression else raw_file

    def read(self, size: int) -> bytes:
        try:
            return bytes(self._stream.read(size))
        except (EOFError, OSError, ValueError, zlib.error, lzma.LZMAError) as error:
            if self.compression is None:
                raise
            raise ValueError(
                f"{self.source} is a damaged {self.compression.__name__} file ({error}). Copy or compress it again."
            ) from None

    def read_remaining(self, prefix: bytes = b"") -> bytes:
        """Return `prefix` and the rest of the file, or raise ValueError if its table cannot fit in memory."""
        blocks = [prefix] if prefix else []
        total_bytes = len(prefix)
        read_bytes = _READ_BYTES
        if self.compression is None and self.raw_file.seekable():  # a single read needs no copy to join it
            position = self.raw_file.tell()
            remaining_bytes = self.raw_file.seek(0, io.SEEK_END) - position
            self.raw_file.seek(position)
            self._check_memory(total_bytes + remaining_bytes)
            read_bytes = max(remaining_bytes, _READ_BYTES)
        while block := self.read(read_bytes):
            total_bytes += len(block)
            self._check_memory(total_bytes)
            blocks.append(block)
            read_bytes = _READ_BYTES
        return b"".join(blocks)

    def _check_memory(self, file_bytes: int) -> None:
        advice = Message("", Remedy.STREAM_FILE, "Use a smaller file.")
        check_data_memory(_MIN_MEMORY_PER_FILE_BYTE * file_bytes, f"Reading {self.source}", advice)


def get_source_name(path: Path) -> str:
    """Return the name of `path` in messages."""
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def open_decompressed(path: Path, source: str = "") -> Iterator[DecompressedFile]:
    source = source or get_source_name(path)
    if path == STANDARD_INPUT:
        stream: Any = sys.stdin.buffer
        yield DecompressedFile(stream if hasattr(stream, "peek") else io.BufferedReader(stream), source)
    else:
        with path.open("rb") as raw_file:
            yield DecompressedFile(raw_file, source)


def read_text(path: Path) -> str:
    """Read a file in one of LIBSVM's formats. Those are ASCII, so an invalid byte is in a comment or fails to parse."""
    with open_decompressed(path) as file:
        content = file.read_remaining()
    return content.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")


def count_line_feeds(content: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))


def _detect_encoding(sample: bytes, source: str) -> str:
    import chardet

    result = chardet.detect(
        sample, max_bytes=max(len(sample), 1), include_encodings=_CANDIDATE_ENCODINGS, prefer_superset=False
    )
    encoding = result["encoding"]
    if encoding is None:
        statement = f"{source} is not text, a workbook or a Parquet file."
        raise ValueError(Message(statement, Remedy.SET_ENCODING_IF_TEXT, "Save it as CSV."))
    return encoding


class TextEncoding:
    """The encoding of one file. Unless `name` is passed, `transcode_blocks` detects it in the first non-ASCII block.

    `name` is for messages, and `codec` decodes the file without removing a UTF-8 BOM.
    """

    def __init__(self, name: str | None) -> None:
        self._needs_detection = not name
        self._set_name(name or "ascii")

    def _set_name(self, name: str) -> None:
        try:
            "\n".encode(name)  # unlike `codecs.lookup`, this rejects codecs that are not for text
        except LookupError:
            raise ValueError(f"There is no encoding {quote_text(name)}. Pass one such as utf-8 or cp1255.") from None
        self.name = name
        self.codec = codecs.lookup(name).name.removesuffix("-sig")

    @property
    def is_unicode(self) -> bool:
        return self.codec.startswith("utf")

    @property
    def extends_ascii(self) -> bool:
        """Whether ASCII text encodes as itself, decoding can start at any line, and encoding restores the length."""
        return self.codec.startswith(_SEEKABLE_CODEC_PREFIXES)

    def count_encoded_bytes(self, content: bytes) -> int:
        """Return the size that the UTF-8 `content` had in the file. This requires `extends_ascii`."""
        return len(content if self.codec == "utf-8" or content.isascii() else content.decode().encode(self.codec))

    def _resolve_codec(self, blocks: Iterator[bytes], source: str) -> Iterator[bytes]:
        """Yield `blocks`, and set `codec` to that of each block before it is yielded."""
        for index, block in enumerate(blocks):
            resolved_blocks = [block]
            is_first = index == 0  # UTF-16 without a BOM may have only ASCII bytes
            if self._needs_detection and (is_first or not block.isascii()):
                if block.isascii():
                    sample = block[:_ASCII_SAMPLE_BYTES]
                else:
                    resolved_blocks += islice(blocks, 1)  # the only non-ASCII byte may start a character at its end
                    sample = b"".join(resolved_blocks)
                self._set_name(_detect_encoding(sample, source))
                del sample
                self._needs_detection = self.codec == "ascii"
            if is_first and self.codec in ("utf-16", "utf-32") and not block.startswith(_BYTE_ORDER_MARKS):
                self.codec += "-le"  # as in `bytes.decode`; an incremental decoder would require a BOM
            yield from resolved_blocks

    def transcode_blocks(self, blocks: Iterable[bytes], source: str, line_offset: int = 0) -> Iterator[bytes]:
        """Convert consecutive `blocks` to UTF-8. They follow `line_offset` lines of the file `source`."""
        decoder = None  # created for the first block that is not ASCII text
        content = b""
        try:
            for block in self._resolve_codec(iter(blocks), source):
                line_offset += count_line_feeds(content)
                content = b""
                has_partial_character = decoder is not None and bool(decoder.getstate()[0])
                if self.extends_ascii and not has_partial_character and block.isascii():
                    content = block
                else:
                    decoder = decoder or codecs.getincrementaldecoder(self.codec)()
                    content = decoder.decode(block).encode()
                yield content
            if decoder is not None:
                decoder.decode(b"", final=True)
        except UnicodeError as error:
            line_number = line_offset + count_line_feeds(content) + 1
            if isinstance(error, UnicodeDecodeError):
                line_number += error.object.count(b"\n", 0, error.start)
            statement = f"{source}, line {line_number}: this is not {self.name} text."
            raise ValueError(Message(statement, Remedy.SET_ENCODING, "Save the file as UTF-8.")) from None
