// Asks the server for its status every second and shows it, and runs the SQL box.

import { Exact, bytes, count, element, fill, millis, prose, rate, table, terms } from "./dom.js";
import { graph } from "./graph.js";
import { Plot } from "./plot.js";

const POLL_MS = 1000;
const MAX_ROWS = 1000;
const EXAMPLE = `CREATE TABLE readings (sensor INT, reading DOUBLE, ts AS CURRENT_TIMESTAMP, WATERMARK FOR ts AS ts) WITH (
  'connector' = 'datagen', 'rows-per-second' = '1000', 'fields.sensor.min' = '1', 'fields.sensor.max' = '5');
CREATE MATERIALIZED VIEW per_sensor AS SELECT window_end, sensor, COUNT(*) AS n
  FROM TUMBLE(TABLE readings, DESCRIPTOR(ts), INTERVAL '10' SECOND) GROUP BY window_start, window_end, sensor;`;

const byId = (id) => document.getElementById(id);
const perSecond = (name) => (now, before) => (1000 * (now[name] - before[name])) / (now.at - before.at);
const plots = [
  new Plot("Throughput", rate, [["rows in", perSecond("rows_in")], ["rows out", perSecond("rows_out")]]),
  new Plot("Lag", millis, [["watermark", (now) => now.watermark_lag_ms], ["unread input", (now) => now.behind_ms]]),
  new Plot("Checkpoints", millis, [["duration", (now) => now.checkpoint_ms]]),
  new Plot("State", bytes, [["in memory", (now) => now.memory_bytes], ["on disk", (now) => now.disk_bytes]]),
];

function request(path, options = {}) {
  const password = sessionStorage.getItem("password");
  const headers = { "Content-Type": "application/json", ...(password && { Authorization: `Bearer ${password}` }) };
  return fetch(path, { ...options, headers });
}

function showList(id, rows, names) {
  byId(id).hidden = !rows.length;
  const cells = rows.map((row) => names.map((name) => row[name]));
  fill(byId(id).lastElementChild, cells, () => table(names.map((name) => name.replace("_", " ")), cells));
}

function finding({ topic, severity, text, advice }) {
  const words = element("div", "", element("p", "", ...prose(text)), advice && element("p", "advice", ...prose(advice)));
  return element("li", severity, element("i", "dot"), element("span", "faint", topic), words);
}

function showFlow(flow) {
  byId("name").textContent = flow.name;
  Object.assign(byId("state"), { textContent: flow.state, className: flow.state });
  const totals = { "rows in": flow.rows_in, "rows out": flow.rows_out, rejected: flow.rejected, restarts: flow.restarts };
  fill(byId("totals"), Object.entries(totals).map(([name, total]) => [name, count(total)]), terms);
  fill(byId("graph"), { operators: flow.operators, room: byId("graph").clientWidth }, graph);
  plots.forEach((plot) => plot.show(flow.samples));
  fill(byId("findings"), flow.findings, (findings) => findings.map(finding));
  const partitionsOf = (node) => flow.assignment.flatMap((own, partition) => (own === node ? [partition] : []));
  const nodes = [...new Set(flow.assignment)].sort((a, b) => a - b);
  showList("assignment", nodes.map((node) => ({ node: node || null, partitions: partitionsOf(node).join(", ") })), ["node", "partitions"]);
  showList("rejects", flow.rejected_rows, ["source", "position", "reason", "detail", "raw"]);
}

// The links stay while only their rates change, so that a click or the focus is not lost.
function showLinks(flows, chosen) {
  const link = ([id, name, tone]) => {
    const made = element("a", tone, element("i", "dot"), element("b", "", name), element("span", "faint"));
    if (id === chosen?.id) made.setAttribute("aria-current", "page");
    return Object.assign(made, { href: `#${id}`, title: name });
  };
  const tone = (flow) => (flow.state === "running" && flow.has_warning ? "warning" : flow.state);
  fill(byId("flows"), [flows.map((flow) => [flow.id, flow.name, tone(flow)]), chosen?.id], ([all]) => all.map(link));
  flows.forEach((flow, place) => {
    byId("flows").children[place].lastChild.textContent = flow.state === "running" ? rate(flow.rows_per_second) : flow.state;
  });
}

function show(status) {
  byId("version").textContent = status.version;
  showLinks(status.flows, status.chosen);
  const memory = `${bytes(status.memory_used)} of ${bytes(status.memory_budget)}`;
  const node = status.node ? [["Node", status.node]] : [];
  fill(byId("engine"), [...node, ["Workers", status.workers], ["Memory", memory], ["Stored", bytes(status.store_bytes)]], terms);
  byId("empty").hidden = status.flows.length > 0;
  byId("flow").hidden = !status.chosen;
  if (status.chosen) showFlow(status.chosen);
  showList("nodes", status.nodes, ["node", "address", "workers", "release", "partitions"]);
  showList("indexes", status.indexes, ["name", "table_name", "state", "indexed", "included", "row_count", "files", "bytes", "progress"]);
  showList("index-log", status.index_log, ["written_at", "name", "id", "action", "state"]);
}

function complain(message) {
  Object.assign(byId("trouble"), { textContent: message, hidden: !message });
  document.body.classList.toggle("stale", Boolean(message));
}

let asked = 0;

async function refresh() {
  const own = ++asked;
  try {
    const flow = /^#\d{1,9}$/.test(location.hash) ? `?flow=${location.hash.slice(1)}` : "";
    const response = await request(`page/status${flow}`, { signal: AbortSignal.timeout(10 * POLL_MS) });
    const body = await response.json();
    if (own !== asked) return;
    const isLocked = response.status === 401;
    [byId("login").hidden, byId("content").hidden] = [!isLocked, isLocked];
    if (isLocked) return complain(sessionStorage.getItem("password") ? "That is not the password." : "");
    complain(body.error?.message ?? "");
    if (response.ok) show(body);
  } catch (cause) {
    complain(`The server does not answer, so what is shown may be old. (${cause.message})`);
  }
}

async function poll() {
  if (!document.hidden && byId("login").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

function result({ columns, rows, truncated, changed_rows: changed }) {
  const counted = (number) => `${number} ${Number(number) === 1 ? "row" : "rows"}`;
  if (!columns) return element("p", "faint", changed === undefined ? "Done." : `${counted(changed.text ?? changed)} changed.`);
  const note = element("p", "faint", truncated ? `The first ${counted(rows.length)}.` : `${counted(rows.length)}.`);
  return [element("div", "table", table(columns.map((column) => column.name), rows)), note];
}

// The epoch of the box's last write, so that its next query sees the results.
let written = null;

async function runSql(event) {
  event.preventDefault();
  if (byId("run").disabled) return;
  const [stop, started] = [new AbortController(), performance.now()];
  byId("cancel").onclick = () => stop.abort();
  [byId("run").disabled, byId("cancel").hidden] = [true, false];
  try {
    const body = JSON.stringify({ sql: byId("sql").value || byId("sql").placeholder, max_rows: MAX_ROWS, after: written });
    const text = await (await request("v1/sql", { method: "POST", body, signal: stop.signal })).text();
    const { notices = [], error, epoch } = JSON.parse(text);
    const exact = (_, value, context) => (typeof value === "number" && context ? new Exact(context.source) : value);
    written = epoch ?? written;
    const place = error?.line ? `Line ${error.line}, column ${error.column}: ` : "";
    byId("results").replaceChildren(
      ...(JSON.parse(text, exact).results ?? []).flatMap(result),
      ...notices.map((notice) => element("p", "message warning", notice)),
      ...(error ? [element("p", "message error", place + error.message)] : []),
    );
  } catch (cause) {
    const message = stop.signal.aborted ? "Cancelled. A change that had begun runs to its end." : cause.message;
    byId("results").replaceChildren(element("p", "message error", message));
  }
  byId("took").textContent = millis(performance.now() - started);
  [byId("run").disabled, byId("cancel").hidden] = [false, true];
  refresh();
}

byId("plots").append(...plots.map((plot) => plot.card));
byId("console").onsubmit = runSql;
byId("sql").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) runSql(event);
};
byId("example").onclick = () => Object.assign(byId("sql"), { value: EXAMPLE, rows: 5 }).focus();
byId("login").onsubmit = (event) => {
  event.preventDefault();
  // A header takes only ASCII, and so does the server's password.
  sessionStorage.setItem("password", byId("password").value.replace(/[^ -~]/g, "?"));
  byId("password").value = "";
  refresh();
};
addEventListener("hashchange", refresh);
poll();
