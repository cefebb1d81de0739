// Builds elements and spells numbers. All text goes in as text nodes, so no name or value is ever read as HTML.

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child != null));
  return made;
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const shown = new WeakMap();

// Fills `parent` from `data` unless that is unchanged, which keeps a selection and a scroll position.
export function fill(parent, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(parent) === key) return;
  shown.set(parent, key);
  parent.replaceChildren(...[build(data)].flat(2));
}

export const terms = (pairs) => pairs.map(([term, value]) => [element("dt", "", term), element("dd", "", value)]);

// A sentence, with what it has between backticks as code.
export const prose = (text) => text.split("`").map((part, place) => (place % 2 ? element("code", "", part) : part));

// A number as the server wrote it, which JavaScript's own would round.
export class Exact {
  constructor(text) {
    this.text = text;
  }
}

function spelled(value) {
  if (value instanceof Exact) return value.text;
  if (Array.isArray(value)) return `[${value.map(spelled).join(", ")}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, part]) => `${JSON.stringify(key)}: ${spelled(part)}`).join(", ")}}`;
}

export function table(names, rows) {
  const isNumber = (value) => typeof value === "number" || value instanceof Exact;
  const kinds = names.map((_, place) => (rows.some((row) => isNumber(row[place])) ? "number" : ""));
  const cell = (value, place) =>
    value === null
      ? element("td", `null ${kinds[place]}`, "NULL")
      : element("td", kinds[place], typeof value === "string" ? value : spelled(value));
  const head = element("tr", "", ...names.map((name, place) => element("th", kinds[place], name)));
  const body = rows.map((row) => element("tr", "", ...row.map(cell)));
  return element("table", "", element("thead", "", head), element("tbody", "", ...body));
}

function scaled(value, units) {
  const [size, unit] = units.findLast(([size]) => Math.abs(value) >= size * 0.9995) ?? units[0];
  const number = value / size;
  return Number(number.toPrecision(Math.abs(number) < 1 ? 1 : Math.abs(number) < 1000 ? 3 : 4)) + unit;
}

export const count = (value) => scaled(value, [[1, ""], [1e3, "k"], [1e6, "M"], [1e9, "G"]]);
export const rate = (value) => `${count(value)}/s`;
export const bytes = (value) => scaled(value, ["B", "KiB", "MiB", "GiB", "TiB"].map((unit, power) => [1024 ** power, ` ${unit}`]));
export const millis = (value) => scaled(value, [[1, " ms"], [1e3, " s"], [6e4, " min"], [36e5, " h"], [864e5, " d"], [315576e5, " y"]]);
export const percent = (part) => `${Math.round(100 * part)}%`;
