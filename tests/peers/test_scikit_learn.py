"""scikit-learn's own tests, from the installed package, run on gramfit's estimators."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

MODULES = ["sklearn.svm.tests.test_svm", "sklearn.svm.tests.test_sparse", "sklearn.linear_model.tests.test_base"]
# The tests that fail by design. `name` stands for all cases of a test, and `name[text]` for those with that text in
# their id. docs/migration.md describes these differences for users.
DELIBERATE_DIFFERENCES = {
    "A negative weight is rejected, not treated as zero": [
        "test_negative_weights_svc_leave_just_one_label",
        "test_negative_weights_svc_leave_two_labels[label-1]",
        "test_negative_weight_equal_coeffs[label-1]",
    ],
    "Sparse input is accepted after a dense fit, as a precomputed kernel, and with positive=True": [
        "test_bad_input",
        "test_sparse_precomputed",
        "test_raises_value_error_if_positive_and_sparse",
    ],
    "X is never modified, regardless of copy_X": ["test_inplace_data_preprocessing[None]"],
    "Two forms of one kernel agree to tol, not to six decimals": [
        "test_precomputed",
        "test_svc_clone_with_callable_kernel",
    ],
    "A kernel function is called on blocks, and a result of the wrong shape is rejected in fit": [
        "test_custom_kernel_not_array_input[SVC]",
        "test_svr_errors",
    ],
    "Values that overflow the kernel are rejected before solving, with a different message": [
        "test_svc_nonfinite_params"
    ],
    "NuSVC raises ValueError if nu is so small that the optimum is w = 0": ["test_n_iter_libsvm[4-NuSVC]"],
    "A pair's value of exactly 0 gives the same vote in predict and decision_function": ["test_svc_ovr_tie_breaking"],
    "probability, probA_ and probB_ are not deprecated": [
        "test_probability_raises_futurewarning",
        "test_svc_nusvc_probA_probB_deprecated",
    ],
    "The private attributes _gamma, _n_support and _dual_coef_ do not exist": [
        "test_gamma_scale",
        "test_svc_raises_error_internal_representation",
        "test_tweak_params",
    ],
}
EXPECTED_FAILURES = [pattern for patterns in DELIBERATE_DIFFERENCES.values() for pattern in patterns]


class Outcomes(NamedTuple):
    passed_cases: list[str]
    message_by_failed_case: dict[str, str]


def matches_case(pattern, case_name):
    expected_name, _, id_fragment = pattern.removesuffix("]").partition("[")
    test_name, _, case_id = case_name.partition("[")
    return test_name == expected_name and id_fragment in case_id


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("peers")
    python_path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    options = ["-p", "substitution_plugin", "-p", "no:cacheprovider", "--tb=line", "--junit-xml=out.xml"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "--pyargs", *MODULES],
        cwd=output_directory,
        env=os.environ | {"PYTHONPATH": python_path, "SKLEARN_TESTS_GLOBAL_RANDOM_SEED": "42"},
        capture_output=True,
        text=True,
    )
    assert process.returncode in (0, 1), process.stdout + process.stderr
    outcomes = Outcomes([], {})
    for case in ElementTree.parse(output_directory / "out.xml").iter("testcase"):
        if failures := [*case.iter("failure"), *case.iter("error")]:
            outcomes.message_by_failed_case[case.get("name")] = failures[0].get("message")
        elif case.find("skipped") is None:
            outcomes.passed_cases.append(case.get("name"))
    return outcomes


def test_every_failure_is_a_deliberate_difference(outcomes):
    assert len(outcomes.passed_cases) > 150
    unexpected_failures = {
        case: message
        for case, message in outcomes.message_by_failed_case.items()
        if not any(matches_case(pattern, case) for pattern in EXPECTED_FAILURES)
    }
    assert unexpected_failures == {}


def test_every_deliberate_difference_still_fails(outcomes):
    failed_cases = outcomes.message_by_failed_case
    obsolete = [
        pattern for pattern in EXPECTED_FAILURES if not any(matches_case(pattern, case) for case in failed_cases)
    ]
    assert obsolete == []
