import math
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from oracle import make_noisy_plane
from sklearn.base import clone

from gramfit import SVC, SVR, assess
from gramfit.assess.risk_bounds import WithheldReason
from gramfit.kernels import Polynomial


def compute_svc_risk(X, y, weights=None, **settings):
    X = np.reshape(X, (len(y), -1))
    return assess.structural_risk(SVC(**settings).fit(X, y, weights), X, y, weights)


XOR = [[-1, -1], [-1, 1], [1, -1], [1, 1]], [-1, 1, 1, -1]
HARD_MARGIN_QUADRATIC = {"kernel": Polynomial(2, coef0=1), "C": math.inf}
OVERLAP = range(6), [-1, -1, 1, -1, 1, 1]


@pytest.mark.parametrize(
    ("data", "settings", "expected"),
    [
        (XOR, HARD_MARGIN_QUADRATIC, (4, 4, 4, 4, 12)),
        (([1, 2, 4, 5, 6], [1, 1, -1, -1, 1]), HARD_MARGIN_QUADRATIC, (2, 3, 3, 3, 18700)),
        (OVERLAP, {"kernel": "linear"}, (2, 4, 4, 4, None)),
    ],
)
def test_worked_examples(data, settings, expected):
    risk = compute_svc_risk(*data, **settings)
    estimates = risk.leave_one_out, risk.support_vectors, risk.xi_alpha, risk.span, risk.radius_margin
    assert tuple(estimate.count for estimate in estimates) == pytest.approx(expected)
    kinds = ("bound", "bound") if expected[-1] else ("conditional bound", "withheld")
    assert (risk.xi_alpha.kind, risk.radius_margin.kind, risk.span.kind) == (*kinds, "estimate")


def test_radius_margin_and_vc_dimension():
    xor = compute_svc_risk(*XOR, **HARD_MARGIN_QUADRATIC)
    assert (xor.radius**2, xor.margin) == pytest.approx((6, 2**0.5))
    simplex = compute_svc_risk(np.eye(4), [1, 1, -1, -1], kernel="precomputed", C=math.inf)
    assert (simplex.radius**2, simplex.margin, simplex.vc_dimension) == pytest.approx((3 / 4, 1 / 2, 4))
    assert simplex.vapnik.kind == "withheld"


def test_counterexamples_to_unconditional_bounds():
    small_C = compute_svc_risk(*OVERLAP, kernel="linear", C=0.01)
    assert (small_C.leave_one_out.count, small_C.radius_margin.kind) == (6, "withheld")
    hard_radial = compute_svc_risk([-4, -3, -3, 0, 4], [-1, -1, -1, 1, 1], gamma=0.25, C=math.inf)
    assert hard_radial.leave_one_out.count == 2 < hard_radial.xi_alpha.count
    unstable_intercept = compute_svc_risk(
        [[0, 1], [2, 2], [1, 1], [0, 2], [3, 0]], [-1, -1, 1, 1, 1], kernel="linear", C=0.01
    )
    assert (
        unstable_intercept.xi_alpha.count,
        unstable_intercept.xi_alpha.kind,
        unstable_intercept.leave_one_out.count,
    ) == (2, "conditional bound", 5)


def test_vapnik_by_feature_count_is_a_bound_and_by_margin_an_estimate():
    X, y, _ = make_noisy_plane(1000, 9)
    model = SVC(kernel="linear").fit(X, y)
    risk = assess.structural_risk(model, X, y)
    assert (risk.vc_dimension, risk.vapnik.kind) == (10, "bound")
    assert risk.vapnik.error == pytest.approx(1 - model.score(X, y) + 0.259548, abs=1e-6)
    model = SVC(C=0.1).fit(X, y)
    risk = assess.structural_risk(model, X, y, risk=0.01)
    assert risk.vc_dimension == math.ceil((risk.radius / model.margin_) ** 2) + 1
    inside_fraction = np.mean(model.roles(X, y) == "inside")
    assert risk.vapnik.error == pytest.approx(
        inside_fraction + assess.vapnik_term(1000, risk.vc_dimension, 0.01), abs=0.005
    )
    assert risk.vapnik.kind == "estimate"
    assert "heuristic" in str(risk)


def evaluate_refit(model, X, y, weights, test):
    """Return whether a fit without the rows `test` loses any of their class pairs, and whether it misclassifies them.

    A row on the boundary loses that pair. A tied vote goes to the first class.
    """
    label = y[test][0]
    if label not in y[~test]:
        return True, True
    refit = clone(model).set_params(decision_function_shape="ovo").fit(X[~test], y[~test], weights[~test])
    if len(refit.classes_) == 2:
        is_wrong = refit.slacks(X[test][:1], [label])[0] >= 1 - 1e-7
        return is_wrong, is_wrong
    votes = np.zeros(len(refit.classes_))
    for (first, second), value in zip(
        combinations(refit.classes_, 2), refit.decision_function(X[test])[0], strict=True
    ):
        tie_break = {first: -1e-7, second: 1e-7}.get(label, 0.0)
        votes[first if value + tie_break > 0 else second] += 1
    return votes[label] < len(votes) - 1, votes.argmax() != label


def test_no_bound_is_below_brute_force_on_small_random_sets():
    rng = np.random.default_rng(0)
    kind_counts = Counter()
    multiclass_error_weight = 0.0
    for trial in range(150):
        size = rng.integers(6, 12)
        class_count = 3 if trial % 5 == 0 else 2
        y = np.append(np.arange(class_count).repeat(2), rng.integers(0, class_count, size))[:size]
        X = rng.normal(size=(size, 2)) + rng.choice([0, 2]) * y[:, None]
        source_rows = np.append(np.arange(size), rng.integers(0, size, 2 if trial % 4 == 0 else 0))
        X = X[source_rows]
        y = y[source_rows]
        random_weights = rng.uniform(0.5, 2, len(source_rows))
        weights = random_weights if trial % 3 == 0 else np.ones(len(source_rows))
        C = rng.choice([0.03, 1, 30, math.inf])
        model = SVC(C=C, kernel="rbf" if trial % 2 or math.inf == C else "linear", gamma=0.7, tol=1e-10)
        risk = assess.structural_risk(model.fit(X, y, weights), X, y, weights)
        outcomes = [evaluate_refit(model, X, y, weights, source_rows == row) for row in range(size)]
        pair_loss_weight, error_weight = np.bincount(source_rows, weights) @ np.array(outcomes, float)
        assert risk.leave_one_out.count == pytest.approx(error_weight, abs=1e-9), trial
        if class_count == 3:
            multiclass_error_weight += error_weight
        for title in "support vectors", "radius-margin", "xi-alpha":
            estimate = risk.estimates_by_title[title]
            kind_counts[title, estimate.kind] += 1
            if estimate.kind == "bound":
                assert pair_loss_weight <= estimate.count + 1e-9, (trial, title)
    assert multiclass_error_weight > 30
    assert len(kind_counts) == 7
    assert min(kind_counts.values()) >= 3


def test_span_estimate_is_close_on_many_rows():
    X, y, targets = make_noisy_plane(400, 3)
    for risk in (
        compute_svc_risk(X, y, C=3),
        compute_svc_risk(X, np.digitize(targets, [-1, 3]) ^ y, C=3),
        assess.structural_risk(SVR().fit(X, targets), X, targets),
    ):
        assert risk.span.error == pytest.approx(risk.leave_one_out.error, rel=0.25)


def test_inapplicable_estimates_are_withheld_with_a_reason():
    X, y, targets = make_noisy_plane()
    weighted = compute_svc_risk(X, y, 1.0 + y)
    multiclass = compute_svc_risk(X, np.digitize(targets, [-1, 3]))
    withheld = {
        "equal weight": weighted.vapnik,
        "one C": weighted.xi_alpha,
        "two classes": multiclass.vapnik,
        "predicts numbers": assess.structural_risk(SVR().fit(X, targets), X, targets).support_vectors,
        "semidefinite": compute_svc_risk(X, y, kernel="sigmoid").support_vectors,
        "a free support vector": compute_svc_risk(*OVERLAP, kernel="linear", C=0.01).xi_alpha,
        "two free": compute_svc_risk(*OVERLAP, kernel="linear", C=0.01).span,
        "exact=True": assess.structural_risk(SVC().fit(X, y), X, y, exact=False).leave_one_out,
    }
    special_reasons = {
        "predicts numbers": WithheldReason.CLASSIFICATION_ONLY,
        "exact=True": WithheldReason.NOT_COMPUTED,
    }
    for phrase, estimate in withheld.items():
        assert (estimate.kind, estimate.error) == ("withheld", None)
        assert phrase in estimate.note
        assert estimate.withheld_reason is special_reasons.get(phrase, WithheldReason.REQUIREMENT_NOT_MET)
    assert weighted.support_vectors.withheld_reason is None


def test_invalid_risk_is_rejected_before_the_model_is_read():
    X, y, _ = make_noisy_plane()
    with pytest.raises(ValueError, match="risk must be between 0 and 1"):
        assess.structural_risk(SVC(), X, y, risk=1)


def test_minimization_selects_the_true_degree():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    y = (X**2).sum(axis=1) + rng.normal(size=600) / 4 > 1.4
    model = SVC(kernel="poly", gamma=1, coef0=1)
    table = assess.minimise_risk(model, X, y, {"degree": [1, 2, 3, 4]})
    assert [candidate.vc_dimension for candidate in table.candidates][1:] == [6, 10, 15]
    assert table.by_risk.settings == {"degree": 2}
    assert table.by_risk.total == pytest.approx(
        assess.structural_risk(model.set_params(degree=2).fit(X, y), X, y).vapnik.error
    )
    assert (
        table.by_cross_validation.cross_validated
        == min(candidate.cross_validated for candidate in table.candidates)
        < 0.1
    )


def test_minimization_edge_cases():
    X, y, targets = make_noisy_plane()
    assert "picks nothing" in str(assess.minimise_risk(SVC(gamma=5), X, y, {"C": [100, 1000]}))
    assert "cannot separate" in assess.minimise_risk(SVC(kernel="linear"), X, y, {"C": [1, math.inf]}).notes[0]
    with pytest.raises(ValueError, match="grid is empty"):
        assess.minimise_risk(SVC(), X, y, {})
    with pytest.raises(ValueError, match="predicts numbers"):
        assess.minimise_risk(SVR(), X, targets, {"C": [1]})
