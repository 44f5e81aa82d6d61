"""The first lecture: least squares, and how its errors depend on the number of samples."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gramfit import assess, report
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.linear_model.rational import exact_steps
from gramfit.report.rendering import Drawing, LessonPart, Listing
from gramfit.utils.formatting import format_number, format_table


def explain_worked_example() -> Iterator[LessonPart]:
    X = [[700, 100], [680, 95], [740, 88], [640, 80]]
    y = [90, 87, 96, 70]
    feature_names = ["x1", "x2"]
    yield (
        "A neuron's output is y = w·x, and its bias is the weight of a leading column of ones. Its error ε is half the "
        "mean squared residual. That is minimal where C·w = u, with C = XᵀX and u = Xᵀy. Here are four examples, "
        "solved in fractions."
    )
    yield Listing(str(exact_steps(X, y, names=feature_names)))
    model = LinearNeuron().fit(X, y)
    error = float(model.error())
    max_gradient = np.abs(model.gradient()).max()
    min_eigenvalue = np.linalg.eigvalsh(model.hessian())[0]
    yield (
        f"In floating point, LinearNeuron finds {model.equation(feature_names, digits=4)}, with ε = "
        f"{format_number(error)}. No entry of the gradient (C·w − u)/N exceeds {max_gradient:.0e} there. The "
        f"smallest eigenvalue of the Hessian C/N is {min_eigenvalue:.2g}, which is positive, so ε is strictly convex."
    )
    yield Drawing(
        "error-surface",
        "The error over the two weights, with the bias as fitted. Its contours are narrow, but it has one minimum.",
        partial(report.plot_error_surface, model, names=feature_names),
    )


def explain_non_unique_solutions() -> Iterator[LessonPart]:
    yield "Some weights always minimise the error. They are unique only if C has an inverse, which fails in two ways."
    datasets = {
        "Too few examples": ([[1, 0, 1], [0, 1, 1]], [1, 3]),
        "Dependent columns": ([[1, 2], [2, 4], [3, 6]], [2, 3, 5]),
    }
    for title, (X, y) in datasets.items():
        model = LinearNeuron().fit(X, y)
        exact_solution = exact_steps(X, y)
        feature_names = [f"x{index + 1}" for index in range(len(X[0]))]
        shifted_weights = model.weights_ + 5 * model.null_space()[:, 0]
        yield f"{title}: X = {X} and y = {y}. {model.uniqueness(feature_names)}"
        rows = [
            ["", "bias", *feature_names, "ε"],
            ["least norm", *map(str, exact_solution.weights), str(exact_solution.error)],
            ["in decimals", *(f"{value:z.4f}" for value in (*model.weights_, model.error()))],
            ["along the null space", *(f"{value:z.4f}" for value in (*shifted_weights, model.error(shifted_weights)))],
        ]
        yield Listing(format_table(rows))
    yield Drawing(
        "trough",
        "With dependent columns, a whole line of weights has the minimum error.",
        partial(report.plot_error_surface, model, names=feature_names),
    )


def explain_errors_by_sample_count() -> Iterator[LessonPart]:
    feature_count = 5
    parameter_count = feature_count + 1
    repeat_count = 300
    rng = np.random.default_rng(0)
    distribution = assess.LinearTruth(np.ones(feature_count), bias=1.0, noise=1.0)
    yield (
        f"Draw N examples from a linear function of {feature_count} inputs with noise of variance 1, so that P = "
        f"{parameter_count}. Training error is the mean cost on those examples. Generalisation error is the expected "
        "cost on a new one, which is exact here because the distribution is known. Both are averaged over "
        f"{repeat_count} training sets."
    )
    rows = [["N", "N/P", "training", "theory", "generalisation", "theory"]]
    for sample_count in 12, 20, 60, 600:
        models = [LinearNeuron().fit(*distribution(sample_count, rng)) for _ in range(repeat_count)]
        training_error = np.mean([model.error() for model in models])
        generalization_error = np.mean([assess.generalisation_error(model, distribution).error for model in models])
        expected_training_error, expected_generalization_error = assess.expected_errors(sample_count, feature_count)
        errors = [training_error, expected_training_error, generalization_error, expected_generalization_error]
        rows.append([str(sample_count), f"{sample_count / parameter_count:.1f}", *(f"{error:.3f}" for error in errors)])
    yield Listing(format_table(rows, left_columns=()))
    yield (
        f"As N/P grows, one error rises and the other falls to the same limit, {distribution.noise**2 / 2:g}, which is "
        "half the variance of the noise. So aim for many more examples than parameters."
    )
    sample_counts = [2, 3, 4, 6, 9, 12, 20, 40, 100, 250, 600]
    curve = assess.learning_curve(LinearNeuron(), *distribution(1000, rng), sizes=sample_counts, repeats=30)
    yield Drawing(
        "errors-against-examples",
        "The same from one table. The test error peaks near N = P.",
        partial(report.plot_learning_curve, curve, per_parameter=True),
    )


LESSONS = {
    "The worked example": explain_worked_example,
    "When the solution is not unique": explain_non_unique_solutions,
    "Errors against N/P": explain_errors_by_sample_count,
}
