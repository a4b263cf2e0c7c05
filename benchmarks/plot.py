"""Draws docs/performance.svg from the table in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

_PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
_COLOURS = {
    "rollout-engine": "#0b6bcb",
    "The faster vLLM": "#e8912d",
    "vLLM invariant": "#b3541e",
    "Floor": "#9aa3ad",
}


def read_table(page: str) -> dict[str, dict[str, list[float]]]:
    """Seconds by model and workload, in the order of `_COLOURS`, wherever vLLM was run."""
    models: dict[str, dict[str, list[float]]] = {}
    for model, workload, cells in re.findall(r"^\| (qwen\S+) \| `(\w+)` \|(.*)\|$", page, re.M):
        ours, older, newer, *rest = (float(cell.strip(" *") or "nan") for cell in cells.split("|"))
        if not np.isnan(faster := float(np.fmin(older, newer))):
            models.setdefault(model, {})[workload] = [ours, faster, *rest]
    return models


def main() -> None:
    models = read_table(_PAGE.read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    figure, panels = plt.subplots(1, len(models), figsize=(18, 3.6), layout="constrained")
    for panel, (model, workloads) in zip(panels, models.items(), strict=True):
        seconds, places = np.array(list(workloads.values())), np.arange(len(workloads))
        for nth, (system, colour) in enumerate(_COLOURS.items()):
            relative = seconds[:, nth] / seconds[:, 1]
            bars = panel.bar(places + (nth - 1.5) * 0.22, relative, 0.2, color=colour, label=system)
            panel.bar_label(bars, [f"{each:.3g}" for each in seconds[:, nth]], fontsize=6)
        panel.set(title=model, xticks=places, xticklabels=list(workloads), ylim=(0, 1.5))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Time relative to the faster vLLM (labels: seconds)")
    panels[0].legend(frameon=False, loc="upper left", ncols=2)
    figure.savefig(_PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
