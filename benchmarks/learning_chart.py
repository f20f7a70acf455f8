"""Draws the README's curve of teacher calls, as SVG."""

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 300, 56, 100, 36, 44
_COLORS = {"No learning": "#6b7280", "Jevstiller": "#b45309", "Compass": "#1d4ed8"}


def write_chart(curves, path):
    """Each curve is the number of teacher calls before each request."""
    count = len(next(iter(curves.values())))
    limit = -(-count // 1000) * 1000

    def get_x(value):
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * value / limit, 1)

    def get_y(value):
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * value / limit, 1)

    def format_text(x, y, text, anchor="start", color="#374151"):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{text}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'width="{_WIDTH}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        format_text(8, 20, "Teacher calls so far, audits included"),
        format_text(get_x(limit / 2), _HEIGHT - 8, "Requests", "middle"),
    ]
    for tick in range(0, limit + 1, limit // 4):
        parts += [
            f'<path d="M{_LEFT} {get_y(tick)}H{get_x(limit)}" stroke="#e5e7eb"/>',
            format_text(_LEFT - 6, get_y(tick) + 4, f"{tick:,}", "end"),
            format_text(get_x(tick), get_y(0) + 18, f"{tick:,}", "middle"),
        ]
    indices = np.linspace(0, count - 1, 60).astype(int)
    for name, calls in ({"No learning": np.arange(count)} | curves).items():
        points, color = " ".join(f"{get_x(i)},{get_y(calls[i])}" for i in indices), _COLORS[name]
        parts += [
            f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2"/>',
            format_text(get_x(limit) + 8, get_y(calls[-1]) + 4, name, color=color),
        ]
    path.write_text("\n".join([*parts, "</svg>\n"]))
