// A small plot of one or two series over the last minutes. Its figures are the newest, or those under the pointer.

import { element, millis, shape } from "./dom.js";

const TONES = ["first", "second"];
const LEAST_SPAN_MS = 30_000;

export class Plot {
  // Each of `series` is a name, and what gives its value from a sample and the one before.
  constructor(title, spell, series) {
    Object.assign(this, { spell, series, samples: [], pointer: null });
    this.figures = element("dl");
    this.drawing = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title });
    this.scale = element("p", "faint");
    this.card = element("section", "card plot", element("h2", "", title), this.figures, this.drawing, this.scale);
    this.drawing.onpointermove = ({ clientX }) => {
      const { left, width } = this.drawing.getBoundingClientRect();
      this.pointer = (100 * (clientX - left)) / width;
      this.show(this.samples);
    };
    this.drawing.onpointerleave = () => {
      this.pointer = null;
      this.show(this.samples);
    };
  }

  show(samples) {
    this.samples = samples;
    const times = samples.slice(1).map((sample) => sample.at);
    const span = Math.max(LEAST_SPAN_MS, (times.at(-1) ?? 0) - (times[0] ?? 0));
    const xs = times.map((time) => 100 - (100 * (times.at(-1) - time)) / span);
    const values = this.series.map(([, value]) => times.map((_, place) => value(samples[place + 1], samples[place])));
    const most = Math.max(0, ...values.flat().filter(Number.isFinite));
    const chosen = this.pointer === null ? xs.length - 1 : Math.max(0, xs.findLastIndex((x) => x <= this.pointer));

    const paths = values.flatMap((own, place) => {
      const y = (value) => 100 - (100 * Math.max(0, value)) / (most || 1);
      const points = own.flatMap((value, at) => (Number.isFinite(value) ? [[xs[at], y(value)]] : []));
      if (!points.length) return [];
      const line = `M${points.join("L")}`;
      return [
        shape("path", { class: `area ${TONES[place]}`, d: `${line}V100H${points[0][0]}Z` }),
        shape("path", { class: `line ${TONES[place]}`, d: line }),
      ];
    });
    const cursor = this.pointer === null || !xs.length ? [] : [shape("path", { class: "cursor", d: `M${xs[chosen]} 0V100` })];
    this.drawing.replaceChildren(shape("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }), ...paths, ...cursor);
    this.figures.replaceChildren(
      ...this.series.flatMap(([name], place) => [
        element("dt", "", element("i", TONES[place]), name),
        element("dd", "", Number.isFinite(values[place][chosen]) ? this.spell(values[place][chosen]) : "–"),
      ]),
    );
    const when = cursor.length ? new Date(times[chosen]).toLocaleTimeString() : `last ${millis(Math.round(span / 1e3) * 1e3)}`;
    this.scale.replaceChildren(element("span", "", when), element("span", "", `peak ${this.spell(most)}`));
  }
}
