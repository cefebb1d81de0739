//! Real faults on the real process. After any of them, its sinks must be as those of a run that nothing disturbed.

mod backups;
mod damage;
mod disk;
mod kills;

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use fastrand::Rng;

use crate::process::{Folder, Running, net, sorted, written};

const ROWS_PER_SLICE: usize = 4000;
const FOLLOW: &str = ", 'source.monitor-interval' = '10ms'";

/// The library that `shim.c` builds.
static SHIM: LazyLock<String> = LazyLock::new(|| {
    let path = format!("{}/shim-{}.so", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/all/faults/shim.c");
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", &path, source])
            .status()
            .unwrap()
            .success()
    );
    path
});

fn with_shim() -> Folder {
    let mut folder = Folder::new();
    folder.1.push(("LD_PRELOAD", SHIM.as_str()));
    folder
}

fn job(source_options: &str) -> String {
    let sink = |name: &str, format: &str| {
        format!(
            "CREATE TABLE {name} WITH ('connector' = 'filesystem', 'path' = '{name}', 'format' = '{format}', 'sink.rolling-policy.file-size' = '16KiB') AS"
        )
    };
    format!(
        "CREATE TABLE e (id BIGINT, k INT, v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '1' SECOND) WITH (
           'connector' = 'filesystem', 'path' = 'e.csv', 'format' = 'csv', 'timestamp-format' = 'epoch-millis', 'on-error' = 'reject' {source_options});
         CREATE TABLE dim (k INT, name STRING) WITH ('connector' = 'filesystem', 'path' = 'dim.csv', 'format' = 'csv');
         CREATE INDEX by_k ON dim (k) INCLUDE (name);
         {} SELECT id, name FROM (SELECT id, k, PROCTIME() AS seen FROM e) AS p LEFT JOIN dim FOR SYSTEM_TIME AS OF p.seen AS d ON p.k = d.k;
         {} SELECT id, v FROM e;
         {} SELECT window_end, k, COUNT(*) AS n, SUM(v) AS total, MAX(v) AS hi
            FROM TABLE(HOP(TABLE e, DESCRIPTOR(ts), INTERVAL '2' SECOND, INTERVAL '6' SECOND)) GROUP BY window_start, window_end, k;
         {} SELECT k, SUM(v) AS total FROM e GROUP BY k;
         {} SELECT k, window_end, COUNT(DISTINCT v) AS n FROM SESSION(TABLE e PARTITION BY k, DESCRIPTOR(ts), INTERVAL '1' SECOND) GROUP BY k, window_start, window_end;
         {} SELECT a.id, b.id AS next FROM e a LEFT JOIN e b ON a.v = b.v AND b.ts BETWEEN a.ts + INTERVAL '0.001' SECOND AND a.ts + INTERVAL '2' SECOND WHERE a.k < 30;
         {} SELECT k, id FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY v, id) AS place FROM e) WHERE place <= 3;",
        sink("named", "csv"),
        sink("copied", "csv"),
        sink("windows", "json"),
        sink("totals", "debezium-json"), sink("sessions", "csv"), sink("pairs", "csv"), sink("lowest", "debezium-json"),
    )
}

/// The job, and its input, which comes in slices that end in the middle of a line.
struct Trial {
    folder: Folder,
    input: String,
    slices_left: Vec<Vec<u8>>,
}

impl Trial {
    /// Rows are up to 3 s out of order, so that some are late, and a few are malformed.
    fn new(folder: Folder, slices: usize, rng: &mut Rng) -> Self {
        let row = |id: usize| {
            let value = if id % 997 == 5 { "many".to_owned() } else { rng.u32(..1000).to_string() };
            format!("{id},{},{value},{}\n", rng.u32(..100), 10_000 + id * 2 - rng.usize(..3000))
        };
        let input: String = (0..slices * ROWS_PER_SLICE).map(row).collect();
        folder.write("e.csv", "");
        folder.write("dim.csv", (0..90).map(|k| format!("{k},name {k}\n")).collect::<String>());
        let slices_left =
            input.as_bytes().chunks(input.len().div_ceil(slices)).rev().map(<[u8]>::to_vec).collect();
        Self { folder, input, slices_left }
    }

    fn feed(&mut self) {
        self.folder.append("e.csv", self.slices_left.pop().unwrap());
    }

    fn start(&self, rng: &mut Rng) -> Running {
        let (workers, interval) = (rng.u8(1..=4), rng.u8(1..20));
        self.folder.spawn(
            &job(FOLLOW),
            &format!("--state state --workers {workers} --checkpoint-interval {interval}ms --batch-rows 64"),
        )
    }

    /// Runs the job to its end, and compares.
    fn finish(mut self) {
        while !self.slices_left.is_empty() {
            self.feed();
        }
        let (Self { folder, input, .. }, calm) = (self, Folder::new());
        let last_run =
            format!("{} SELECT name, rows_in, rejected_rows FROM system.flows ORDER BY name", job(""));
        calm.write("e.csv", &input);
        calm.write("dim.csv", fs::read(folder.path("dim.csv")).unwrap());
        let undisturbed = calm.run(&last_run, "");
        undisturbed.assert_says(0, &["came late", "malformed"]);
        assert_eq!(folder.run(&last_run, "--state state --until end").lines(), undisturbed.lines());
        for sink in ["copied", "named", "windows", "sessions", "pairs"] {
            assert!(written(&folder.path(sink)) == written(&calm.path(sink)), "{sink} differs");
        }
        for sink in ["totals", "lowest"] {
            assert_eq!(net(&written(&folder.path(sink))), net(&written(&calm.path(sink))));
        }
        let well_formed =
            input.lines().map(|line| line.split(',').collect::<Vec<_>>()).filter(|row| row[2] != "many");
        assert!(
            written(&folder.path("copied"))
                == sorted(well_formed.map(|row| format!("{},{}", row[0], row[2])).collect())
        );
    }
}
