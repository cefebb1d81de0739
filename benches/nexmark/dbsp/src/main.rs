//! Runs one Nexmark query on dbsp: `nexmark-dbsp DATA QUERY EVENTS_PER_STEP`.
//!
//! It prints the seconds, the rows of the result, and the sum of one of its columns. The events are read,
//! cut to the columns that the query uses, keyed and split into steps before the clock starts. State stays in memory.

mod queries;

use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Instant;

use chrono::NaiveDateTime;
use dbsp::mimalloc::MiMalloc;
use dbsp::typed_batch::IndexedZSetReader;
use dbsp::utils::Tup2;
use dbsp::{DBData, OrdIndexedZSet, RootCircuit, Runtime, Stream};

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

const WORKERS: usize = 2;
/// The generator makes this many events in a millisecond.
const EVENTS_PER_MS: i64 = 10;

static ROWS: AtomicI64 = AtomicI64::new(0);
static SUM: AtomicI64 = AtomicI64::new(0);

type Keyed<K, V> = Stream<RootCircuit, OrdIndexedZSet<K, V>>;
/// An input's rows, by step.
type Steps<K, V> = Vec<Vec<Tup2<K, Tup2<V, i64>>>>;

struct Record<'a>(Vec<&'a str>);

impl Record<'_> {
    fn number(&self, field: usize) -> i64 {
        self.0[field].parse().expect("a number")
    }

    fn text(&self, field: usize) -> String {
        self.0[field].to_owned()
    }

    fn time(&self, field: usize) -> i64 {
        let time = NaiveDateTime::parse_from_str(self.0[field], "%Y-%m-%d %H:%M:%S%.f");
        time.expect("a time").and_utc().timestamp_millis()
    }
}

struct Events<'a> {
    data: &'a Path,
    step_ms: i64,
}

impl Events<'_> {
    /// The rows of `table`, in the steps of their event times.
    fn read<K, V>(&self, table: &str, row: impl Fn(&Record) -> (K, V)) -> Steps<K, V> {
        let start = Record(vec!["2026-03-01 12:00:00"]).time(0);
        let (time_field, mut steps) = (if table == "person" { 6 } else { 5 }, Steps::new());
        for file in self.data.join(table).read_dir().expect("the table's folder") {
            for line in std::fs::read_to_string(file.expect("a file").path()).expect("text").lines() {
                let record = Record(line.split(',').collect());
                let (step, (key, value)) =
                    (((record.time(time_field) - start) / self.step_ms) as usize, row(&record));
                steps.resize_with(steps.len().max(step + 1), Vec::new);
                steps[step].push(Tup2(key, Tup2(value, 1)));
            }
        }
        steps
    }
}

/// Counts the rows of a result, and sums one number of each.
fn consume<K: DBData, V: DBData>(result: Keyed<K, V>, number: fn(&K, &V) -> i64) {
    result.inspect(move |changes| {
        let add = |(rows, sum), (key, value, weight)| (rows + weight, sum + weight * number(&key, &value));
        let (rows, sum) = changes.iter().fold((0, 0), add);
        ROWS.fetch_add(rows, Relaxed);
        SUM.fetch_add(sum, Relaxed);
    });
}

/// Times a circuit over two inputs.
fn run<K: DBData, V: DBData, L: DBData, W: DBData>(
    mut left: Steps<K, V>,
    mut right: Steps<L, W>,
    build: fn(Keyed<K, V>, Keyed<L, W>),
) {
    let start = Instant::now();
    let (mut circuit, inputs) = Runtime::init_circuit(WORKERS, move |circuit| {
        let (left, right) = (circuit.add_input_indexed_zset(), circuit.add_input_indexed_zset());
        build(left.0, right.0);
        Ok((left.1, right.1))
    })
    .expect("a circuit");
    for step in 0..left.len().max(right.len()) {
        left.get_mut(step).into_iter().for_each(|rows| inputs.0.append(rows));
        right.get_mut(step).into_iter().for_each(|rows| inputs.1.append(rows));
        circuit.transaction().expect("a step");
    }
    println!("{} {} {}", start.elapsed().as_secs_f64(), ROWS.load(Relaxed), SUM.load(Relaxed));
    std::process::exit(0)
}

fn main() {
    let [_, data, query, step] = &Vec::from_iter(std::env::args())[..] else {
        panic!("usage: nexmark-dbsp DATA QUERY EVENTS_PER_STEP")
    };
    let step_ms = step.parse::<i64>().expect("a number of events") / EVENTS_PER_MS;
    queries::run_query(query, &Events { data: Path::new(data), step_ms });
}
