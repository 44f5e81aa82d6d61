"""Errors stay unbiased when the estimator tunes its own hyperparameters."""

import numpy as np
import pytest
from oracle import make_noisy_plane

from gramfit import AutoSVC, AutoSVR, assess


def test_pure_noise_scores_as_chance_after_tuning():
    rng = np.random.default_rng(0)
    best_search_scores = []
    results = []
    for _ in range(12):
        X = rng.normal(size=(60, 5))
        y = rng.permutation(60) % 2
        results.append(assess.errors(AutoSVC(), X, y))
        best_search_scores.append(np.nanmax(AutoSVC().fit(X, y).cv_results_["mean_test_score"]))
    assert np.mean(best_search_scores) > 0.56  # the selection bias of a search
    assert np.mean([result.test.score for result in results]) == pytest.approx(0.5, abs=0.05)
    assert not any(result.beats_baseline for result in results)


def test_noisy_target_with_duplicate_rows_is_not_explained():
    X, _, targets = make_noisy_plane()
    result = assess.errors(AutoSVR(), np.tile(X, (3, 1)), np.tile(np.roll(targets, 9), 3))
    assert result.test.score < 0.05
    assert not result.beats_baseline


@pytest.mark.parametrize("estimator", [AutoSVC(), AutoSVR()])
def test_test_rows_do_not_affect_the_model(estimator):
    X, y, targets = make_noisy_plane()
    target = y if isinstance(estimator, AutoSVC) else targets
    split = [(np.arange(40), np.arange(40, 60))]
    original = assess.errors(estimator, X, target, cv=split)
    X[50:] = 1e3 * X[50:] + 1e6
    target[40:] = 1 - target[40:]
    corrupted = assess.errors(estimator, X, target, cv=split)
    assert corrupted.training == original.training
    assert np.array_equal(corrupted.predicted[:10], original.predicted[:10])


def test_units_and_offsets_do_not_change_the_score():
    X, y, targets = make_noisy_plane()
    assert min(assess.errors(AutoSVR(), X, scale * targets).test.score for scale in (1e-3, 1e5)) > 0.97
    assert assess.errors(AutoSVC(), X + np.array([1e3, 0]), y).test.score > 0.78


def test_structural_risk_undoes_the_scaling_and_notes_the_tuning():
    X, y, targets = make_noisy_plane()
    result = assess.leave_one_out(AutoSVR().fit(X, 1e4 * targets), X, 1e4 * targets)
    assert 0.07e4 < np.sqrt(2 * result.error) < 0.15e4  # the noise is 0.1e4
    risk = assess.structural_risk(AutoSVC().fit(X + 1e3, y), X + 1e3, y)
    assert risk.leave_one_out.error < 0.25
    assert "chosen on these same rows" in risk.notes[0]
