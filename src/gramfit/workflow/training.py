"""Training on a table in memory: a tuned model, and the error of such a model on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gramfit.assess.cross_validation import Errors, errors_by_rows
from gramfit.assess.learning_curves import LearningCurve, count_parameters, learning_curve_by_rows
from gramfit.estimators.table_model import TableModel, predict_numeric, predict_probabilities
from gramfit.exceptions import Message, Remedy, prefix_message
from gramfit.preprocessing.column_checks import detect_target_leakage
from gramfit.preprocessing.dataset import Dataset
from gramfit.preprocessing.scaling import LINEAR_POLICY
from gramfit.preprocessing.target import ClassificationTarget
from gramfit.splitting import DEFAULT_FOLD_COUNT, create_splits, find_duplicate_groups
from gramfit.tables.table import NamedTable
from gramfit.utils.formatting import format_quoted_list
from gramfit.utils.typing import Array, Floats, Indices
from gramfit.workflow.selection import (
    ModelSelectionResult,
    TrainingConfig,
    check_class_count,
    fit_dataset_encoder,
    select_model,
)


class SplitModel(NamedTuple):
    """A model that was encoded, tuned and fitted on the rows `train_indices` only."""

    model: TableModel
    train_indices: Indices
    test_indices: Indices


class StreamingInfo(NamedTuple):
    row_count: int  # of the rows that have a target
    pass_count: int


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """The result of `gramfit fit`.

    Attributes
    ----------
    dataset : Dataset
        The rows that have a target, or a sample of them if the table was streamed.
    y : ndarray of shape (len(dataset),)
        Each row's target: an index into `model.target.labels`, or a value in the table's units.
    groups : ndarray of shape (len(dataset),)
        Rows with the same value are on the same side of every split.
    config : TrainingConfig
        The configuration of the run.
    model : TableModel
        The selected hyperparameters, fitted on all rows.
    selection : ModelSelectionResult
        The selection on the first split, which gave the hyperparameters of `model`.
    errors : Errors or None
        The training, test and generalization errors. None if no row could be held out.
    split_models : sequence of SplitModel
        The models that `errors` measures. Empty if the table was streamed.
    probabilities : ndarray of shape (len(errors.tested), n_classes) or None
        The out-of-fold class probabilities, if the models are calibrated classifiers.
    cautions : sequence of str
        Sentences on what may make the errors misleading. Some are `Message` objects.
    command : str
        The command line that reproduces the run.
    streaming : StreamingInfo or None
        None unless the table was streamed.
    """

    dataset: Dataset
    y: Array
    groups: Indices
    config: TrainingConfig
    model: TableModel
    selection: ModelSelectionResult
    errors: Errors | None
    split_models: Sequence[SplitModel]
    probabilities: Floats | None
    cautions: Sequence[str]
    command: str
    streaming: StreamingInfo | None = None

    @property
    def row_count(self) -> int:
        """The number of rows that `model` was fitted on."""
        return self.streaming.row_count if self.streaming else len(self.dataset)

    @property
    def is_classification(self) -> bool:
        return isinstance(self.model.target, ClassificationTarget)

    def compute_learning_curve(
        self, sizes: Sequence[float] | Floats | None = None, repeats: int | None = None
    ) -> LearningCurve:
        """Return the learning curve of the selected hyperparameters, which are not tuned again for each size."""

        def fit_predict(train_indices: Indices, test_indices: Indices) -> tuple[Array, Array]:
            model, X_train = self.selection.refit(self.dataset.select_rows(train_indices), probability=False)
            X_test = model.encode(self.dataset.features.select_rows(test_indices))
            return predict_numeric(model, X_train), predict_numeric(model, X_test)

        return learning_curve_by_rows(
            fit_predict,
            self.y,
            classifying=self.is_classification,
            sizes=sizes,
            repeats=repeats,
            parameters=count_parameters(self.model.estimator),
            groups=self.groups,
            ordered=self.config.time_ordered,
        )


class _PreparedDataset(NamedTuple):
    """What all splits of a dataset share."""

    dataset: Dataset
    classes: ClassificationTarget | None  # None for regression
    y: Array
    groups: Indices
    linear_feature_count: int


def _prepare_dataset(dataset: Dataset) -> _PreparedDataset:
    classes = None
    if dataset.task == ClassificationTarget.task:
        classes = ClassificationTarget.fit(dataset.target)
        check_class_count(dataset, classes)
    y = classes.encode(dataset.target) if classes else dataset.target.numbers
    # Duplicates are found in unscaled features, whose hashes do not depend on the rounding of a mean.
    encoder = fit_dataset_encoder(dataset, LINEAR_POLICY)
    groups = find_duplicate_groups(encoder.encode(dataset.features)) if dataset.groups is None else dataset.groups
    return _PreparedDataset(dataset, classes, y, groups, len(encoder.feature_names))


class _SplitTrainer:
    """Encodes, tunes and fits on the training rows of each split, and records the results."""

    def __init__(self, prepared: _PreparedDataset, config: TrainingConfig) -> None:
        self._prepared = prepared
        self._config = config
        self.selections: list[ModelSelectionResult] = []
        self.split_models: list[SplitModel] = []
        self.probabilities: list[Floats] = []

    def fit_predict(self, train_indices: Indices, test_indices: Indices) -> tuple[Array, Array]:
        """Return the predictions for the training rows and for the test rows."""
        dataset = self._prepared.dataset
        selection, X_train = select_model(dataset.select_rows(train_indices), self._prepared.classes, self._config)
        model = selection.model
        self.selections.append(selection)
        self.split_models.append(SplitModel(model, train_indices, test_indices))
        train_predictions = predict_numeric(model, X_train)
        del X_train
        X_test = model.encode(dataset.features.select_rows(test_indices))
        if self._prepared.classes is None or not self._config.calibrate:
            return train_predictions, predict_numeric(model, X_test)
        probabilities = predict_probabilities(model, X_test)
        self.probabilities.append(probabilities)
        return train_predictions, probabilities.argmax(axis=1)


def _divide_time_limit(prepared: _PreparedDataset, config: TrainingConfig) -> TrainingConfig:
    """Give each split, and the final fit, an equal part of `config.max_time`."""
    if config.max_time is None:
        return config
    plan = create_splits(
        prepared.y,
        prepared.groups,
        np.ones(len(prepared.y)),
        None,
        is_classification=prepared.classes is not None,
        time_ordered=config.time_ordered,
    )
    return replace(config, max_time=config.max_time / (len(plan.splits) + 1))


def train_and_evaluate(dataset: Dataset, config: TrainingConfig | None = None, command: str = "") -> TrainingResult:
    """Tune and test on each split of `dataset`, then fit the first split's hyperparameters on all rows."""
    config = config or TrainingConfig()
    prepared = _prepare_dataset(dataset)
    cautions = list(detect_target_leakage(dataset, prepared.y))
    fit_config = config
    errors = None
    split_models: list[SplitModel] = []
    probabilities = None
    try:
        fit_config = _divide_time_limit(prepared, config)
        trainer = _SplitTrainer(prepared, fit_config)
        errors = errors_by_rows(
            trainer.fit_predict,
            prepared.y,
            classifying=prepared.classes is not None,
            groups=prepared.groups,
            ordered=config.time_ordered,
        )
    except ValueError as error:
        # If the fault is in the rows or the configuration rather than in a split, this raises it again.
        selection = select_model(dataset, prepared.classes, fit_config)[0]
        cautions.append(prefix_message("No test error could be measured.", error))
    else:
        selection = trainer.selections[0]
        split_models = trainer.split_models
        if trainer.probabilities:
            probabilities = np.vstack(trainer.probabilities)
        cautions += [*errors.notes, *create_time_order_cautions(dataset, config)]
    model = selection.refit(dataset, intervals=config.calibrate, max_time=fit_config.max_time).model
    return TrainingResult(
        dataset=dataset,
        y=prepared.y,
        groups=prepared.groups,
        config=config,
        model=replace(model, unnamed=dataset.unnamed_column_count),
        selection=selection,
        errors=errors,
        split_models=split_models,
        probabilities=probabilities,
        cautions=cautions,
        command=command,
    )


def compute_tuned_learning_curve(
    dataset: Dataset, config: TrainingConfig, sizes: Sequence[float] | None = None, repeats: int | None = None
) -> LearningCurve:
    """Return the learning curve of the whole procedure: each point is tuned on its own training rows."""
    prepared = _prepare_dataset(dataset)
    classes = prepared.classes
    is_linear = config.model_family == "linear"
    is_one_linear_function = is_linear and (classes is None or len(classes.labels) == 2)
    needs_search = not is_linear or classes is not None
    return learning_curve_by_rows(
        _SplitTrainer(prepared, replace(config, calibrate=False)).fit_predict,
        prepared.y,
        classifying=classes is not None,
        sizes=sizes,
        repeats=repeats or (DEFAULT_FOLD_COUNT if needs_search else None),
        parameters=prepared.linear_feature_count + 1 if is_one_linear_function else None,
        groups=prepared.groups,
        ordered=config.time_ordered,
    )


def create_time_order_cautions(dataset: Dataset, config: TrainingConfig) -> list[str]:
    """Return a caution if the rows have dates, but were split at random."""
    if config.time_ordered or not isinstance(dataset.features, NamedTable):
        return []
    date_names = [column.name for column in dataset.features.columns if column.format.kind == "date"]
    if not date_names:
        return []
    statement = (
        f"The rows have dates in {format_quoted_list(date_names, 3)}, and test rows were drawn from among the "
        "training rows' dates."
    )
    advice = "To see how well later dates are predicted, sort the rows by date and set time_ordered=True."
    return [Message(statement, Remedy.SET_TIME_ORDER, advice, column_names=date_names)]
