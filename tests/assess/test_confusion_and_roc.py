import numpy as np
import pytest
from oracle import make_noisy_plane
from sklearn import metrics
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB

from gramfit import SVC, LinearNeuron
from gramfit.assess import confusion, roc


@pytest.mark.parametrize("model", [SVC(), GaussianNB()])
@pytest.mark.parametrize(("first_row", "curve_classes"), [(0, [0, 1, 2]), (50, [2])])
def test_areas_and_counts_agree_with_scikit_learn(model, first_row, curve_classes):
    iris = load_iris()
    X = iris.data[first_row:, :2]
    y = iris.target[first_row:]
    model.fit(X, y)
    scores = model.decision_function(X) if isinstance(model, SVC) else model.predict_proba(X)
    scores = scores.reshape(len(y), -1)[:, -len(curve_classes) :]
    expected_areas = [metrics.roc_auc_score(y == label, scores[:, index]) for index, label in enumerate(curve_classes)]
    assert [curve.area for curve in roc(model, X, y).curves] == pytest.approx(expected_areas)
    assert (confusion(y, model.predict(X)).counts == metrics.confusion_matrix(y, model.predict(X))).all()


@pytest.mark.parametrize(
    ("y_true", "y_pred", "labels", "counts"),
    [
        (["a", "a"], ["a", "a"], ("a",), [[2]]),
        (["b", "b"], ["a", "b"], ("a", "b"), [[0, 0], [1, 1]]),
        ([0.5, 1.5, 1.5], [1.5, 1.5, 1.5], ("0.5", "1.5"), [[0, 1], [0, 2]]),
    ],
)
def test_confusion_has_every_label_of_either_argument(y_true, y_pred, labels, counts):
    result = confusion(y_true, y_pred)
    assert result.labels == labels
    assert result.counts.tolist() == counts


def test_invalid_input_is_rejected():
    X, y, targets = make_noisy_plane()
    classifier = SVC().fit(X, y)
    with pytest.raises(ValueError, match="fitted classifier"):
        roc(LinearNeuron().fit(X, targets), X, targets)
    with pytest.raises(ValueError, match="two of the model's classes"):
        roc(classifier, X, np.ones(len(y), int))
    with pytest.raises(ValueError, match="one label for each row"):
        roc(classifier, X, y[:5])
    with pytest.raises(ValueError, match="one of each"):
        confusion([1, 2], [1])
