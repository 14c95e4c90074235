"""Draws the README's picture: step time against length, for autofit and for the expert. Needs matplotlib.

python scripts/benchmark.py --sections long-context
python scripts/plot.py benchmark.json docs/step_time.svg
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from bench.long_context import AUTOFIT, EXPERT, TABLE
from bench.results import Results

_ROWS = ("8192", "32768", "131072", "longest")
_LINES = {EXPERT: ("an expert, by hand", "#8a8f98"), AUTOFIT: ("autofit", "#1f6feb")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    flags = parser.parse_args()
    rows = [row for row in Results(flags.results).tables()[TABLE] if row["target"] == "h100"]
    rows = [row for row in rows if row["row"] in _ROWS and row["fits"]]

    plt.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for step, (label, colour) in _LINES.items():
        points = sorted((row["tokens"], row["estimated s"]) for row in rows if row["step"] == step)
        axes.loglog(*zip(*points), "o-", color=colour, label=label, markersize=4)
        offset, side = ((-5, 5), "right") if step == EXPERT else ((5, -11), "left")
        for point in points:
            words = f"{point[1]:.3g} s"
            if step == EXPERT and point == points[-1]:
                words = f"stops at {point[0]:,} tokens, in {words}"
            axes.annotate(words, point, offset, textcoords="offset points", ha=side, color=colour, size=9)
    lengths = sorted(row["tokens"] for row in rows if row["step"] == AUTOFIT)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.margins(0.14, 0.12)
    axes.set(xlabel="tokens", ylabel="seconds a step (estimated)")
    axes.set_title("Llama 3 8B with LoRA, compiled for one H100", size=11)
    axes.legend(frameon=False)
    figure.savefig(flags.picture)


if __name__ == "__main__":
    main()
