"""Draws a small subgraph as inline SVG, top to bottom."""

from html import escape

from fusepass.reporting.findings import Step

_ROW, _HEIGHT, _GAP, _CHARACTER = 38, 20, 12, 7.3


def draw(steps: tuple[Step, ...]) -> str:
    labels = {name: name[:24] for step in steps for name in step.inputs}
    labels |= {step.name: step.op[:24] for step in steps}
    operations = {step.name for step in steps}
    height = _heights(steps)
    if not height:
        return ""
    rows = [[n for n in labels if height[n] == h] for h in range(max(height.values()), -1, -1)]
    widths = {name: len(label) * _CHARACTER + 14 for name, label in labels.items()}
    spans = [sum(widths[name] + _GAP for name in row) for row in rows]
    total = max(spans) + 80
    centres = {}
    for index, (row, span) in enumerate(zip(rows, spans, strict=True)):
        x = (total - span + _GAP) / 2
        for name in row:
            centres[name] = (x + widths[name] / 2, index * _ROW + _HEIGHT / 2 + 2)
            x += widths[name] + _GAP
    shapes = [
        _edge(centres[name], centres[step.name], total) for step in steps for name in step.inputs
    ]
    for name, (x, y) in centres.items():
        kind = "op" if name in operations else "input"
        shapes.append(
            f'<rect class="{kind}" x="{x - widths[name] / 2:.0f}" y="{y - _HEIGHT / 2:.0f}" '
            f'width="{widths[name]:.0f}" height="{_HEIGHT}" rx="5"/>'
            f'<text x="{x:.0f}" y="{y + 4:.0f}">{escape(labels[name])}</text>'
        )
    size = f'width="{total:.0f}" height="{len(rows) * _ROW - 12}"'
    return f'<svg {size} role="img">{"".join(shapes)}</svg>'


def _heights(steps: tuple[Step, ...]) -> dict[str, int]:
    """The longest path from each node down to the result."""
    height: dict[str, int] = {}
    for step in reversed(steps):
        own = height.setdefault(step.name, 0)
        for name in step.inputs:
            height[name] = max(height.get(name, 0), own + 1)
    return height


def _edge(start: tuple[float, float], end: tuple[float, float], width: float) -> str:
    """Edges that skip rows bow outwards, around the boxes between."""
    (x1, y1), (x2, y2) = start, end
    skipped = (y2 - y1) / _ROW - 1
    bow = min(45 + 14 * skipped, 100) * (-1 if x1 + x2 <= width else 1) if skipped > 0.5 else 0
    middle = f"{(x1 + x2) / 2 + bow:.0f} {(y1 + y2) / 2:.0f}"
    return f'<path d="M{x1:.0f} {y1 + _HEIGHT / 2:.0f} Q{middle} {x2:.0f} {y2 - _HEIGHT / 2:.0f}"/>'
