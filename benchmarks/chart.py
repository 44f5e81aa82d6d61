"""Draw docs/speed.svg from the first two tables of docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib import pyplot as plt

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
TABLE_PATTERN = re.compile(r"(?:^\| Case .*\n)(?:^\|.*\n)+", re.MULTILINE)


def parse_ratios(markdown_table):
    """Return the "Ratio" column by case name."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown_table.splitlines()]
    ratio_index = lines[0].index("Ratio")
    case_rows = lines[2:-1]  # without the header, the separator and the geometric mean
    return {row[0]: float(row[ratio_index]) for row in case_rows}


def main():
    tables = TABLE_PATTERN.findall((DOCS_DIRECTORY / "benchmarks.md").read_text("utf-8"))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "gramfit", "axes.spines.top": False}
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for ax, method, table in zip(axes, ["Fit", "Predict"], tables[:2], strict=True):
        ratios = parse_ratios(table)
        bars = ax.barh(list(reversed(ratios)), list(reversed(ratios.values())), color="#0072b2")
        ax.bar_label(bars, fmt="%.1f×", padding=3)
        ax.set(title=f"{method}: times faster than the fastest peer", xmargin=0.12, xticks=[])
        ax.spines[["right", "bottom"]].set_visible(False)
    figure.savefig(DOCS_DIRECTORY / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
