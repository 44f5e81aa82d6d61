"""The model file fixtures, and a reader and a writer of the container that are independent of gramfit's."""

import hashlib
import json
import struct
from pathlib import Path

import numpy as np
import polars as pl
from safetensors import numpy as safetensors

FIXTURES = sorted((Path(__file__).parent / "fixtures" / "models").glob("*.gramfit"))
HEADER_SIZE = 52


def read_fixture_outputs(path):
    """Return a fixture's test rows, and the recorded output of each method for them."""
    outputs = json.loads(path.with_suffix(".json").read_text())
    rows = outputs.pop("rows")
    return pl.DataFrame(rows) if isinstance(rows, dict) else np.array(rows), outputs


def unpack_model_file(content):
    """Return the JSON record and the other arrays."""
    arrays = safetensors.load(content[HEADER_SIZE:])
    return json.loads(arrays.pop("record.json").tobytes()), arrays


def pack_model_file(record, arrays):
    """Return the content of a file with a valid checksum."""
    body = safetensors.save(arrays | {"record.json": np.frombuffer(json.dumps(record).encode(), np.uint8)})
    return b"\x89gramfit" + struct.pack("<I32sQ", 1, hashlib.sha256(body).digest(), len(body)) + body


def iterate_json_entries(node):
    """Yield (container, key) for every entry of a record, recursively."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from iterate_json_entries(node[key])
