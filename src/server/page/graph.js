// Draws a flow's operators from left to right. They form a tree, whose root is the sink and comes last.

import { element, percent, rate, shape } from "./dom.js";

const HEIGHT = 92;
const GAP = 24;
const MARGIN = 4;

// Each operator's column, counted back from the sink, and its row: a source has its own, and others sit between their inputs.
function layOut(operators) {
  const places = [];
  let rows = 0;
  const visit = (number, depth) => {
    const inputs = operators[number - 1].inputs.map((input) => visit(input, depth + 1));
    const row = inputs.length ? (inputs[0] + inputs.at(-1)) / 2 : rows++;
    places[number - 1] = { depth, row };
    return row;
  };
  visit(operators.length, 0);
  return { places, rows, columns: 1 + Math.max(...places.map((place) => place.depth)) };
}

function box({ label, bound, load }, isBusiest) {
  const part = (kind) => {
    const made = element("i", kind);
    made.style.width = percent(load[kind]);
    return made;
  };
  const made = element(
    "div",
    isBusiest ? "operator busiest" : "operator",
    element("div", "label", label),
    element("div", "figures", element("span", "", rate(load.rows_per_second)), element("span", "faint", percent(load.busy))),
    element("div", "bar", part("busy"), part("backpressured")),
  );
  const times = `Busy ${percent(load.busy)} and backpressured ${percent(load.backpressured)} of the workers' time`;
  made.title = [label, times, bound && `State: ${bound}`].filter(Boolean).join("\n");
  return made;
}

export function graph({ operators, room }) {
  if (!operators.length) return element("p", "faint", "It has no operators while it is not running.");
  const { places, rows, columns } = layOut(operators);
  const width = Math.max(118, Math.min(220, (room - 2 * MARGIN - (columns - 1) * GAP) / columns));
  const corners = places.map(({ depth, row }) => ({
    x: MARGIN + (columns - 1 - depth) * (width + GAP),
    y: MARGIN + row * (HEIGHT + GAP / 2),
  }));
  const edge = (from, to) => {
    const { load } = operators[from];
    const [x, y1, y2] = [corners[from].x + width, corners[from].y + HEIGHT / 2, corners[to].y + HEIGHT / 2];
    const kind = load.backpressured > 0.1 ? "blocked" : load.rows_per_second > 0 ? "moving" : "";
    return shape("path", { class: `edge ${kind}`, d: `M${x} ${y1}C${x + GAP} ${y1} ${x} ${y2} ${x + GAP} ${y2}` });
  };
  const size = {
    width: Math.floor(2 * MARGIN + columns * (width + GAP) - GAP),
    height: 2 * MARGIN + rows * (HEIGHT + GAP / 2) - GAP / 2,
  };
  const most = Math.max(0.05, ...operators.map(({ load }) => load.busy));
  const boxes = operators.map((operator, place) => {
    const made = box(operator, operator.load.busy === most);
    const { x, y } = corners[place];
    Object.assign(made.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${HEIGHT}px` });
    return made;
  });
  const edges = operators.flatMap(({ inputs }, to) => inputs.map((input) => edge(input - 1, to)));
  const whole = element("div", "", shape("svg", size, ...edges), ...boxes);
  Object.assign(whole.style, { width: `${size.width}px`, height: `${size.height}px` });
  return whole;
}
