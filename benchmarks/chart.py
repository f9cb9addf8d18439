"""Draws docs/images/speed.png from the tables in docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot, ticker

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \|[^|]*\|[^|]*\| \*\*([\d.]+)x\*\* \| ([\d.]+)x", re.M)


def main() -> None:
    found = ROW.findall((DOCS / "performance.md").read_text())
    rows = [(name, float(ratio), float(target)) for name, ratio, target in found]
    names, ratios, targets = zip(*(row for row in rows if row[2] > 1))
    figure, axes = pyplot.subplots(figsize=(10, 1 + 0.25 * len(names)), layout="constrained")
    colors = ["#2a6fb0" if a >= b else "#d9822b" for a, b in zip(ratios, targets)]
    places = range(len(names))
    axes.barh(places, [ratio - 1 for ratio in ratios], 0.7, left=1, color=colors)
    axes.plot(targets, places, "k|", markersize=12, label="Target (orange bars miss it)")
    for place, ratio, target in zip(places, ratios, targets):
        axes.text(max(ratio, target) * 1.04, place, f"{ratio:.1f}x", va="center", fontsize=9)
    axes.set(xscale="log", xlim=(1, 1.4 * max(ratios)), ylim=(len(names) - 0.4, -0.6))
    axes.set_xlabel("Speed as a multiple of the fastest peer's")
    axes.set_yticks(places, names, fontsize=9)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set(major_formatter="{x:g}x", minor_formatter=ticker.NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(DOCS / "images/speed.png", dpi=90)


if __name__ == "__main__":
    main()
