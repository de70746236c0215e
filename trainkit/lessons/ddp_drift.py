"""Plots the difference between two ranks' weights."""

from collections.abc import Mapping, Sequence

from trainkit.exhibits import Curves, Line, Note
from trainkit.report import Report


def drift_curves(distances: Mapping[str, Sequence[float]] | Report | None) -> Curves | Report | Note:
    """One line for each model, red if its ranks ever differ. A report stands for what its rank 0 returned."""
    if isinstance(distances, Report):
        return drift_curves(distances.results[0]) if any(distances.results[:1]) else distances
    if distances is None:
        return Note("The run was stopped or failed, so there is nothing to draw.")
    lines = [
        Line(name.replace("_", "-"), list(range(1, len(values) + 1)), list(values), "red" if any(values) else "green")
        for name, values in distances.items()
    ]
    return Curves("Distance between the two ranks' weights", lines, "measured", x_label="step", unit="number")
