"""The workflow behind `gramfit fit`, `TableModel` and `unwrap_estimator`, called from Python."""

import numpy as np
import pandas as pd
import pytest
from cli.helpers import X_RAW, X, y, y_regression
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import gramfit
from gramfit.estimators.table_model import unwrap_estimator
from gramfit.exceptions import Remedy, get_message
from gramfit.preprocessing.dataset import create_dataset
from gramfit.preprocessing.encoders import TableEncoder
from gramfit.tables.conversion import convert_frame
from gramfit.workflow import training
from gramfit.workflow.selection import TrainingConfig
from gramfit.workflow.training import train_and_evaluate

FIXED_PARAMETERS = {"kernel": "rbf", "C": 1.0, "gamma": 0.5}


def create_test_dataset(target):
    return create_dataset(convert_frame(pd.DataFrame({"a": X_RAW[:, 0], "b": X_RAW[:, 1], "target": target})))


def test_encoding_and_tuning_exclude_test_rows(monkeypatch):
    select_model = training.select_model
    training_targets = []

    def record_and_select(dataset, *arguments):
        training_targets.append(set(dataset.target.numbers))
        return select_model(dataset, *arguments)

    monkeypatch.setattr(training, "select_model", record_and_select)
    result = train_and_evaluate(create_test_dataset(y_regression), TrainingConfig("svm", {"kernel": "linear"}))
    assert [len(targets) for targets in training_targets] == [240] * 5
    for targets, test_targets in zip(training_targets, np.split(result.errors.truth, 5), strict=True):
        assert targets.isdisjoint(test_targets)
    model, train_indices, _ = result.split_models[0]
    assert model.encoder.scaling.shift == pytest.approx(X_RAW[train_indices].mean(axis=0), rel=1e-12)


def test_each_split_encodes_its_rows_once(monkeypatch):
    encode = TableEncoder.encode
    row_counts = []

    def record_and_encode(encoder, table):
        row_counts.append(len(table))
        return encode(encoder, table)

    monkeypatch.setattr(TableEncoder, "encode", record_and_encode)
    result = train_and_evaluate(create_test_dataset(y), TrainingConfig(fixed_parameters=FIXED_PARAMETERS))
    split_row_counts = [len(indices) for _, *split in result.split_models for indices in split]
    assert row_counts == [300, *split_row_counts, 300]  # the first finds duplicates, and the last is the final fit


def test_python_errors_name_parameters_and_not_flags():
    config = TrainingConfig(fixed_parameters=FIXED_PARAMETERS, calibrate=False)
    classifier = train_and_evaluate(create_test_dataset(y), config).model
    regressor = train_and_evaluate(create_test_dataset(y_regression), config).model
    for predict, parameter, remedy in [
        (classifier.predict_proba, "probability=True", Remedy.FIT_WITH_PROBABILITIES),
        (regressor.predict_interval, "intervals=True", Remedy.FIT_WITH_INTERVALS),
    ]:
        with pytest.raises(ValueError, match=parameter) as error_info:
            predict(X_RAW)
        assert "--" not in str(error_info.value)
        assert get_message(error_info.value).remedy is remedy


@pytest.mark.parametrize("wrapper", ["none", "pipeline", "search", "auto", "auto in pipeline", "table model"])
def test_unwrapped_estimator_reproduces_predictions(wrapper):
    targets = 1000 + 50 * y_regression
    pipeline = Pipeline([("scale", StandardScaler()), ("skip", "passthrough"), ("svr", gramfit.SVR())])
    auto = gramfit.AutoSVR(epsilon=0.1, **FIXED_PARAMETERS)
    if wrapper == "table model":
        model = train_and_evaluate(create_test_dataset(targets), TrainingConfig("svm", FIXED_PARAMETERS)).model
    else:
        model = {
            "none": gramfit.SVR(),
            "pipeline": pipeline,
            "search": GridSearchCV(pipeline, {"svr__C": [1, 10]}, cv=2),
            "auto": auto,
            "auto in pipeline": Pipeline([("scale", StandardScaler()), ("auto", auto)]),
        }[wrapper].fit(X_RAW, targets)
    unwrapped = unwrap_estimator(model)
    assert type(unwrapped.estimator) is gramfit.SVR
    assert unwrapped.is_tuned == (wrapper not in ("none", "pipeline"))
    predictions = unwrapped.target_transform.invert(unwrapped.estimator.predict(unwrapped.encode(X_RAW)))
    np.testing.assert_array_equal(predictions, model.predict(X_RAW))


def test_unwrapped_table_model_has_class_labels():
    dataset = create_test_dataset(np.array(["no", "yes"])[y])
    model = train_and_evaluate(dataset, TrainingConfig(fixed_parameters=FIXED_PARAMETERS, calibrate=False)).model
    assert unwrap_estimator(model).class_labels.tolist() == ["no", "yes"]
    assert unwrap_estimator(gramfit.SVC().fit(X, y)).class_labels is None


@pytest.mark.parametrize("name", ["SVC", "AutoSVC"])
def test_unwrapping_an_unfitted_estimator_raises(name):
    with pytest.raises(NotFittedError):
        unwrap_estimator(getattr(gramfit, name)())
