"""Round trips through model files, and the rejection of damaged ones."""

import os
import pickle
import struct

import numpy as np
import pandas as pd
import pytest
from model_files import FIXTURES, pack_model_file, read_fixture_outputs, unpack_model_file
from numpy.testing import assert_array_equal
from oracle import make_noisy_plane, to_dense
from scipy import sparse
from sklearn.exceptions import NotFittedError

from gramfit import SVC, SVR, AutoSVC, ParameterError, load, save
from gramfit.kernels import Linear, Scaled

X, y, y_regression = make_noisy_plane()
y_multiclass = np.digitize(y_regression, [-1, 2])
MODEL_FACTORIES = {
    "string labels": lambda: SVC(C=np.float32(2), class_weight={"b": 2}).fit(
        X, np.array(["a", "b", "ש"], object)[y_multiclass]
    ),
    "integer labels": lambda: SVC(kernel="linear", class_weight={np.int64(1): 3}).fit(X, y_multiclass),
    "dates": lambda: SVC(kernel="sigmoid", gamma=0.1).fit(X, y_multiclass.astype("M8[D]")),
    "bytes": lambda: SVC(random_state=np.random.RandomState(0)).fit(X, np.array([b"\xff", b"a"])[y]),
    "primal weights": lambda: SVC(kernel="poly").fit(X + 100, y > 0),
    "sparse": lambda: SVR(kernel="poly", degree=2).fit(sparse.csr_array(X), y_regression),
    "no support vectors": lambda: SVR(epsilon=99).fit(X, y_regression),
}


@pytest.fixture
def path(tmp_path):
    save(SVC().fit(sparse.csr_array(X), y_multiclass), tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_a_loaded_model_is_identical(name, path):
    save(model := MODEL_FACTORIES[name](), path)
    loaded = load(path)
    assert type(loaded) is type(model)
    assert loaded.get_params() | {"random_state": None} == model.get_params() | {"random_state": None}
    assert (loaded.certificate_, vars(loaded).keys()) == (model.certificate_, vars(model).keys())
    for method in ["predict", "decision_function"] if isinstance(model, SVC) else ["predict"]:
        assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X), strict=True)
    for attribute in "support_", "support_vectors_", "dual_coef_", "intercept_", "n_iter_", "n_support_":
        assert_array_equal(to_dense(getattr(loaded, attribute)), to_dense(getattr(model, attribute)), strict=True)


def test_feature_names_are_preserved(path):
    save(SVR().fit(pd.DataFrame(X, columns=["a", "b"]), y_regression), path)
    with pytest.raises(ValueError, match="same order"):
        load(path).predict(pd.DataFrame(X, columns=["b", "a"]))


def test_the_same_fit_gives_the_same_bytes(path):
    expected = path.read_bytes()
    save(SVC().fit(sparse.csr_array(X), y_multiclass), path)
    assert path.read_bytes() == expected


def test_device_is_not_saved(path):
    expected = path.read_bytes()
    save(load(path).set_params(device="cuda:1"), path)
    assert path.read_bytes() == expected
    assert load(path).device == "cpu"


@pytest.mark.parametrize(
    ("fixture_name", "name", "saved_value", "expected"),
    [
        ("svc-radial", "C", True, 1),
        ("svc-radial", "degree", True, 1),
        ("svc-radial", "coef0", False, 0),
        ("svc-radial", "shrinking", 7, True),
        ("svc-radial", "random_state", "x", None),
        ("svc-radial", "kernel", {"kind": "Scaled", "factor": True, "kernel": {"kind": "Linear"}}, Scaled(1, Linear())),
        ("nusvc-probabilities", "random_state", -3, None),
        ("nusvc-probabilities", "probability", -3, True),
        ("svr-intervals", "intervals", 7, True),
        ("one-class", "nu", True, 1),
        ("neuron", "n_jobs", True, 1),
        ("neuron", "alpha", [True, False], [1, 0]),
        ("kernel-ridge", "fit_intercept", 7, True),
        ("nystroem-svc", "random_state", True, 1),
        ("auto-svr", "scale", 7, True),
        ("auto-svc", "C", True, 1),
        ("auto-svc", "class_weight", {"pairs": [["positive", 3]]}, {"positive": 3}),  # a label, not a parameter
    ],
)
def test_parameter_values_that_the_first_release_saved_are_loaded(fixture_name, name, saved_value, expected, tmp_path):
    [fixture_path] = [path for path in FIXTURES if path.stem == fixture_name]
    record, arrays = unpack_model_file(fixture_path.read_bytes())
    if name == "alpha":
        record["requested_alpha"] = saved_value
    elif "pairs" in record["parameters"]:
        record["parameters"]["pairs"] = list((dict(record["parameters"]["pairs"]) | {name: saved_value}).items())
    else:
        record["parameters"][name] = saved_value
    (tmp_path / "model").write_bytes(pack_model_file(record, arrays))
    model = load(tmp_path / "model")
    assert repr(getattr(model, name)) == repr(expected)
    rows, _ = read_fixture_outputs(fixture_path)
    assert_array_equal(model.predict(rows), load(fixture_path).predict(rows))
    save(model, tmp_path / "model")
    assert getattr(load(tmp_path / "model"), name) == expected


def test_a_search_with_an_invalid_parameter_is_not_saved(path):
    model = AutoSVC(kernel="linear", C=1).fit(X, y).set_params(scale="yes")
    with pytest.raises(ParameterError, match="'scale'"):
        save(model, path)


def test_every_truncation_and_every_changed_byte_is_rejected(path):
    original = path.read_bytes()
    for offset in [*range(60), *range(60, len(original), 37), len(original) - 1]:
        path.write_bytes(original[:offset])
        with pytest.raises(ValueError, match="truncated"):
            load(path)
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        with pytest.raises(ValueError, match=r"altered|not a gramfit model|newer|truncated"):
            load(path)


def test_newer_and_foreign_files_are_rejected(path):
    original = path.read_bytes()
    for content, message in [
        (original[:8] + struct.pack("<I", 99) + original[12:], "version 99.*Upgrade"),
        (original + b"\0", "altered"),
        (pickle.dumps(SVC()), "not a gramfit model"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load(path)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda record, arrays: arrays.update(coef=arrays["coef"][:, :3].copy()),
        lambda record, arrays: arrays.update(centre=np.zeros(1)),
        lambda record, arrays: arrays.update({"vectors.columns": arrays["vectors.columns"] + 5}),
        lambda record, arrays: arrays.pop("bias"),
        lambda record, arrays: record.update(feature_names="ab"),
        lambda record, arrays: record["machine"].update(total=1.0),
        lambda record, arrays: record["certificate"].update(primal="low"),
        lambda record, arrays: record.update(model="os.system"),
        lambda record, arrays: record["parameters"].update(device="cuda"),
        lambda record, arrays: record["parameters"].update(C=-1),
        lambda record, arrays: record["machine"]["kernel"].update(gamma="scale"),
    ],
)
def test_inconsistent_contents_are_rejected_despite_a_valid_checksum(path, corrupt):
    record, arrays = unpack_model_file(path.read_bytes())
    corrupt(record, arrays)
    path.write_bytes(pack_model_file(record, arrays))
    with pytest.raises(ValueError, match="does not hold a valid model"):
        load(path)


def test_failed_save_preserves_the_existing_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    expected = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    for model, error in (SVR().fit(X, y_regression), OSError), (SVR(), NotFittedError), ("text", TypeError):
        with pytest.raises(error):
            save(model, path)
    assert path.read_bytes() == expected
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs links and file modes")
def test_saving_follows_symlinks_and_preserves_permissions(path):
    path.chmod(0o600)
    path.with_name("link").symlink_to(path)
    save(SVR().fit(X, y_regression), path.with_name("link"))
    assert isinstance(load(path), SVR)
    assert path.stat().st_mode & 0o777 == 0o600
