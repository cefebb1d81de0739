"""Draws each query's seconds on each engine, as SVG."""

import math

Times = dict[str, dict[str, float]]

COLORS = ("#0b7285", "#868e96", "#e8590c", "#c2255c")
TICKS = (0.1, 0.3, 1, 3, 10, 30, 100)
LEFT, WIDTH, TOP, ROW = 50, 660, 46, 18


def x_of(seconds: float) -> int:
    return round(LEFT + WIDTH * math.log(max(seconds, 0.05) / 0.05) / math.log(200 / 0.05))


def mark(engine: int, x: int, y: int) -> str:
    """The first engine's is filled. The others differ in shape, so that they need no color to be told apart."""
    shapes = ("m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0", "m0-6v12", "m-4-4h8v8h-8z", "m0-5l5 9h-10z")
    fill = COLORS[0] if engine == 0 else "none"
    return f'<path d="M{x} {y}{shapes[engine]}" fill="{fill}" stroke="{COLORS[engine]}" stroke-width="2"/>'


def draw(times: Times) -> str:
    """`times` goes by engine and then by query."""
    queries = list(next(iter(times.values())))
    bottom = TOP + ROW * len(queries)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for tick in TICKS:
        parts.append(f'<path d="M{x_of(tick)} {TOP - 10}V{bottom - 8}" stroke="#dee2e6"/>')
        parts.append(f'<text x="{x_of(tick)}" y="{bottom + 8}" text-anchor="middle">{tick} s</text>')
    for row, query in enumerate(queries):
        parts.append(f'<path d="M{LEFT} {TOP + ROW * row}h{WIDTH}" stroke="#f1f3f5"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{TOP + ROW * row + 4}" text-anchor="end">{query}</text>')
    for engine, (name, own) in enumerate(times.items()):
        parts.append(
            f'{mark(engine, LEFT + 160 * engine, 16)}<text x="{LEFT + 160 * engine + 12}" y="20">{name}</text>'
        )
        parts += [mark(engine, x_of(own[query]), TOP + ROW * row) for row, query in enumerate(queries) if query in own]
    size = f'viewBox="0 0 {LEFT + WIDTH + 10} {bottom + 20}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])
