//! Random changes to files and random actions, against a scan of the files.

use std::collections::BTreeMap;

use fastrand::Rng;
use tidegate::blocking::Engine;

use super::{builder, files_in, metric, number};
use crate::process::{Folder, for_seeds, parquet, sorted};

type Row = (Option<i64>, Option<String>, i64);
type Files = BTreeMap<String, Vec<Row>>;

const KEYS: i64 = 12;
const TAGS: [&str; 4] = ["", "a", "ab", "b"];

struct World {
    folder: Folder,
    random: Rng,
    format: &'static str,
    files: Files,
    next: i64,
}

impl World {
    fn rows(&mut self, most: usize) -> Vec<Row> {
        let count = self.random.usize(1..=most);
        let row = |_| {
            self.next += 1;
            let tag = TAGS.get(self.random.usize(..=TAGS.len())).map(|tag| tag.to_string());
            (Some(self.random.i64(-1..KEYS)).filter(|&k| k >= 0), tag, self.next)
        };
        (0..count).map(row).collect()
    }

    fn write(&mut self, name: String, rows: Vec<Row>) {
        let lines = |null: &str, quote: &str, line: fn([String; 3]) -> String| {
            let cells = |(k, tag, v): &Row| {
                let tag = tag.as_ref().map(|tag| format!("{quote}{tag}{quote}"));
                [k.map(|k| k.to_string()), tag, Some(v.to_string())].map(|cell| cell.unwrap_or(null.into()))
            };
            Vec::from_iter(rows.iter().map(cells).map(line))
        };
        let bytes = match self.format {
            "csv" => lines("", "\"", |cells| cells.join(",") + "\n").concat().into_bytes(),
            "json" => lines("null", "\"", |[k, tag, v]| format!("{{\"k\":{k},\"tag\":{tag},\"v\":{v}}}\n"))
                .concat()
                .into(),
            _ => {
                let values = lines("NULL", "'", |cells| format!("({})", cells.join(",")));
                parquet(&format!("SELECT * FROM (VALUES {}) AS t (k, tag, v)", values.join(",")))
            }
        };
        self.folder.replace(&format!("dim/{name}"), bytes);
        self.files.insert(name, rows);
    }

    fn change(&mut self) {
        let old = self.random.choice(self.files.keys().cloned().collect::<Vec<_>>());
        let rows = self.rows(6);
        match (self.random.u8(..5), old) {
            (0, Some(name)) => {
                std::fs::remove_file(self.folder.path(&format!("dim/{name}"))).unwrap();
                self.files.remove(&name);
            }
            (1, Some(name)) => self.write(name, rows),
            (2, Some(name)) => self.write(name.clone(), [self.files[&name].clone(), rows].concat()),
            _ => self.write(format!("{}.{}", self.next, self.format), rows),
        }
    }
}

/// Its SQL, and its value for a row.
type Filter = (String, Box<dyn Fn(&Row) -> Option<bool>>);

fn filter(random: &mut Rng, depth: u32) -> Filter {
    let (a, b, tag) =
        (random.i64(-1..=KEYS), random.i64(..KEYS).rem_euclid(KEYS), TAGS[random.usize(..TAGS.len())]);
    let of_key = |sql, holds: fn(i64, i64, i64) -> bool| -> Filter {
        (sql, Box::new(move |row| Some(holds(row.0?, a, b))))
    };
    match random.u32(..9 + 5 * depth) {
        0 => of_key(format!("k = {a}"), |k, a, _| k == a),
        1 => of_key(format!("k IN ({a}, {b}, 99, 3)"), |k, a, b| k == a || k == b || k == 3),
        2 => of_key(format!("k BETWEEN {a} AND {b}"), |k, a, b| a <= k && k <= b),
        3 => of_key(format!("{a}.5 < k"), |k, a, _| if a < 0 { k >= a } else { k > a }),
        4 => of_key(format!("k <= {a}"), |k, a, _| k <= a),
        5 => ("k IS NULL".into(), Box::new(|row| Some(row.0.is_none()))),
        6 => (format!("tag = '{tag}'"), Box::new(move |row| Some(row.1.as_deref()? == tag))),
        7 => (format!("tag > '{tag}'"), Box::new(move |row| Some(row.1.as_deref()? > tag))),
        8 => ("MOD(v, 2) = 0".into(), Box::new(|row| Some(row.2 % 2 == 0))),
        kind => {
            let ((left, first), (right, second)) = (filter(random, depth - 1), filter(random, depth - 1));
            if kind % 5 == 0 {
                return (format!("NOT ({left})"), Box::new(move |row| first(row).map(|holds| !holds)));
            }
            let is_or = kind % 2 == 0;
            let both = move |row: &Row| match [first(row), second(row)] {
                parts if parts.contains(&Some(is_or)) => Some(is_or),
                [first, second] => first.and(second),
            };
            (format!("({left}) {} ({right})", if is_or { "OR" } else { "AND" }), Box::new(both))
        }
    }
}

fn assert_queries_scan(engine: &Engine, world: &mut World) {
    for _ in 0..3 {
        let (sql, holds) = filter(&mut world.random, 2);
        let rows = engine.query(&format!("SELECT v FROM dim WHERE {sql}")).run().unwrap();
        let expected = world.files.values().flatten().filter(|row| holds(row) == Some(true));
        let expected = sorted(expected.map(|row| (row.2,)).collect());
        assert_eq!(sorted(rows.deserialize::<(i64,)>().unwrap()), expected, "{sql}");
    }
}

/// Looks every key up, alone and with a tag.
fn assert_lookups_scan(engine: &Engine, round: i64, versions: &[Files]) {
    let asked = Vec::from_iter((0..KEYS).flat_map(|k| TAGS.map(|tag| (round, k, tag))));
    let epoch = engine.table("asked").unwrap().append(asked.clone()).unwrap();
    for (view, goes_by_tag) in [("by_key", false), ("by_both", true)] {
        let found = engine.query(&format!("SELECT k, v FROM {view} WHERE round = {round}")).after(epoch);
        let found = sorted(found.run().unwrap().deserialize::<(i64, Option<i64>)>().unwrap());
        let scan = |files: &Files| {
            let matches = |&(_, k, tag): &(i64, i64, &str)| {
                let fits = |row: &&Row| row.0 == Some(k) && (!goes_by_tag || row.1.as_deref() == Some(tag));
                let rows = Vec::from_iter(files.values().flatten().filter(fits).map(|row| (k, Some(row.2))));
                if rows.is_empty() { vec![(k, None)] } else { rows }
            };
            sorted(asked.iter().flat_map(matches).collect())
        };
        let version = versions.iter().find(|files| scan(files) == found).unwrap_or(&versions[0]);
        assert_eq!(found, scan(version), "{view} in round {round}");
    }
}

/// Returns how many pages were read, and how many rows were masked.
fn run(mut random: Rng) -> [f64; 2] {
    let format = ["csv", "json", "parquet"][random.usize(..3)];
    let mut world =
        World { folder: Folder::new(), random: random.fork(), format, files: Files::new(), next: 0 };
    for file in 0..8 {
        let rows = world.rows(if file == 0 { 400 } else { 30 });
        world.write(format!("first-{file}.{format}"), rows);
    }
    let mut engine = builder(&world.folder).open_blocking().unwrap();
    let create = format!(
        "CREATE INDEX i ON dim ({} WITH ('buckets' = '{}')",
        ["k) INCLUDE (tag, v)", "k, tag) INCLUDE (v)"][random.usize(..2)],
        random.u8(1..6)
    );
    let view = |name, more| {
        format!(
            "CREATE MATERIALIZED VIEW {name} AS SELECT a.round, a.k, d.v FROM asked a
             LEFT JOIN dim FOR SYSTEM_TIME AS OF a.seen AS d ON a.k = d.k {more};"
        )
    };
    let job = format!(
        "CREATE TABLE dim (k INT, tag STRING, v BIGINT) WITH ('connector' = 'filesystem', 'path' = 'dim', 'format' = '{format}');
         CREATE TABLE asked (round BIGINT, k BIGINT, tag STRING, seen AS PROCTIME());
         {create}; CREATE INDEX tags ON dim (tag) WITH ('buckets' = '2'); {} {}",
        view("by_key", ""),
        view("by_both", "AND a.tag = d.tag")
    );
    engine.execute(&job).run().unwrap();

    // The files as of the last refresh, and those of them whose rows the index holds.
    let (mut versions, mut built, mut state) = (vec![world.files.clone()], world.files.clone(), "ACTIVE");
    let mut counts = [0.0; 2];
    let mut count = |engine: &Engine| {
        counts[0] += metric(engine, "tidegate_index_pages_read_total");
        counts[1] += metric(engine, "tidegate_index_rows_masked_total");
    };
    for round in 0..25 {
        (0..random.u8(..3)).for_each(|_| world.change());
        let (statement, next) = match (state, random.u8(..12)) {
            (_, 0) => {
                count(&engine);
                engine.close().unwrap();
                engine = builder(&world.folder).workers(random.usize(1..4)).open_blocking().unwrap();
                ("", state)
            }
            (_, 1) => ("REFRESH INDEX tags INCREMENTAL", state),
            ("ACTIVE", 2) => ("REFRESH INDEX i FULL", state),
            ("ACTIVE", 3..=5) => ("REFRESH INDEX i INCREMENTAL", state),
            ("ACTIVE", 6 | 7) => ("REFRESH INDEX i QUICK", state),
            ("ACTIVE", 8) => ("OPTIMIZE INDEX i QUICK", state),
            ("ACTIVE", 9) => ("OPTIMIZE INDEX i FULL", state),
            ("ACTIVE", 10) => ("VACUUM INDEX i", state),
            ("ACTIVE", _) => ("DROP INDEX i", "DELETED"),
            ("DELETED", 2..=7) => ("RESTORE INDEX i", "ACTIVE"),
            ("DELETED", _) => ("VACUUM INDEX i", "DOESNOTEXIST"),
            _ => (&create[..], "ACTIVE"),
        };
        engine.execute(statement).run().unwrap_or_else(|error| panic!("{statement}: {error}"));
        state = next;
        if statement.starts_with("REFRESH INDEX i") || statement == create {
            versions = vec![world.files.clone()];
            if !statement.ends_with("QUICK") {
                built = world.files.clone();
            }
        }
        // A quick refresh only names a file. Once that has changed, a flow that loads it again takes the files as they are.
        let is_lost = |(name, rows): (&String, _)| {
            ![&built, &world.files].iter().any(|files| files.get(name) == Some(rows))
        };
        if versions[0].iter().any(is_lost) {
            versions.push(world.files.clone());
        }
        if state == "ACTIVE" {
            assert_lookups_scan(&engine, round, &versions);
        } else {
            engine.flush().unwrap();
            assert_lookups_scan(&engine, round, std::slice::from_ref(&world.files));
        }
        assert_queries_scan(&engine, &mut world);
    }

    let vacuum = if state == "ACTIVE" { "REFRESH INDEX i INCREMENTAL; VACUUM INDEX i" } else { "" };
    engine.execute(&format!("VACUUM INDEX tags; {vacuum}")).run().unwrap();
    if state != "DELETED" {
        let listed = number(&engine, "SELECT SUM(files) FROM system.indexes");
        assert_eq!(files_in(world.folder.path("state/indexes")).len() as i64, 2 * listed);
    }
    count(&engine);
    engine.close().unwrap();
    counts
}

#[test]
fn lookups_equal_a_scan_of_their_version_and_queries_a_scan_of_today() {
    let counts = for_seeds(8, run);
    assert!((0..2).all(|kind| counts.iter().any(|counts| counts[kind] > 0.0)), "{counts:?}");
}
