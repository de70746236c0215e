"""The picture of ranks drifting apart."""

from collections.abc import Mapping, Sequence

from trainkit.exhibits import Curves, Line


def drift_curves(distances: Mapping[str, Sequence[float]]) -> Curves:
    """One line for each model, red if its ranks ever differ."""
    lines = [
        Line(name.replace("_", "-"), list(range(1, len(values) + 1)), list(values), "red" if any(values) else "green")
        for name, values in distances.items()
    ]
    return Curves("Distance between the two ranks' weights", lines, "measured", x_label="step", unit="number")
