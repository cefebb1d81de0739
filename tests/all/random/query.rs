//! Makes a random query as a chain of views, for Tidegate and for SQLite.
//!
//! Every view has the columns `k`, `a` and `b`, and a timed one also `ts`, which SQLite has in milliseconds. Every sort is by all
//! columns, so rows that tie are equal.

use fastrand::Rng;

const CALLS: &[&str] = &[
    "COUNT(*)",
    "COUNT(a)",
    "SUM(a)",
    "SUM(b) FILTER (WHERE a > 0)",
    "MIN(a)",
    "MAX(b)",
    "MAX(a) FILTER (WHERE b < 5)",
];
const DISTINCT_CALLS: &[&str] =
    &["COUNT(DISTINCT a)", "COUNT(DISTINCT a) FILTER (WHERE b > 3)", "SUM(DISTINCT b)"];
const CONDITIONS: &[&str] = &["", "", "AND l.a <= r.a", "AND l.b + r.b > 6", "AND r.b > 2", "AND l.b > 2"];
const JOINS: &[&str] = &["INNER", "LEFT", "RIGHT", "FULL"];
const ORDERS: &[&str] = &["a, b, k", "b DESC, a, k", "a DESC NULLS FIRST, b NULLS LAST, k"];

#[derive(Default)]
pub struct Query {
    /// The last view is `answer`.
    pub flow: Vec<String>,
    pub batch: String,
    pub sources: Vec<&'static str>,
    /// Whether some of the answer comes only with a watermark.
    pub waits_for_time: bool,
}

impl Query {
    pub fn random(rng: &mut Rng) -> Self {
        let mut maker = Maker { operators: rng.u8(1..5), rng: rng.fork(), query: Self::default() };
        let last = maker.any();
        maker.query.flow.push(format!("CREATE MATERIALIZED VIEW answer AS SELECT k, a, b FROM {last};"));
        maker.query.batch += &format!("CREATE VIEW answer AS SELECT k, a, b FROM {last};");
        maker.query
    }
}

struct Maker {
    rng: Rng,
    /// How many more it may add.
    operators: u8,
    query: Query,
}

/// A window function, whose rows have `window_start`, `window_end` and `window_time`.
struct Windows {
    flow: String,
    batch: String,
}

impl Maker {
    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.rng.usize(..choices.len())]
    }

    fn source(&mut self, choices: &[&'static str]) -> String {
        let table = self.pick(choices);
        self.query.sources.push(table);
        table.to_owned()
    }

    fn view(&mut self, is_timed: bool, flow: &str, batch: &str) -> String {
        let (name, time) = (format!("v{}", self.query.flow.len()), if is_timed { ", ts" } else { "" });
        let kind = if self.rng.u8(..6) == 0 { "MATERIALIZED VIEW" } else { "VIEW" };
        self.query.flow.push(format!("CREATE {kind} {name} (k, a, b{time}) AS {flow};"));
        // SQLite 3.55 gives NULL for such a sum where a frame starts after its row.
        let batch = batch.replace("SUM(b) FILTER (WHERE a > 0)", "SUM(CASE WHEN a > 0 THEN b END)");
        self.query.batch += &format!("CREATE VIEW {name} (k, a, b{time}) AS {batch};");
        name
    }

    fn calls(&mut self) -> String {
        [(); 2].map(|()| self.pick(&[CALLS, DISTINCT_CALLS].concat())).join(", ")
    }

    fn spend(&mut self) -> bool {
        self.operators.checked_sub(1).map(|left| self.operators = left).is_some()
    }

    fn any(&mut self) -> String {
        if self.rng.u8(..5) < 2 {
            return self.of_time();
        } else if !self.spend() {
            return self.source(&["bag", "bag", "keyed", "stored", "e0"]);
        }
        let (t, order, top) = (self.any(), self.pick(ORDERS), self.rng.u8(1..4));
        let partition = self.pick(&["PARTITION BY k", "PARTITION BY k", ""]);
        let sql = match self.rng.u8(..15) {
            0 => format!("SELECT b % 3, a, k FROM {t} WHERE a <> 1 OR b > 4"),
            1 | 2 => format!(
                "SELECT k, {} FROM {t} GROUP BY k {}",
                self.calls(),
                self.pick(&["", "HAVING COUNT(*) % 2 = 1"])
            ),
            3 => format!("SELECT COUNT(k), {} FROM {t}", self.calls()),
            4 => format!("SELECT DISTINCT k, a, b % 2 FROM {t}"),
            5 => {
                let call = self.pick(&[CALLS, DISTINCT_CALLS].concat());
                let sets = format!(
                    "SELECT k, b % 2, {call} FROM {t} GROUP BY k, b % 2 UNION ALL SELECT k, NULL, {call} FROM {t} GROUP BY k
                     UNION ALL SELECT NULL, NULL, {call} FROM {t}"
                );
                return self.view(
                    false,
                    &format!("SELECT k, b % 2, {call} FROM {t} GROUP BY ROLLUP (k, b % 2)"),
                    &sets,
                );
            }
            6 => format!(
                "SELECT k, a, {} FROM (SELECT *, {}() OVER ({partition} ORDER BY {order}) AS n FROM {t}) WHERE n {} {top}",
                self.pick(&["b", "n"]),
                self.pick(&["ROW_NUMBER", "ROW_NUMBER", "RANK"]),
                self.pick(&["<=", "<=", "="])
            ),
            7 => format!("SELECT k, a, b FROM {t} ORDER BY {order} LIMIT {top} OFFSET {}", self.rng.u8(..3)),
            8 => {
                let frame = self.pick(&[
                    "ROWS 2 PRECEDING",
                    "ROWS BETWEEN 1 PRECEDING AND 2 FOLLOWING",
                    "ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING",
                    "",
                ]);
                let function = self.pick(&["LAG(a)", "LEAD(b, 2, -1)", "DENSE_RANK()", "RANK()"]);
                let over = format!("{partition} ORDER BY {order}");
                format!(
                    "SELECT k, {} OVER ({over} {frame}), {function} OVER ({over}) FROM {t}",
                    self.pick(CALLS)
                )
            }
            9 => {
                let frame = self.pick(&[
                    "",
                    "ORDER BY b RANGE BETWEEN 2 PRECEDING AND 1 FOLLOWING",
                    "ORDER BY a DESC RANGE 1 PRECEDING",
                ]);
                format!("SELECT k, a, {} OVER ({partition} {frame}) FROM {t}", self.pick(CALLS))
            }
            10 => {
                let both = format!("SELECT k, a, b FROM {t} UNION ALL SELECT k, b, b FROM {t}");
                return self.view(
                    false,
                    &format!("SELECT k, x, b FROM {t} CROSS JOIN UNNEST(ARRAY[a, b]) AS u (x)"),
                    &both,
                );
            }
            _ => return self.of_two(&t),
        };
        self.view(false, &sql, &sql)
    }

    fn of_two(&mut self, l: &str) -> String {
        let (r, condition, not) = (self.any(), self.pick(CONDITIONS), self.pick(&["", "NOT"]));
        let sql = match self.rng.u8(..10) {
            0..4 => format!(
                "SELECT COALESCE(l.k, r.k), l.a, r.b FROM {l} l {} JOIN {r} r ON l.k = r.k {condition}",
                self.pick(JOINS)
            ),
            4 => format!(
                "SELECT k, a, b FROM {l} l WHERE {not} EXISTS (SELECT 1 FROM {r} r WHERE l.k = r.k {condition}) {}",
                self.pick(&["", "OR a = 1"])
            ),
            5 => format!(
                "SELECT k, a, b FROM {l} l WHERE b {not} IN (SELECT a FROM {r} r {})",
                self.pick(&["", "WHERE r.k = l.k"])
            ),
            6 => format!(
                "SELECT k, a, (SELECT {} FROM {r} r {}) FROM {l} l",
                self.pick(&["COUNT(*)", "MAX(r.b)"]),
                self.pick(&["", "WHERE r.k = l.k"])
            ),
            7 => format!(
                "SELECT k, a, b % 2 FROM {l} {} SELECT k, a, b % 2 FROM {r}",
                self.pick(&["UNION ALL", "UNION", "INTERSECT", "EXCEPT"])
            ),
            8 => format!("SELECT l.k, l.a, r.b FROM {l} l {} JOIN {r} r ON l.b < r.a", self.pick(JOINS)),
            _ => {
                let operation = self.pick(&["INTERSECT", "EXCEPT"]);
                let [left, right] = [l, &r].map(|side| {
                    format!("SELECT k, a % 2 AS a, ROW_NUMBER() OVER (PARTITION BY k, a % 2) FROM {side}")
                });
                return self.view(
                    false,
                    &format!("SELECT k, a, k + a FROM (SELECT k, a % 2 AS a FROM {l} {operation} ALL SELECT k, a % 2 FROM {r})"),
                    &format!("SELECT k, a, k + a FROM ({left} {operation} {right})"),
                );
            }
        };
        self.view(false, &sql, &sql)
    }

    /// What needs a time, and gives none.
    fn of_time(&mut self) -> String {
        let t = self.timed();
        if self.rng.u8(..3) > 0 || !self.spend() {
            return self.view(
                false,
                &format!("SELECT k, a, (b + EXTRACT(EPOCH FROM ts)) % 97 FROM {t}"),
                &format!("SELECT k, a, (b + ts / 1000) % 97 FROM {t}"),
            );
        }
        let (r, kind, condition) = (self.timed(), self.pick(JOINS), self.pick(CONDITIONS));
        self.query.waits_for_time = true;
        let [flow, batch] = if self.rng.bool() {
            self.interval().map(|interval| format!("{t} l {kind} JOIN {r} r ON l.k = r.k AND {interval}"))
        } else {
            let (left, same) =
                (self.windows("#"), "l.window_start = r.window_start AND l.window_end = r.window_end");
            [left.flow, left.batch].map(|side| {
                format!(
                    "(SELECT * FROM {}) l {kind} JOIN (SELECT * FROM {}) r ON l.k = r.k AND {same}",
                    side.replace('#', &t),
                    side.replace('#', &r)
                )
            })
        }
        .map(|join| format!("SELECT COALESCE(l.k, r.k), l.a, r.b FROM {join} {condition}"));
        self.view(false, &flow, &batch)
    }

    fn interval(&mut self) -> [String; 2] {
        let (before, after, less) = (self.rng.u8(..6), self.rng.u8(..6), self.pick(&["<", "<="]));
        [
            format!(
                "r.ts >= l.ts - INTERVAL '{before}' SECOND AND r.ts {less} l.ts + INTERVAL '{after}' SECOND"
            ),
            format!("r.ts >= l.ts - {before} * 1000 AND r.ts {less} l.ts + {after} * 1000"),
        ]
    }

    fn windows(&mut self, t: &str) -> Windows {
        let (step, count, offset) = (self.rng.u32(2..9), self.rng.u32(1..4), self.rng.u32(..2));
        let seconds = |seconds| format!("INTERVAL '{seconds}' SECOND");
        let floor = |size: u32| format!("(ts - {offset}000) / {size}000 * {size}000 + {offset}000");
        let size = step * count;
        let (name, arguments, start, end) = match self.rng.u8(..4) {
            0 => ("TUMBLE", seconds(step), floor(step), format!("{} + {step}000", floor(step))),
            1 => (
                "HOP",
                format!("{}, {}", seconds(step), seconds(size)),
                format!("{} - i * {step}000", floor(step)),
                format!("{} - i * {step}000 + {size}000", floor(step)),
            ),
            2 => (
                "CUMULATE",
                format!("{}, {}", seconds(step), seconds(size)),
                floor(size),
                format!("{} + (i + 1) * {step}000", floor(size)),
            ),
            _ => {
                let session = "OVER (PARTITION BY k, session)";
                return Windows {
                    flow: format!("TABLE(SESSION(TABLE {t} PARTITION BY k, DESCRIPTOR(ts), {}))", seconds(step)),
                    batch: format!(
                        "(SELECT k, a, b, ts, MIN(ts) {session} AS window_start, MAX(ts) {session} + {step}000 AS window_end, MAX(ts) {session} + {step}000 - 1 AS window_time
                          FROM (SELECT *, TOTAL(starts) OVER (PARTITION BY k ORDER BY ts) AS session
                          FROM (SELECT *, ts - LAG(ts) OVER (PARTITION BY k ORDER BY ts) > {step}000 AS starts FROM {t})))"
                    ),
                };
            }
        };
        let copies = if name == "TUMBLE" { 1 } else { count };
        Windows {
            flow: format!("TABLE({name}(TABLE {t}, DESCRIPTOR(ts), {arguments}, {}))", seconds(offset)),
            batch: format!(
                "(SELECT k, a, b, ts, {start} AS window_start, {end} AS window_end, {end} - 1 AS window_time
                  FROM {t}, (SELECT 0 AS i UNION SELECT 1 UNION SELECT 2) WHERE i < {copies} AND ts < {end})"
            ),
        }
    }

    /// A view that only gains rows, with an event time.
    fn timed(&mut self) -> String {
        if !self.spend() {
            return self.source(&["e0", "e1"]);
        }
        let (t, bounds) = (self.timed(), "window_start, window_end");
        let shape = self.rng.u8(..12);
        self.query.waits_for_time |= shape > 1;
        let [flow, batch] = match shape {
            0 => [(); 2].map(|()| format!("SELECT b % 3, a, k, ts FROM {t} WHERE a <> 1 OR b > 4")),
            1 => {
                let other = self.timed();
                [(); 2].map(|()| {
                    format!("SELECT k, a, b, ts FROM {t} UNION ALL SELECT k, a, b, ts FROM {other}")
                })
            }
            2..5 => {
                let (Windows { flow, batch }, calls, key) =
                    (self.windows(&t), self.calls(), self.pick(&["k", "k", "k % 2"]));
                [flow, batch].map(|rows| {
                    format!(
                        "SELECT {key}, {calls}, window_time FROM {rows} GROUP BY {key}, {bounds}, window_time"
                    )
                })
            }
            5 => {
                let (Windows { flow, batch }, order, top) =
                    (self.windows(&t), self.pick(ORDERS), self.rng.u8(1..4));
                let over = format!("PARTITION BY {bounds}{} ORDER BY {order}", self.pick(&["", ", k"]));
                [flow, batch].map(|rows| format!("SELECT k, a, n, window_time FROM (SELECT *, ROW_NUMBER() OVER ({over}) AS n FROM {rows}) WHERE n <= {top}"))
            }
            6 => {
                let (call, seconds) = (self.pick(CALLS), self.rng.u8(1..9));
                [format!("INTERVAL '{seconds}' SECOND"), format!("{seconds}000")]
                    .map(|range| format!("SELECT k, a, {call} OVER (PARTITION BY k ORDER BY ts RANGE BETWEEN {range} PRECEDING AND CURRENT ROW), ts FROM {t}"))
            }
            7 => {
                let (call, frame) =
                    (self.pick(CALLS), self.pick(&["ROWS 2 PRECEDING", "ROWS UNBOUNDED PRECEDING", ""]));
                let (function, over) = (
                    self.pick(&["LAG(a)", "LAG(b, 2, -1)", "ROW_NUMBER()", "RANK()"]),
                    "PARTITION BY k ORDER BY ts, a, b",
                );
                [(); 2].map(|()| {
                    format!("SELECT k, {call} OVER ({over} {frame}), {function} OVER ({over}), ts FROM {t}")
                })
            }
            8 | 9 => {
                let (r, kind, condition) = (self.timed(), self.pick(&JOINS[..2]), self.pick(CONDITIONS));
                self.interval().map(|interval| format!("SELECT l.k, l.a, r.b, l.ts FROM {t} l {kind} JOIN {r} r ON l.k = r.k AND {interval} {condition}"))
            }
            10 => {
                let (r, not) = (self.timed(), self.pick(&["", "NOT"]));
                self.interval().map(|interval| format!("SELECT k, a, b, ts FROM {t} l WHERE {not} EXISTS (SELECT 1 FROM {r} r WHERE l.k = r.k AND {interval})"))
            }
            _ => {
                let (r, kind, condition) =
                    (self.source(&["versions"]), self.pick(&JOINS[..2]), self.pick(CONDITIONS));
                let in_force =
                    format!("r ON r.ts = (SELECT MAX(ts) FROM {r} WHERE k = l.k AND ts <= l.ts) AND");
                ["FOR SYSTEM_TIME AS OF l.ts AS r ON", &in_force].map(|version| format!("SELECT l.k, l.a, r.b, l.ts FROM {t} l {kind} JOIN {r} {version} l.k = r.k {condition}"))
            }
        };
        self.view(true, &flow, &batch)
    }
}
