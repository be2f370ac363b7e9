"""Renders charts as inline SVG, so that a device needs no plotting library."""

from collections.abc import Mapping

import numpy as np
from markupsafe import Markup

from edgereid.reports.pages import TEMPLATES
from edgereid_runtime.arrays import Floats

_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 470, 50, 240


def render_histogram(title: str, x_label: str, groups: Mapping[str, Floats], threshold: float | None = None) -> str:
    """Returns an SVG histogram of up to two named groups of values, each normalized to 100%."""
    edges = np.histogram_bin_edges(np.concatenate(list(groups.values())), 40)
    step_lines = {
        name: np.repeat(100 * np.histogram(values, edges)[0] / max(1, len(values)), 2)
        for name, values in groups.items()
    }
    return render_line_chart(f"{title}, in percent", x_label, np.repeat(edges, 2)[1:-1], step_lines, threshold)


def render_line_chart(
    title: str, x_label: str, x: Floats, lines: Mapping[str, Floats], threshold: float | None = None
) -> str:
    """Returns an SVG chart of up to two named lines over `x`, with a vertical line at `threshold` if it is given."""
    y_values = np.concatenate(list(lines.values()))
    x_ticks = _compute_ticks(float(x.min()), float(x.max()))
    y_ticks = _compute_ticks(y_values.min(), max(y_values.max(), y_values.min() + 1))
    columns, rows = np.linspace(_LEFT, _RIGHT, len(x_ticks)), np.linspace(_BOTTOM, _TOP, len(y_ticks))
    paths = {}
    for name, y in lines.items():
        points = zip(np.interp(x, x_ticks, columns), np.interp(y, y_ticks, rows), strict=True)
        paths[name] = "L".join(f"{column:.1f} {row:.1f}" for column, row in points)
    svg = TEMPLATES.get_template("line_chart.svg").render(
        {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        title=title,
        x_label=x_label,
        x_ticks=zip(x_ticks, columns, strict=True),
        y_ticks=zip(y_ticks, rows, strict=True),
        paths=paths,
        threshold=threshold,
        threshold_x=np.interp(threshold or 0, x_ticks, columns),
    )
    return Markup(svg)


def _compute_ticks(low: float, high: float) -> Floats:
    """Returns about five axis ticks that cover `low` to `high`, spaced by 1, 2 or 5 times a power of ten."""
    min_step = (high - low) / 5
    steps = 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10])
    step = steps[np.argmax(steps >= min_step)]
    ticks: Floats = step * np.arange(np.floor(low / step), np.ceil(high / step) + 1) + 0.0  # converts -0 to 0
    return ticks
