"""From training rows to a model: the encoding, the search, and the choice between a linear and a kernel model."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn.base import clone

from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.multiclass import MAX_CLASSES
from gramfit.estimators.table_model import TableModel
from gramfit.exceptions import Message, Remedy
from gramfit.model_selection.nystroem_search import (
    DEFAULT_LANDMARK_COUNT,
    NystroemSearchConfig,
    NystroemSearchResult,
    sample_search_rows,
    tune_nystroem,
)
from gramfit.model_selection.results import SearchSummary
from gramfit.model_selection.search_space import infer_kernel
from gramfit.model_selection.svm_search import SearchConfig, tune_svm
from gramfit.preprocessing.column_encoders import ColumnEncoder, NumericColumnEncoder
from gramfit.preprocessing.dataset import Dataset
from gramfit.preprocessing.encoders import Encoder, MatrixEncoder, fit_encoder
from gramfit.preprocessing.scaling import KERNEL_POLICY, LINEAR_POLICY, EncodingPolicy, compute_mean_and_std
from gramfit.preprocessing.target import ClassificationTarget, RegressionTarget, Target
from gramfit.splitting import create_search_time_splits
from gramfit.utils.formatting import format_quoted_list, quote_text
from gramfit.utils.typing import Array, Matrix

type ModelFamily = Literal["auto", "linear", "svm", "nystroem"]

LINEAR_MODEL_REASON = "Took the linear neuron, as asked."
# Least squares costs rows × features². Above this, it is not worth trying in addition to a linear SVR.
_MAX_LINEAR_FLOPS = 1e11
_ALWAYS_ALLOWED_CLASS_COUNT = 20  # however few the rows
_SCALING_PRECISION_BITS = 24


@dataclass(frozen=True)
class TrainingConfig:
    """How to select and fit a model on any subset of a table's rows."""

    model_family: ModelFamily = "auto"
    fixed_parameters: Mapping[str, Any] = field(default_factory=dict)  # kernel hyperparameters that are not searched
    alpha: float | Literal["loo"] | None = None  # the ridge penalty
    time_ordered: bool = False
    calibrate: bool = True  # whether the model provides probabilities or intervals
    max_time: float | None = None  # seconds
    n_jobs: int | None = None
    checkpoint: str | os.PathLike[str] | None = None  # a directory from which an interrupted search resumes
    n_components: int = DEFAULT_LANDMARK_COUNT  # of a Nyström model
    device: str = "cpu"


def check_class_count(dataset: Dataset, classes: ClassificationTarget) -> None:
    """Raise ValueError if the target has one class, or too many for its rows."""
    labels = classes.labels
    subject = f"{dataset.features.source}: column {quote_text(classes.name)}"
    if len(labels) == 1:
        statement = f"{subject} has one class only, {format_quoted_list(labels)}."
        raise ValueError(Message(statement, Remedy.ADD_SECOND_CLASS, "Add rows of another class."))
    if len(labels) > min(MAX_CLASSES, max(len(dataset) / 2, _ALWAYS_ALLOWED_CLASS_COUNT)):
        statement = (
            f"{subject} has {len(labels):,} different values in {len(dataset):,} rows, such as "
            f"{format_quoted_list(labels[:3])}: too many for classes."
        )
        raise ValueError(Message(statement, Remedy.SET_REGRESSION_TASK, "Pass task='regression' if they are numbers."))


def fit_dataset_encoder(dataset: Dataset, policy: EncodingPolicy) -> Encoder:
    return fit_encoder(dataset.features, policy=policy, keep=dataset.requested_features)


def _round_column_scaling(column_encoder: ColumnEncoder) -> ColumnEncoder:
    if not (isinstance(column_encoder, NumericColumnEncoder) and column_encoder.scale):
        return column_encoder
    step = math.ldexp(1.0, math.frexp(column_encoder.scale)[1] - _SCALING_PRECISION_BITS)
    mean = step * round(column_encoder.mean / step)
    scale = step * round(column_encoder.scale / step)
    return replace(column_encoder, mean=mean, scale=scale)


def round_scaling_parameters(encoder: Encoder) -> Encoder:
    """Round means and scales, so that they do not depend on the order of summation.

    Landmarks are sampled by a hash of the scaled values, and must be the same in memory and when streaming.
    """
    if isinstance(encoder, MatrixEncoder):
        return encoder
    return replace(encoder, column_encoders=list(map(_round_column_scaling, encoder.column_encoders)))


class _EncodedDataset(NamedTuple):
    encoder: Encoder
    target: Target
    X: Matrix
    y: Array

    def fit_model(self, estimator: Any) -> TableModel:
        return TableModel(self.encoder, self.target, estimator.fit(self.X, self.y))


def _encode_dataset(
    dataset: Dataset, classes: ClassificationTarget | None, policy: EncodingPolicy, *, round_scaling: bool = False
) -> _EncodedDataset:
    """Fit the encoders on `dataset`, and apply them to it. `classes` is None for regression."""
    encoder = fit_dataset_encoder(dataset, policy)
    if round_scaling:
        encoder = round_scaling_parameters(encoder)
    target = classes or RegressionTarget.fit(dataset.target, policy)
    return _EncodedDataset(encoder, target, encoder.encode(dataset.features), target.encode(dataset.target))


class EncodedFit(NamedTuple):
    """A model and its encoded training rows, which a caller can reuse instead of encoding them again."""

    model: TableModel
    X: Matrix


@dataclass(frozen=True, eq=False)
class ModelSelectionResult:
    """A fitted model, why it was selected, and the SVM search that preceded it, if any."""

    model: TableModel
    reason: str
    search: SearchSummary | None = None
    has_rounded_scaling: bool = False

    def refit(self, dataset: Dataset, **parameters: Any) -> EncodedFit:
        """Fit the selected hyperparameters on `dataset`, overriding those `parameters` that the estimator has."""
        estimator = clone(self.model.estimator)
        parameter_names = estimator.get_params(deep=False)
        estimator.set_params(**{name: value for name, value in parameters.items() if name in parameter_names})
        classes = self.model.target if isinstance(self.model.target, ClassificationTarget) else None
        policy = LINEAR_POLICY if isinstance(estimator, LinearNeuron) else KERNEL_POLICY
        encoded = _encode_dataset(dataset, classes, policy, round_scaling=self.has_rounded_scaling)
        return EncodedFit(encoded.fit_model(estimator), encoded.X)


def select_model(
    dataset: Dataset, classes: ClassificationTarget | None, config: TrainingConfig
) -> tuple[ModelSelectionResult, Matrix]:
    """Select and fit a model, using no rows but those of `dataset`. Also return them as that model encodes them.

    `classes` is None for regression.
    """
    if config.model_family == "nystroem":
        return _select_nystroem_model(dataset, classes, config)
    if classes is None and config.model_family == "linear":
        encoded = _encode_dataset(dataset, None, LINEAR_POLICY)
        model = encoded.fit_model(LinearNeuron(alpha=config.alpha or 0.0, n_jobs=config.n_jobs))
        return ModelSelectionResult(model, LINEAR_MODEL_REASON), encoded.X

    encoded = _encode_dataset(dataset, classes, KERNEL_POLICY)
    estimator, search = tune_svm(
        encoded.X,
        encoded.y,
        _create_svm_search_config(config, len(dataset), is_classification=classes is not None),
        is_classification=classes is not None,
        groups=None if config.time_ordered else dataset.groups,
    )
    selection = ModelSelectionResult(TableModel(encoded.encoder, encoded.target, estimator), search.reason, search)
    feature_count = len(encoded.encoder.feature_names)
    is_linear_feasible = feature_count + 1 < len(dataset) and len(dataset) * feature_count**2 <= _MAX_LINEAR_FLOPS
    if classes is None and config.model_family == "auto" and not config.fixed_parameters and is_linear_feasible:
        return _compare_with_linear_model(selection, encoded.X, search, dataset, config)
    return selection, encoded.X


def _create_svm_search_config(config: TrainingConfig, row_count: int, *, is_classification: bool) -> SearchConfig:
    fixed_parameters = dict(config.fixed_parameters)
    kernel = infer_kernel(fixed_parameters, linear=config.model_family == "linear")
    if kernel is not None:
        fixed_parameters["kernel"] = kernel
    return SearchConfig(
        fixed_parameters=fixed_parameters,
        # Only the refit needs intervals, but their cost decides whether an exact fit meets `max_time`.
        calibrated=config.calibrate and (is_classification or config.max_time is not None),
        cv=create_search_time_splits(row_count) if config.time_ordered else None,
        max_time=config.max_time,
        checkpoint=config.checkpoint,
        n_jobs=config.n_jobs,
        device=config.device,
    )


def _compare_with_linear_model(
    svr_selection: ModelSelectionResult, X_svr: Matrix, search: SearchSummary, dataset: Dataset, config: TrainingConfig
) -> tuple[ModelSelectionResult, Matrix]:
    """Least squares is exact and interpretable, so it is selected unless the SVR is significantly better."""
    y = dataset.target.numbers
    svr_score = search.best_score
    is_comparable = not math.isnan(svr_score) and np.ptp(y) > 0
    is_svr_linear = search.best_params["kernel"] == "linear"
    # Leave-one-out is optimistic if a row's neighbors in time, or the rest of its group, remain in training.
    if is_comparable and not is_svr_linear and (config.time_ordered or dataset.groups is not None):
        return svr_selection, X_svr

    encoded = _encode_dataset(dataset, None, LINEAR_POLICY)
    linear_model = encoded.fit_model(LinearNeuron(n_jobs=config.n_jobs))
    if not is_comparable:
        reason = "Took the linear neuron, as the rows cannot tell models apart."
        return ModelSelectionResult(linear_model, reason, search), encoded.X

    standard_error = 0.0
    if is_svr_linear:
        cv_results = search.cv_results
        score_std = cv_results["std_test_score"][search.best_index]
        standard_error = np.nan_to_num(score_std / math.sqrt(cv_results["n_folds"][search.best_index]))
    _, target_std = compute_mean_and_std(y)
    residuals = linear_model.estimator.loo_residuals(encoded.X, y) / target_std
    linear_score = 1 - float(np.mean(residuals**2))
    if not linear_score >= svr_score - standard_error:  # also if the score is NaN
        reason = f"{svr_selection.reason} The linear neuron's leave-one-out R² is {linear_score:.4g}."
        return replace(svr_selection, reason=reason), X_svr
    relation = "no lower than" if linear_score >= svr_score else "within the noise of"
    reason = (
        f"Chose the linear neuron: its leave-one-out R² of {linear_score:.4g} is {relation} the {svr_score:.4g} that "
        "cross-validation gave the kernel machine, and it is simpler."
    )
    return ModelSelectionResult(linear_model, reason, search), encoded.X


def search_nystroem_parameters(
    dataset: Dataset, encoder: Encoder, target: Target, config: TrainingConfig, total_row_count: int
) -> NystroemSearchResult:
    """Tune on a sample of `dataset`. Return an unfitted estimator for `total_row_count` rows, and the reason."""
    sample = dataset.select_rows(sample_search_rows(len(dataset), len(encoder.feature_names), config.n_components))
    fixed_parameters = dict(config.fixed_parameters)
    if config.alpha is not None:
        fixed_parameters["alpha"] = config.alpha
    if config.model_family == "linear":
        fixed_parameters.setdefault("kernel", "linear")
    search_config = NystroemSearchConfig(
        fixed_parameters=fixed_parameters,
        n_components=config.n_components,
        time_ordered=config.time_ordered,
        calibrated=config.calibrate,
        max_time=config.max_time,
        n_jobs=config.n_jobs,
        checkpoint=config.checkpoint,
        device=config.device,
    )
    return tune_nystroem(
        encoder.encode(sample.features),
        target.encode(sample.target),
        search_config,
        is_classification=isinstance(target, ClassificationTarget),
        groups=sample.groups,
        total_row_count=total_row_count,
    )


def _select_nystroem_model(
    dataset: Dataset, classes: ClassificationTarget | None, config: TrainingConfig
) -> tuple[ModelSelectionResult, Matrix]:
    encoded = _encode_dataset(dataset, classes, KERNEL_POLICY, round_scaling=True)
    estimator, reason = search_nystroem_parameters(dataset, encoded.encoder, encoded.target, config, len(dataset))
    return ModelSelectionResult(encoded.fit_model(estimator), reason, has_rounded_scaling=True), encoded.X
