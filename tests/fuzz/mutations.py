"""Seeded mutations of text and of model files."""

import re

import numpy as np
from model_files import iterate_json_entries, pack_model_file, unpack_model_file

TOKENS = [
    *["0", "1", "2", "3", "-1", "0.5", "1e308", "1e999", "nan", "inf", "100000", "2147483648", "1_0", "0x10", "+1"],
    *":#,;|\"'.-%$()=é٣\0\ufeff\u2028\x1c\xa0 \t\n\r",
    *["", "\n\n", "9" * 30, "9" * 5000, "x" * 5000, "," * 300],
    *["SV", "one_class", "nu_svr", "rbf", "linear", "sigmoid", "precomputed", "probA", "x", "y", "qid:1", "0:1", "1:1"],
    *["Total", "NA", "?", "true", "1,234", "1.234,5", "7%", "sep=;", "```", "--"],
    *["2024-01-31", "31/01/24", "0000-00-00", "9999-12-31", "18:00"],
]
NUMBERS = [0, 1, -1, 2, 3, 1000, 2**18, 2**31, 2**63, 10**400, 0.5, 1e150, 1e308, -1e308, 1e-320, np.nan, np.inf]
VALUES = [*NUMBERS, None, True, "", "text", "precomputed", "<U99999", [], [0], [[1, 2]], ["a", "a"], {}]


def choose_option(options, rng):
    return options[rng.integers(len(options))]


def mutate_text(text, rng):
    if rng.random() < 0.4:  # the syntax stays valid, so that extreme numbers pass the parser
        tokens = re.split(r"(-?[\d.]+)", text)
        for index in 1 + 2 * rng.integers(len(tokens) // 2, size=rng.integers(1, 4)):
            tokens[index] = str(choose_option(NUMBERS, rng))
        return "".join(tokens).encode()
    for _ in range(rng.integers(1, 4)):
        tokens = re.split(choose_option([r"([\s:,;])", r"([\s:,;])", r"(?<=\n)", ""], rng), text)
        index, other_index = rng.integers(len(tokens), size=2)
        new = choose_option(TOKENS, rng)
        old = tokens[index]
        tokens[index] = choose_option([new, new, new + old, old + new, "", old * 2, tokens[other_index]], rng)
        text = "".join(tokens[: index + 1] if rng.random() < 0.03 else tokens)
    content = text.encode()
    return content + rng.bytes(3) if rng.random() < 0.03 else content


def mutate_array(array, rng):
    with_outlier = array.copy()
    axis = rng.integers(array.ndim)
    if array.size:
        extremes = [0, -1, 1, 2, 1000, 2**31 - 1]
        if array.dtype.kind == "f":
            extremes += [1e308, -1e308, 1e-320, np.nan]
        with_outlier.flat[rng.integers(array.size)] = np.array(choose_option(extremes, rng)).astype(array.dtype)
    length = array.shape[axis]
    reshaped = [array.take(np.arange(count), axis) for count in (0, max(length - 1, 0))]
    reshaped += [np.concatenate([array, array], axis), array.T, array.ravel(), array[None], np.flip(array, axis)]
    retyped = [array.astype(dtype) for dtype in (np.float32, np.float64, np.int32, np.int64, np.uint8)]
    mutants = choose_option([[with_outlier], [with_outlier], [array * 0, -array], reshaped, retyped], rng)
    return np.ascontiguousarray(choose_option(mutants, rng))


def mutate_model_file(content, other_content, rng):
    """Alter fields and arrays, delete them, or copy them from the other file. The result has a valid checksum."""
    record, arrays = unpack_model_file(content)
    other_record, other_arrays = unpack_model_file(other_content)
    for _ in range(choose_option([1, 1, 2, 3], rng)):
        if rng.random() < 0.5:
            container, key = choose_option(list(iterate_json_entries(record)), rng)
            other_values = [other[key] for other, other_key in iterate_json_entries(other_record) if other_key == key]
            container[key] = choose_option(other_values if other_values and rng.random() < 0.3 else VALUES, rng)
        else:
            container = arrays
            key = choose_option(sorted(arrays), rng)
            other_key = choose_option(sorted(other_arrays), rng)
            if rng.random() < 0.9:
                with np.errstate(all="ignore"):
                    arrays[key] = mutate_array(arrays[key], rng)
            else:
                arrays[other_key] = other_arrays[other_key]
        if rng.random() < 0.05:
            del container[key]
        # This copies the record, so that no later mutation modifies an element of VALUES.
        record, _ = unpack_model_file(pack_model_file(record, arrays))
    return pack_model_file(record, arrays)
