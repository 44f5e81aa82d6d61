"""Passes mutated files to each reader, and uses what it returns. For a longer run, in an empty directory:

    PYTHONPATH=TESTS python -m fuzz.campaign FIRST_SEED ROUND_COUNT [READER...]

A rejection is valid if it is a ValueError that gramfit, or scikit-learn's input validation, raised explicitly.
The output is one JSON object. After a crash or a timeout, the files `input` and `case` identify the cause.
"""

import contextlib
import faulthandler
import io
import json
import re
import resource
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
from fuzz.mutations import choose_option, mutate_model_file, mutate_text
from model_files import FIXTURES, read_fixture_outputs

import gramfit
from gramfit.cli.libsvm import arguments, execute_command
from gramfit.io.reader import read_table
from gramfit.preprocessing.dataset import create_dataset
from gramfit.preprocessing.encoders import fit_encoder

TIMEOUT_SECONDS = 30  # for one input, which may have to wait for the compiler
MAX_ADDED_BYTES = 2**30  # that one input may add to the peak memory
INPUT_PATH = Path("input")
DATA = "1 1:1 2:0.5\n2 1:-1 2:1 # note\n3 qid:4 2:-2e-1\n1 1:0.25\n"
MODELS = [
    "svm_type c_svc\nkernel_type polynomial\ndegree 2\ngamma 0.5\ncoef0 1\nnr_class 3\ntotal_sv 3\nrho 0.5 -0.25 1\n"
    "label 3 1 2\nprobA -1 -2 -3\nprobB 0.5 0 -0.5\nnr_sv 1 1 1\nSV\n1 0.5 1:1 2:0.25\n-1 2 2:-1\n-0.5 -2 1:-1.5\n",
    "svm_type one_class\nkernel_type linear\nnr_class 2\ntotal_sv 2\nrho 1\nSV\n1 0:1 1:1\n0.5 0:2 2:3\n",
    "svm_type epsilon_svr\nkernel_type rbf\ngamma 2\nnr_class 2\ntotal_sv 2\nrho 1\nprobA 1\nSV\n1 1:1\n-1 2:3\n",
    "svm_type nu_svr\nkernel_type precomputed\nnr_class 2\ntotal_sv 2\nrho 1\nSV\n1 0:1\n-1 0:2\n",
]
TABLES = [
    'a,b,day,kind\n1.5,-2,2024-01-31,"x, y"\n3,4e2,2024-02-01,z\n0.25,,2023-05-17,z\n8,1,2022-12-24,"x, y"\n',
    "My data;;\n;;\nsize;share;price\nkg;;€\n1,5;7%;1.200,5\n3;12%;900\n0,25;1%;(12)\nTotal;;2.088,5\n\nSource: us\n",
    "1  2.5  18:00  yes\n2  -1   06:30  no\n4  0.1  07:15  no\n",
    "# made today\n\tname\tvalue\n0\tAnn\t1\n1\tBo\t2\n\tname\tvalue\n2\tAnn\t3\n",
]


def run_libsvm_command(command, *command_arguments):
    """Run one of LIBSVM's commands, below the layer that turns exceptions into text."""
    with contextlib.redirect_stdout(io.TextIOWrapper(output := io.BytesIO(), write_through=True)):
        execute_command(command, command_arguments)
        assert not re.search(rb"(?i):(nan|-?inf)", output.getvalue())


def encode_input_table():
    dataset = create_dataset(read_table(INPUT_PATH))
    X = fit_encoder(dataset.features).encode(dataset.features)
    assert X.shape[0] == len(dataset)
    assert np.isfinite(X.sum())


def fuzz_libsvm_data(rng):
    INPUT_PATH.write_bytes(mutate_text(DATA, rng))
    consumers = [
        encode_input_table,
        lambda: run_libsvm_command(arguments.SCALE, "-l", "0", "input"),
        lambda: run_libsvm_command(arguments.PREDICT, "input", "model", "out"),
    ]
    choose_option(consumers, rng)()


def fuzz_libsvm_model(rng):
    INPUT_PATH.write_bytes(mutate_text(choose_option(MODELS, rng), rng))
    model = gramfit.load_libsvm(INPUT_PATH)
    model.predict(np.ones((1, model.n_features_in_)))
    run_libsvm_command(arguments.PREDICT, "data", "input", "out")


def fuzz_libsvm_range(rng):
    INPUT_PATH.write_bytes(mutate_text("y\n0 1\n1 2\nx\n-1 1\n1 -1 1\n2 0 1\n", rng))
    run_libsvm_command(arguments.SCALE, "-r", "input", "data")


def fuzz_table(rng):
    INPUT_PATH.write_bytes(mutate_text(choose_option(TABLES, rng), rng))
    encode_input_table()


def fuzz_model_file(rng):
    path = choose_option(FIXTURES, rng)
    INPUT_PATH.write_bytes(mutate_model_file(path.read_bytes(), choose_option(FIXTURES, rng).read_bytes(), rng))
    model = gramfit.load(INPUT_PATH)
    rows, expected_outputs = read_fixture_outputs(path)
    # Many rows and few rows use different compiled loops.
    rows = rows[[*range(len(rows))] * choose_option([1, 8], rng)]
    for method in expected_outputs:
        assert not hasattr(model, method) or len(getattr(model, method)(rows)) == len(rows)
    gramfit.save(model, "resaved")


FUZZERS = {
    "libsvm_data": fuzz_libsvm_data,
    "libsvm_model": fuzz_libsvm_model,
    "libsvm_range": fuzz_libsvm_range,
    "table": fuzz_table,
    "model_file": fuzz_model_file,
}


def run_case(reader, seed):
    """Return "result", "rejection", or a description of the failure."""
    Path("case").write_text(f"{reader} {seed}")
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    try:
        FUZZERS[reader](np.random.default_rng(seed))
    except BaseException as error:  # a panic in a Rust library is not an Exception
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_in_gramfit = Path(gramfit.__file__).parent in Path(frame.filename).parents
        is_explicit = (is_in_gramfit or frame.filename.endswith("validation.py")) and frame.line.startswith("raise")
        if isinstance(error, ValueError) and is_explicit and len(str(error)) < 1000:
            return "rejection"
        return f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {str(error)[:200]}"
    return "result"


def get_peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_campaign(first_seed, round_count, readers):
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (6 * MAX_ADDED_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    warnings.simplefilter("ignore")
    Path("data").write_text(DATA)
    Path("model").write_text(MODELS[0])
    results = {reader: {} for reader in readers or FUZZERS}
    for reader, seeds_by_outcome in results.items():
        for seed in range(first_seed, first_seed + round_count):
            previous_peak = get_peak_bytes()
            outcome = run_case(reader, seed)
            if get_peak_bytes() - previous_peak >= MAX_ADDED_BYTES:
                outcome = "too much memory"
            seeds_by_outcome.setdefault(outcome, []).append(seed)
    print(json.dumps(results))


if __name__ == "__main__":
    run_campaign(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
