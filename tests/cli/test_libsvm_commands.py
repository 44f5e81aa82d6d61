"""svm-train, svm-predict and svm-scale, checked against LIBSVM's own programs."""

import gzip
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from libsvm_tools import (
    C_SVC,
    CLASSIFICATION_TYPES,
    EPSILON_SVR,
    NU_SVC,
    NU_SVR,
    ONE_CLASS,
    SVM_TYPES,
    make_dataset,
    parse_named_values,
    run_libsvm,
    write_data_file,
)
from oracle import get_data_path
from sklearn.datasets import load_svmlight_file

from gramfit import SVC
from gramfit.cli.libsvm.arguments import SCALE, TRAIN, ScaleOptions, TrainOptions


@pytest.fixture
def run_command(run_cli):
    """Runs a command line, checks its exit code, and returns what it result."""

    def run_and_check(command_line, expected_code=0):
        result = run_cli(*command_line.split())
        assert result.code == expected_code, result.err
        return result

    return run_and_check


def read_model_header(path):
    lines = Path(path).read_text().partition("SV\n")[0].splitlines()
    return {key: values for key, *values in map(str.split, lines)}


def read_predictions(path, has_header=False):
    return np.loadtxt(path, skiprows=1 if has_header else 0)


@pytest.mark.parametrize(
    ("svm_type", "class_count", "flags"),
    [
        *[(svm_type, 2, "") for svm_type in SVM_TYPES],
        *[(svm_type, 2, "-t 0 -n 0.5625") for svm_type in (C_SVC, NU_SVC, EPSILON_SVR, NU_SVR)],
        *[(svm_type, 2, "-t 1 -d 2 -r 1 -g 0.5 -n 0.5625") for svm_type in SVM_TYPES],
        (C_SVC, 2, "-t 3 -g 0.0625 -r -1"),
        (C_SVC, 4, "-c 4 -h 0 -m 1"),
        (C_SVC, 4, "-t 1 -w7 3 -w-2 0.5"),
        (NU_SVC, 3, "-n 0.7"),
        (EPSILON_SVR, 2, "-p 0.5 -c 3"),
    ],
)
def test_training_output_and_model_match_libsvm(run_command, svm_type, class_count, flags):
    write_data_file("data", *make_dataset(svm_type, class_count))
    flags = f"-s {svm_type} -e 1e-7 {flags}"
    expected_values = parse_named_values(run_libsvm("svm-train", *flags.split(), "data", "libsvm.model"))
    actual_values = parse_named_values(run_command(f"svm-train {flags} data").out)
    assert [name for name, _ in actual_values] == [name for name, _ in expected_values]
    for (name, value), (_, expected) in zip(actual_values, expected_values, strict=True):
        assert name == "iter" or value == pytest.approx(expected, rel=1e-4, abs=1e-4), name
    assert list(read_model_header("data.model")) == list(read_model_header("libsvm.model"))
    assert read_model_header("data.model") | {"rho": 0} == read_model_header("libsvm.model") | {"rho": 0}
    write_data_file("test", *make_dataset(svm_type, class_count, seed=5))
    run_libsvm("svm-predict", "test", "libsvm.model", "expected")
    for model in "data.model", "libsvm.model":
        assert run_command(f"svm-predict test {model} gramfit.out").out == run_libsvm(
            "svm-predict", "test", model, "libsvm.out"
        )
        assert read_predictions("gramfit.out") == pytest.approx(read_predictions("libsvm.out"), abs=1e-11)
        assert read_predictions("gramfit.out") == pytest.approx(read_predictions("expected"), abs=1e-3)


@pytest.mark.parametrize(
    ("svm_type", "class_count"), [(C_SVC, 2), (NU_SVC, 2), (C_SVC, 4), (EPSILON_SVR, 2), (NU_SVR, 2)]
)
def test_probability_models_are_interchangeable_with_libsvm(run_command, svm_type, class_count):
    write_data_file("data", *make_dataset(svm_type, class_count, row_count=400))
    run_libsvm("svm-train", "-s", svm_type, "-b", 1, "data", "libsvm.model")
    run_command(f"svm-train -s {svm_type} -b 1 data gramfit.model")
    for model in "gramfit.model", "libsvm.model":
        for flag in 0, 1:
            result = run_command(f"svm-predict -b {flag} data {model} {model}.out")
            assert result.out == run_libsvm("svm-predict", "-b", flag, "data", model, "libsvm.out")
        if svm_type in CLASSIFICATION_TYPES:
            assert Path(f"{model}.out").read_text().split("\n")[0] == Path("libsvm.out").read_text().split("\n")[0]
        # LIBSVM couples the pairs by an iteration that stops early.
        assert read_predictions(f"{model}.out", has_header=True) == pytest.approx(
            read_predictions("libsvm.out", has_header=True), abs=5e-3
        )
    if svm_type in CLASSIFICATION_TYPES:
        assert (
            np.abs(
                read_predictions("gramfit.model.out", has_header=True)
                - read_predictions("libsvm.model.out", has_header=True)
            )[:, 1:].mean()
            < 0.03
        )
    else:
        assert float(read_model_header("gramfit.model")["probA"][0]) == pytest.approx(
            float(read_model_header("libsvm.model")["probA"][0]), rel=0.2
        )


def test_one_class_probabilities_increase_with_the_decision_value(run_command):
    write_data_file("data", *make_dataset(ONE_CLASS, row_count=400))
    run_command("svm-train -s 2 -b 1 data")
    run_command("svm-predict -b 1 data data.model out")
    label, normal, outlier = read_predictions("out", has_header=True).T
    assert Path("out").read_text().startswith("label normal outlier\n")
    assert normal + outlier == pytest.approx(1)
    assert normal[label < 0].max() <= 0.5 <= normal[label > 0].min()
    assert np.mean(normal <= 0.2) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("svm_type", SVM_TYPES)
def test_a_precomputed_kernel_is_read_by_serial_number(run_command, svm_type):
    X, y = make_dataset(svm_type, 3)
    K = np.exp(-((X[:, None] - X) ** 2).sum(axis=2) / 3)
    rows = np.column_stack([np.arange(1, len(X) + 1), K])
    train_indices = np.random.default_rng(0).permutation(len(X))[:90]
    write_data_file("data", rows[train_indices], y[train_indices], index_base=0)
    write_data_file("test", rows, y, index_base=0)
    run_libsvm("svm-train", "-s", svm_type, "-t", 4, "-e", 1e-7, "data", "libsvm.model")
    run_command(f"svm-train -s {svm_type} -t 4 -e 1e-7 data gramfit.model")
    assert read_model_header("gramfit.model") | {"rho": 0} == read_model_header("libsvm.model") | {"rho": 0}
    write_data_file("new", np.delete(rows, train_indices, 0), np.delete(y, train_indices), index_base=0)
    run_libsvm("svm-predict", "new", "libsvm.model", "expected")
    for model in "gramfit.model", "libsvm.model":
        assert run_command(f"svm-predict new {model} gramfit.out").out == run_libsvm(
            "svm-predict", "new", model, "libsvm.out"
        )
        assert read_predictions("gramfit.out") == pytest.approx(read_predictions("expected"), abs=1e-4)
    write_data_file("features", X[train_indices], y[train_indices])
    precomputed_scores = parse_named_values(run_command(f"svm-train -q -s {svm_type} -t 4 -e 1e-7 -v 90 data").out)
    radial_scores = parse_named_values(run_command(f"svm-train -q -s {svm_type} -e 1e-7 -v 90 features").out)
    assert precomputed_scores[0][1] == pytest.approx(radial_scores[0][1], rel=1e-4)
    write_data_file("short", rows[:, :20], y, index_base=0)
    assert "a value for every training row" in run_command("svm-predict short gramfit.model out", 1).err
    assert "features, line 1: with -t 4" in run_command("svm-train -s 3 -t 4 features", 1).err


@pytest.mark.parametrize(("svm_type", "class_count"), [(C_SVC, 2), (C_SVC, 3), (EPSILON_SVR, 2)])
def test_leave_one_out_is_deterministic_and_matches_libsvm(run_command, svm_type, class_count):
    write_data_file("data", *make_dataset(svm_type, class_count, row_count=40))
    result = run_command(f"svm-train -q -s {svm_type} -e 1e-9 -v 99 data")
    assert result.out == run_libsvm("svm-train", "-q", "-s", svm_type, "-e", 1e-9, "-v", 99, "data")
    assert "WARNING: # folds > # data" in result.err
    assert not Path("data.model").exists()


def test_cross_validation_keeps_duplicate_rows_in_one_fold(run_command):
    rng = np.random.default_rng(0)
    write_data_file("data", rng.normal(size=(100, 2)).repeat(3, 0), rng.integers(2, size=100).repeat(3))
    lines = run_command("svm-train -g 100 -c 10 -v 5 data").out.splitlines()
    assert sum(line.startswith("Total nSV") for line in lines) == 5
    assert 35 < float(lines[-1].split()[-1][:-1]) < 65


def test_plus_one_comes_first_and_a_single_class_still_gives_a_model(run_command):
    write_data_file("signs", [[0], [1]], [-1, 1])
    write_data_file("one", [[1], [2]], [5, 5])
    assert run_command("svm-train -q signs").out == ""
    assert read_model_header("signs.model")["label"] == ["1", "-1"]
    assert "only one class" in run_command("svm-train -b 1 one").err
    assert run_command("svm-predict -b 1 one one.model gramfit.out").out == run_libsvm(
        "svm-predict", "-b", 1, "one", "one.model", "libsvm.out"
    )
    assert Path("gramfit.out").read_text() == Path("libsvm.out").read_text()


def test_tube_containing_every_row_gives_no_support_vectors(run_command):
    write_data_file("data", [[0], [1]], [3, 3.1])
    for kernel in 0, 1, 2:
        run_command(f"svm-train -s 3 -t {kernel} -p 1 data")
        run_command("svm-predict data data.model gramfit.out")
        run_libsvm("svm-predict", "data", "data.model", "libsvm.out")
        assert read_predictions("gramfit.out") == pytest.approx(3.05)
        assert read_predictions("libsvm.out") == pytest.approx(3.05)


def test_feature_indices_are_independent_of_the_test_file(run_command):
    Path("data").write_text("1 0:5 1:7\n1 1:7\n2 0:7\n2 0:7 1:1\n")
    Path("test").write_text("1 1:7\n")
    Path("wide").write_text("1 1:7 9:2\n2 0:7 4:1\n")
    run_command("svm-train -s 3 -g 0.1 data")
    for name in "test", "wide":
        run_command(f"svm-predict {name} data.model gramfit.out")
        run_libsvm("svm-predict", name, "data.model", "libsvm.out")
        assert read_predictions("gramfit.out") == pytest.approx(read_predictions("libsvm.out"), abs=1e-12)
    run_command("svm-train test")
    run_command("svm-train -s 3 test")
    write_data_file("one_based", [[1, 2], [2, 1]], [1, 2])
    write_data_file("zero_based", [[1, 2], [2, 1]], [1, 2], index_base=0)
    run_command("svm-train one_based")
    assert "has a feature 0" in run_command("svm-predict zero_based one_based.model out").err


def test_irregular_formatting_and_compression_do_not_change_results(run_command):
    Path("clean").write_text("1 1:2 2:1\n-1\n1 1:3\n-1 2:-1\n")
    irregular = "\ufeff# c\r\n+1 qid:3 2:1 1:2.0 # note\r\n-1\r\n\r\n1.0\t1:3e0\r\n-1 2:-1\r\n\r\n".encode()
    Path("irregular").write_bytes(irregular)
    Path("compressed").write_bytes(gzip.compress(irregular))
    for name in "irregular", "compressed":
        assert run_command(f"svm-scale {name}").out == run_command("svm-scale clean").out
        assert run_command(f"svm-train {name}").out == run_command("svm-train clean").out
        assert Path(f"{name}.model").read_text() == Path("clean.model").read_text()
    Path("zeros").write_bytes(b"-1\r\n")
    assert "100% (1/1)" in run_command("svm-predict zeros clean.model out").out


@pytest.mark.parametrize("line", ["1 1:nan", "1 1:1_0", "1 1:inf", "nan 1:1", "1_0 1:1", "yes 1:1", "1 1:2 1:3", "1:2"])
def test_invalid_data_reports_its_line_and_preserves_the_outputs(run_command, line):
    write_data_file("valid", [[0], [1]], [0, 1])
    run_command("svm-train valid model")
    Path("invalid").write_text(f"0 1:1\n{line}\n")
    Path("out").write_text("previous")
    for command in "svm-train invalid out", "svm-predict invalid model out", "svm-scale -s out invalid":
        result = run_command(command, 1)
        assert (result.out, Path("out").read_text()) == ("", "previous")
        assert "invalid, line 2" in result.err


def test_fractional_and_huge_labels_are_not_merged(run_command):
    for labels in [1.2, 1.7, 2.5], [1, 2**32 + 1, 3]:
        write_data_file("data", [[1], [2], [3]], labels)
        assert "not a 32-bit integer" in run_command("svm-train data", 1).err


def test_truncated_model_writes_no_predictions(run_command):
    write_data_file("data", *make_dataset(C_SVC))
    run_command("svm-train data")
    Path("truncated").write_text("".join(Path("data.model").read_text().splitlines(keepends=True)[:-2]))
    assert "truncated" in run_command("svm-predict data truncated out", 1).err
    assert not Path("out").exists()


def test_large_offsets_keep_precision(run_command):
    write_data_file("data", 1e6 + np.array([[0.01], [0.02], [0.03], [0.04]]), [1, 1, 2, 2])
    for flags in "-g 1000 -c 10", "-t 0 -c 1e5":
        run_command(f"svm-train {flags} data")
        assert "100%" in run_command("svm-predict data data.model out").out
    run_command("svm-train -g 1000 -c 10 data")
    assert "100%" in run_libsvm("svm-predict", "data", "data.model", "out")
    Path("data").write_text(Path("data").read_text() + "1 1:0\n")
    assert len({line.split()[1] for line in run_command("svm-scale data").out.splitlines()}) == 5


@pytest.mark.parametrize("flags", ["", "-t 0", "-s 3"])
def test_scale_mismatch_is_rejected_in_both_directions(run_command, flags):
    write_data_file("raw", [[100], [110], [180], [190]], [1, 1, 2, 2])
    Path("scaled").write_text(run_command("svm-scale raw").out)
    for train_file, mismatched_file in ("scaled", "raw"), ("raw", "scaled"):
        run_command(f"svm-train {flags} {train_file} model")
        assert run_command(f"svm-predict {train_file} model out").err == ""
        assert "svm-scale -r range" in run_command(f"svm-predict {mismatched_file} model out", 1).err
        run_command(f"svm-predict --any-scale {mismatched_file} model out")


def test_distant_rows_are_outliers_to_a_one_class_model(run_command):
    write_data_file("data", np.linspace(-1, 1, 20)[:, None], [1] * 20)
    write_data_file("distant", [[50], [60]], [-1, -1])
    run_command("svm-train -s 2 data")
    result = run_command("svm-predict distant data.model out")
    assert "100%" in result.out
    assert "WARNING" in result.err


@pytest.mark.parametrize("flags", ["", "-l 0", "-l -3 -u 5 -y 0 1"])
def test_scaling_and_range_files_match_libsvm(run_command, flags):
    def assert_same_data(actual_text, expected_text):
        X, y = load_svmlight_file(io.BytesIO(actual_text.encode()))
        X_expected, y_expected = load_svmlight_file(io.BytesIO(expected_text.encode()))
        assert X.indices.tolist() == X_expected.indices.tolist()
        assert np.append(X.data, y) == pytest.approx(np.append(X_expected.data, y_expected), rel=1e-5)

    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 7)) * (rng.random((60, 7)) < 0.5)
    X[:, 1] = abs(X[:, 1])
    X[:, 2] = 4  # constant
    X[:, 3] += 100
    X[:30, 6] = 0  # absent from the training file
    write_data_file("train", X[:30], X[:30, 0])
    write_data_file("test", X[30:], X[30:, 0])
    assert_same_data(
        run_command(f"svm-scale {flags} -s gramfit.range train").out,
        run_libsvm("svm-scale", *flags.split(), "-s", "libsvm.range", "train"),
    )
    assert Path("gramfit.range").read_text() == Path("libsvm.range").read_text()
    result = run_command("svm-scale -r libsvm.range test")
    assert_same_data(result.out, run_libsvm("svm-scale", "-r", "gramfit.range", "test"))
    assert "feature index 3, 7 appeared" in result.err


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "not a range file"),
        ("y\n0 1\n", "truncated"),
        ("x\n-1 1\n1 0 25", "truncated"),
        ("x\n-1 1\n1 0\n", "line 3"),
        ("x\n1 1\n", "line 2"),
        ("x\n-1 1\n1 0 nan\n", "line 3"),
        ("x\n-1 1\n1 0 1\n1 0 2\n", "line 4"),
        ("x\n-1 1\n1 -1e308 1e308\n", "too large"),
        ("y\n0 1\n5 5\nx\n-1 1\n", "range is empty"),
    ],
)
def test_invalid_range_files_are_rejected(run_command, text, expected_message):
    write_data_file("data", [[1], [2]], [0, 1])
    Path("range").write_text(text)
    result = run_command("svm-scale -r range data", 1)
    assert expected_message in result.err
    assert result.out == ""


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("svm-train", "training_set_file"),
        ("svm-train -z 1 data", "Unknown option: -z"),
        ("svm-train data -c 10", "options first"),
        ("svm-train -c", "needs a value"),
        ("svm-train -c 0 data", "-c (cost) must be above 0"),
        ("svm-train -c 1,5 data", "'1,5'"),
        ("svm-train -s 5 data", "from 0 to 4"),
        ("svm-train -v 1 data", "2 or more"),
        ("svm-train -wx 1 data", "label after -w"),
        ("svm-train -s 1 -n 0.9 data", "specified nu is infeasible"),
        ("svm-train --device gpu data", "'gpu'"),
        ("svm-predict --device gpu data data.model out", "'gpu'"),
        ("svm-scale --device cpu data", "Unknown option: --device"),
        ("svm-train absent", "can't open file absent"),
        ("svm-train data data", "would be overwritten"),
        ("svm-train empty", "no rows"),
        ("svm-predict data data.model data.model", "would be overwritten"),
        ("svm-predict data.model data out", "not a keyword"),
        ("svm-predict -b 1 data data.model out", "does not support probability"),
        ("svm-scale -l 1 -u 0 data", "inconsistent lower/upper"),
        ("svm-scale -s a -r b data", "simultaneously"),
    ],
)
def test_errors_exit_with_status_one_and_a_message(run_command, line, expected_message):
    write_data_file("data", [[1], [2], [3], [4]], [0, 0, 0, 1])
    Path("empty").touch()
    assert "label 9 specified in weight is not found" in run_command("svm-train -w9 2 data").err
    assert expected_message in run_command(line, 1).err


def test_device_reaches_every_estimator(run_command, monkeypatch):
    calls = []

    def record_device(method):
        def call_on_cpu(estimator, *arguments):
            device = estimator.device
            calls.append((method.__name__, device))
            result = method(estimator.set_params(device="cpu"), *arguments)
            estimator.set_params(device=device)
            return result

        return call_on_cpu

    for method in SVC.fit, SVC.predict:
        monkeypatch.setattr(SVC, method.__name__, record_device(method))
    for module in "train", "predict":  # skips the check that the device is available
        monkeypatch.setattr(f"gramfit.cli.libsvm.{module}.get_backend", lambda device: None)
    write_data_file("data", *make_dataset(C_SVC))
    for command_line, expected_methods in [
        ("svm-train --device cuda:1 data", ["fit"]),
        ("svm-train --device cuda:1 -v 2 data", ["fit", "predict"] * 2),
        ("svm-predict --device cuda:1 data data.model out", ["predict"]),
    ]:
        calls.clear()
        run_command(command_line)
        assert calls == [(name, "cuda:1") for name in expected_methods]


def test_arguments_parse_to_typed_options():
    options, paths = TRAIN.parse_arguments(["-c", "inf", "-h", "0", "-w-1", "2", "-w-1", "3", "-q", "data"])
    assert options == TrainOptions(C=np.inf, shrinking=False, class_weight={-1: 6}, quiet=True)
    assert paths == [Path("data")]
    options, _ = SCALE.parse_arguments(["-y", "0", "1", "-s", "range", "data"])
    assert options == ScaleOptions(target_limits=(0, 1), save_path=Path("range"))


def test_usage_imports_no_numerical_library():
    code = "import sys; from gramfit.cli.libsvm import *; svm_train(['--help']); sys.exit('numpy' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "-wi weight" in result.stdout


def test_the_steps_of_the_libsvm_guide_give_its_accuracy(run_command):
    train_path = get_data_path("libsvm/svmguide1")
    test_path = get_data_path("libsvm/svmguide1.t.gz")
    Path("train").write_text(run_command(f"svm-scale -s range {train_path}").out)
    Path("test").write_text(run_command(f"svm-scale -r range {test_path}").out)
    run_command("svm-train -c 2 -g 2 train")
    result = run_command("svm-predict test train.model out")
    assert (result.out, result.err) == ("Accuracy = 96.875% (3875/4000) (classification)\n", "")
    assert "scaled unlike" in run_command(f"svm-predict {test_path} train.model out", 1).err
