"""The report: what it says, and how it behaves in Chromium."""

import csv
import html
import re
import shutil
from functools import cache

import numpy as np
import oracle
import pytest
from sklearn import metrics
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris

from gramfit.cli.console import FLAG_ADVICE
from gramfit.io.reader import read_table
from gramfit.preprocessing.dataset import create_dataset
from gramfit.report.html import render_report
from gramfit.report.sections import create_equation, create_verdict
from gramfit.workflow.diagnostics import compute_diagnostics
from gramfit.workflow.selection import TrainingConfig
from gramfit.workflow.training import train_and_evaluate

FIXED_PARAMETERS = {"kernel": "rbf", "C": 4.0, "gamma": 0.125}
MARKUP = "<img src=x>&amp;{{ 1 }}"
FORMULA = r"$\frac{$ it's"
LONG = "long" * 30
HEBREW = ["גובה (מטר)", "משקל"]


def create_columns(case):
    """The last column is the target."""
    rng = np.random.default_rng(0)
    a, b, c, e = rng.normal(size=(4, 150))
    if case in ("iris", "diabetes", "cancer"):
        data = {"iris": load_iris, "diabetes": load_diabetes, "cancer": load_breast_cancer}[case]()
        target = data.target if case == "diabetes" else data.target_names[data.target]
        return dict(zip(data.feature_names, data.data.T, strict=True)) | {"outcome": target}
    color = rng.choice(["red", "green"], 150)
    labels = np.array([MARKUP, FORMULA, LONG, HEBREW[0], "_数据"])
    return {
        "linear": {"a": 100 * a + 50, "b": b, "color": color, "y": 3 * a + 2 * (color == "red") + e / 10},
        "exact": {"a": a, "b": b, "twice": 2 * b, "y": a + b},
        "noise": {"a": a, "b": b, "y": np.where(e > -0.8, "yes", "no")},
        "rare": {"a": a, "b": b, "y": np.where(b > 0, "common", np.where(a + 2 * e > 1.5, "rare", "other"))},
        "outlier": {"a": a, "b": b, "y": np.where(np.arange(150) == 40, 99, a + e / 10)},
        "leak": {"a": a, "after": 3 * b + c / 100, "y": b},
        "constant": {"a": a, "y": np.full(150, 2.5)},
        "two rows": {"a": [1.5, 2.5], "y": ["no", "yes"]},
        "four rows": {"a": a[:4], "y": b[:4]},
        "many classes": {"a": a, "y": [f"class {k}" for k in a.argsort().argsort() // 10]},
        "ten classes": {"a": a, "y": [f"c{k}" for k in a.argsort().argsort() // 15]},
        "huge": {"a": a, "b": b, "y": 1e15 * np.sin(a)},
        "special characters": {
            MARKUP: a,
            FORMULA: b,
            LONG: c,
            "</title>\u202e" + LONG: labels[a.argsort().argsort() // 30],
        },
        "hebrew": {
            HEBREW[0]: np.where(e > 1.5, np.nan, a),
            HEBREW[1]: np.where(e < -1.5, np.nan, b),
            "מחיר": a + b + c,
        },
    }[case]


CONFIGS = {
    **dict.fromkeys(["linear", "exact", "outlier", "leak", "hebrew"], TrainingConfig("linear")),
    **dict.fromkeys(["iris", "constant", "two rows", "four rows"], TrainingConfig()),
    **dict.fromkeys(["noise", "rare", "special characters"], TrainingConfig(fixed_parameters=FIXED_PARAMETERS)),
    **dict.fromkeys(["cancer", "many classes", "ten classes"], TrainingConfig("linear", {"C": 1.0}, calibrate=False)),
    **dict.fromkeys(
        ["diabetes", "huge"], TrainingConfig(fixed_parameters=FIXED_PARAMETERS | {"epsilon": 0.1}, calibrate=False)
    ),
}


@pytest.fixture(scope="module")
def get_result(tmp_path_factory):
    @cache
    def train_case(case):
        path = tmp_path_factory.mktemp("table") / "table.csv"
        columns = create_columns(case)
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
        dataset = create_dataset(read_table(path), task="regression" if case == "constant" else None)
        return train_and_evaluate(dataset, CONFIGS[case], f"gramfit fit 'a  b.csv' --target {LONG}")

    return train_case


@pytest.fixture(scope="module")
def get_page(get_result):
    return cache(lambda case: render_report(get_result(case), FLAG_ADVICE))


def extract_text(document, section_id):
    section = re.search(f'<section id="{section_id}".*?</section>', document, re.DOTALL)[0]
    without_inline_tags = re.sub("</?(b|bdi|code)( .*?)?>", "", section)
    return " ".join(html.unescape(re.sub("<.*?>", " ", without_inline_tags)).split())


def test_sections_come_in_order(get_page):
    sections = ["verdict", "data", "errors", "learning", "mistakes", "columns", "model", "bounds", "command"]
    assert re.findall('<section id="(.*?)"', get_page("iris")) == sections
    assert get_page("iris").count("<svg") == 4


def test_verdict_gives_the_held_out_accuracy_and_its_baseline_without_jargon(get_result, get_page):
    errors = get_result("cancer").errors
    text = extract_text(get_page("cancer"), "verdict")
    assert f"gets outcome right for {metrics.accuracy_score(errors.truth, errors.predicted):.1%} of rows" in text
    assert f"Always answering benign would be right for {357 / 569:.1%}" in text
    for case in "cancer", "diabetes":
        assert not re.search("kernel|MSE|R²|fold|feature|margin", extract_text(get_page(case), "verdict"))


def test_regression_errors_are_in_the_targets_units(get_result, get_page):
    errors = get_result("diabetes").errors
    rmse = metrics.root_mean_squared_error(errors.truth, errors.predicted)
    assert f"typical miss of {rmse:.1f} on rows" in extract_text(get_page("diabetes"), "verdict")
    loo_rmse = re.search(r"Leave-one-out Each.*? ([\d.]+) estimate", extract_text(get_page("diabetes"), "bounds"))[1]
    assert float(loo_rmse) == pytest.approx(rmse, rel=0.05)


@pytest.mark.parametrize(
    ("case", "statuses", "phrase"),
    [
        ("diabetes", "good", "Leave out the settings that you fixed"),
        ("noise", "uncertain|poor", "does not predict y clearly better than a simple guess"),
        ("exact", "good|uncertain", "predicts y exactly"),
        ("rare", "good", "finds only .* of the rows where y is rare"),
        ("outlier", "uncertain|poor", r"The worst is at line 42, with 99 against"),
        ("leak", "uncertain", "Before you rely on it after gives the target away"),
        ("constant", "poor", "nothing to predict: y is 2.5 in every row"),
        ("two rows", "uncertain", "could not be tested"),
        ("four rows", "uncertain|poor", "Collect more rows"),
    ],
)
def test_verdict_matches_the_case(get_page, case, statuses, phrase):
    assert re.search(f'class="verdict ({statuses})"', get_page(case))
    assert re.search(phrase, extract_text(get_page(case), "verdict"))


def test_leaking_column_gets_a_caution_and_no_duplicate_next_step(get_page):
    assert "Make sure that a is known" in extract_text(get_page("linear"), "verdict")
    assert "Make sure that" not in extract_text(get_page("leak"), "verdict")


def test_printed_equation_gives_the_models_predictions(get_result, get_page):
    text = extract_text(get_page("linear"), "model").replace("−", "-")
    columns = create_columns("linear")
    terms = re.findall(r"([+-]) (\S+) × (\w+)(?:=(\w+))?", text)
    total = float(re.search(r"y = (\S+)", text)[1]) + sum(
        float(sign + size) * (columns[name] == level if level else columns[name]) for sign, size, name, level in terms
    )
    result = get_result("linear")
    assert total == pytest.approx(result.model.predict(result.dataset.features), abs=1e-4)
    assert "not unique: columns b and twice are dependent" in extract_text(get_page("exact"), "model")


def test_linear_svm_equation_is_in_the_columns_own_units(get_result):
    result = get_result("cancer")
    diagnostics = compute_diagnostics(result)
    X = load_breast_cancer().data
    intercept, terms, _ = create_equation(diagnostics)
    expected = result.model.estimator.decision_function(diagnostics.X)
    assert intercept + X @ [term.coefficient for term in terms] == pytest.approx(expected, abs=1e-8)
    [curve] = diagnostics.roc.curves
    assert (curve.label, curve.area > 0.98) == ("malignant", True)
    assert (
        diagnostics.confusion.counts == metrics.confusion_matrix(result.errors.truth, result.errors.predicted)
    ).all()


def test_columns_are_ranked_on_held_out_rows(get_result):
    informative = compute_diagnostics(get_result("linear")).importance
    noise = compute_diagnostics(get_result("noise")).importance
    assert informative.names == ("a", "color", "b")
    assert informative.error_increase[:2] == pytest.approx([9 * create_columns("exact")["a"].var(), 1], rel=0.2)
    assert not noise.is_significant.any()
    assert noise.error == get_result("noise").errors.test.error


def test_wide_sparse_table_permutes_its_most_correlated_columns(tmp_path):
    X = np.random.default_rng(0).random((300, 600)) < 0.03
    X[:, 432] = np.arange(300) % 2
    lines = (f"{int(row[432])} " + " ".join(f"{j + 1}:1" for j in np.flatnonzero(row)) for row in X)
    (tmp_path / "wide").write_text("\n".join(lines))
    diagnostics = compute_diagnostics(
        train_and_evaluate(create_dataset(read_table(tmp_path / "wide")), CONFIGS["cancer"])
    )
    assert diagnostics.importance.names[0] == "x433"
    assert len(diagnostics.importance.names) < len(diagnostics.column_names)
    assert "above all 'x433'." in create_verdict(diagnostics).summary
    equation = create_equation(diagnostics)
    assert "x433" in [term.name for term in equation.terms]
    assert equation.omitted_count == len(diagnostics.column_names) - 30


def test_advice_names_flags_only_if_the_caller_supplies_them(get_result, get_page):
    assert "Try it on newer rows, with gramfit evaluate." in extract_text(get_page("iris"), "verdict")
    assert "Try it on newer rows. The figures" in extract_text(render_report(get_result("iris"), {}), "verdict")


def test_same_result_gives_the_same_page(get_result, get_page):
    assert render_report(get_result("diabetes"), FLAG_ADVICE) == get_page("diabetes")


def test_command_line_writes_the_report_of_the_hebrew_file(run_cli, tmp_path):
    data = oracle.get_data_path("messy/knesset19_cp1255.csv")
    options = ["--target", "מצביעים", "--features", "בזב", "--model", "linear", "--report", "r.html"]
    assert run_cli("fit", data, *options).code == 0
    document = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "The model uses one column, בזב." in extract_text(document, "verdict")
    assert extract_text(document, "command").endswith("--features 'בזב' --model linear --report r.html")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=executable, args=["--disable-background-networking"])
        yield chromium.new_context(offline=True)
        chromium.close()


@pytest.fixture
def open_report(browser, get_page, tmp_path):
    """Opens a case's report. It must load nothing else, and log nothing."""
    browser_page = browser.new_page()
    events = []
    browser_page.on("console", lambda message: events.append(message.text))
    browser_page.on("pageerror", lambda error: events.append(error))
    browser_page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))

    def open_case(case):
        (tmp_path / "report.html").write_text(get_page(case), encoding="utf-8")
        browser_page.goto((tmp_path / "report.html").as_uri())
        return browser_page

    yield open_case
    assert events == [(tmp_path / "report.html").as_uri()]
    browser_page.close()


FIND_LAYOUT_ERRORS = """() => {
  const errors = [];
  const isWithin = (a, b) => a.left > b.left - 2 && a.right < b.right + 2;
  const viewport = {left: 0, right: document.documentElement.clientWidth};
  for (const element of document.querySelectorAll("main *:not(svg *)")) {
    const overflows = element.clientWidth && element.scrollWidth > element.clientWidth + 1;
    if (overflows || !isWithin(element.getBoundingClientRect(), viewport)) errors.push(element.outerHTML.slice(0, 150));
  }
  for (const text of document.querySelectorAll("svg text")) {
    const textRect = text.getBoundingClientRect();
    const frame = text.ownerSVGElement.getBoundingClientRect();
    const overflowsVertically = textRect.top < frame.top - 2 || textRect.bottom > frame.bottom + 2;
    if (overflowsVertically || !isWithin(textRect, frame)) errors.push(text.textContent);
  }
  for (const link of document.querySelectorAll("a")) if (!document.querySelector(link.hash)) errors.push(link.hash);
  const ids = [...document.querySelectorAll("[id]")].map(element => element.id);
  return errors.concat(ids.filter((id, index) => ids.indexOf(id) != index));
}"""


@pytest.mark.parametrize(
    "case", [case for case in CONFIGS if case not in ("noise", "rare", "leak", "outlier", "exact")]
)
def test_nothing_overflows_on_a_desktop_a_phone_or_paper(open_report, case):
    browser_page = open_report(case)
    for media, width in ("screen", 1280), ("screen", 720), ("screen", 320), ("print", 688):
        browser_page.emulate_media(media=media)
        browser_page.set_viewport_size({"width": width, "height": 800})
        assert browser_page.evaluate(FIND_LAYOUT_ERRORS) == [], (media, width)
    assert not re.search(r"\bnan\b|\bNone\b(?! of)|\binf\b", browser_page.inner_text("main"))


def test_user_supplied_text_stays_text(open_report):
    browser_page = open_report("special characters")
    assert browser_page.locator("img, script").count() == 0
    assert browser_page.title().startswith(r"Predicting </title>\u202elong")
    assert {MARKUP, FORMULA} < set(browser_page.locator("#columns th").all_inner_texts())
    legend = "".join(browser_page.locator("#mistakes svg text").all_text_contents())
    assert all(name in legend for name in (MARKUP[:19], FORMULA, HEBREW[0], "_数据"))
    assert browser_page.text_content("#command pre") == f"gramfit fit 'a  b.csv' --target {LONG}"


def test_right_to_left_names_keep_their_direction_and_their_order_in_a_sentence(open_report):
    browser_page = open_report("hebrew")
    browser_page.set_viewport_size({"width": 1280, "height": 800})
    positions = (
        browser_page.locator("#data li", has_text="column's mean")
        .locator("bdi")
        .evaluate_all("""names => names.map(name => {
      const getRect = index => { const range = new Range(); range.setStart(name.firstChild, index);
        range.setEnd(name.firstChild, index + 1); return range.getBoundingClientRect(); };
      const first = getRect(0);
      return [name.textContent, first.left > getRect(name.textContent.length - 1).left, [first.top, first.left]]; })""")
    )
    assert [position[:2] for position in positions] == [[name, True] for name in HEBREW]
    assert positions[0][2] < positions[1][2]
