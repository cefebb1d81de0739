//! A program's own functions, operators, sources and sinks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tidegate::extend::{Aggregate, BoxError, Context, KeyedOperator, Source};
use tidegate::testing::{CommitStep, TestJob};
use tidegate::{Engine, EngineBuilder, Epoch, Result};

use crate::embedding::{assert_fails, builder, pairs};
use crate::process::{Folder, for_seeds, sorted};

/// Each extension here panics at this value.
const POISON: i64 = 666;

fn tasted(value: i64) -> i64 {
    assert!(value != POISON, "it is poisoned");
    value
}

struct SumOfSquares;

impl Aggregate for SumOfSquares {
    type Input = (i64,);
    type State = i64;
    type Output = i64;

    fn add(&self, state: &mut i64, (value,): (i64,)) -> Result<(), BoxError> {
        self.merge(state, tasted(value) * value)
    }

    fn merge(&self, state: &mut i64, other: i64) -> Result<(), BoxError> {
        *state += other;
        Ok(())
    }

    fn finish(&self, state: &i64) -> Result<i64, BoxError> {
        Ok(*state)
    }
}

/// Gives the sum of a key's values five seconds after the first of them, and then starts again.
struct Bursts;

#[derive(serde::Deserialize)]
struct Reading {
    v: i64,
}

impl KeyedOperator for Bursts {
    type Input = Reading;
    type State = i64;
    type Output = (i64,);

    fn on_row(&self, reading: Reading, context: &mut Context<Self>) -> Result<(), BoxError> {
        if context.state().is_none() {
            context.set_timer(context.time().unwrap_or(0) + 5000);
        }
        *context.state().get_or_insert(0) += tasted(reading.v);
        Ok(())
    }

    fn on_timer(&self, context: &mut Context<Self>) -> Result<(), BoxError> {
        let sum = context.state().take().ok_or("a timer came twice")?;
        context.emit((sum,));
        Ok(())
    }
}

/// Partitions that a test appends to.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<BTreeMap<String, Vec<i64>>>>);

impl Source for Log {
    type Rows = Vec<(i64,)>;

    fn partitions(&self) -> Result<Vec<(String, u64)>, BoxError> {
        Ok(self.0.lock().iter().map(|(name, values)| (name.clone(), values.len() as u64)).collect())
    }

    fn read(&self, partition: &str, offsets: Range<u64>) -> Result<Self::Rows, BoxError> {
        let values = self.0.lock()[partition][offsets.start as usize..offsets.end as usize].to_vec();
        Ok(values.into_iter().map(|value| (tasted(value),)).collect())
    }
}

fn extended(builder: EngineBuilder) -> EngineBuilder {
    builder
        .function("taste(BIGINT) RETURNS BIGINT", |(value,): (i64,)| {
            if value < 0 { Err("it is negative".into()) } else { Ok(tasted(value)) }
        })
        .aggregate("squares(BIGINT) RETURNS BIGINT", SumOfSquares)
        .operator("bursts RETURNS ROW<total BIGINT>", Bursts)
        .source("poisoned", Log(Arc::new(Mutex::new([("p".to_owned(), vec![POISON])].into()))))
        .sink("taster", |changes| {
            changes.rows().deserialize::<(i64,)>()?.into_iter().for_each(|(value,)| _ = tasted(value));
            Ok(())
        })
}

#[test]
fn a_panic_fails_its_flow_and_nothing_else() -> Result<()> {
    let flows = [
        ("the function `taste`", "CREATE MATERIALIZED VIEW bad AS SELECT taste(v) AS v FROM t"),
        ("the aggregate `squares`", "CREATE MATERIALIZED VIEW bad AS SELECT squares(v) AS v FROM t"),
        (
            "the operator `bursts`",
            "CREATE MATERIALIZED VIEW bad AS SELECT total FROM bursts(TABLE t PARTITION BY k, DESCRIPTOR(ts))",
        ),
        ("the sink 'taster'", "CREATE TABLE bad WITH ('connector' = 'custom:taster') AS SELECT v FROM t"),
        (
            "the source 'poisoned'",
            "CREATE TABLE p (v BIGINT) WITH ('connector' = 'custom:poisoned'); CREATE MATERIALIZED VIEW bad AS SELECT v FROM p",
        ),
    ];
    for (culprit, flow) in flows {
        let (folder, says) = (Folder::new(), ["flow `bad`", culprit, "it is poisoned"]);
        let engine = extended(builder(&folder)).open_blocking()?;
        engine
            .execute("CREATE TABLE t (k BIGINT, v BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts)")
            .run()?;
        engine
            .execute(&format!(
                "CREATE MATERIALIZED VIEW good AS SELECT k, SUM(v) AS v FROM t GROUP BY k; {flow}"
            ))
            .run()?;
        let subscription = engine.subscribe("bad").run();
        engine.table("t")?.append([(1, POISON, 0), (1, 1, 9000)])?;
        assert_fails(engine.flush(), &says);
        if flow.contains("VIEW") {
            assert_fails(subscription?.find(Result::is_err).unwrap(), &says);
            assert_fails(engine.query("SELECT * FROM bad").run(), &says);
        }
        assert_fails(
            engine.query("SELECT taste(v) FROM t").run(),
            &["the function `taste`", "it is poisoned"],
        );
        let epoch = engine.table("t")?.append([(1, 1, 9000)])?;
        assert_eq!(
            engine.query("SELECT v FROM good").after(epoch).run()?.deserialize::<(i64,)>()?,
            [(POISON + 2,)]
        );
        engine.execute("DROP FLOW bad").run()?;
        engine.close()?;
    }
    Ok(())
}

#[test]
fn a_functions_error_can_be_set_aside_and_a_missing_function_loses_no_state() -> Result<()> {
    let folder = Folder::new();
    let engine = extended(builder(&folder)).open_blocking()?;
    engine
        .execute(
            "CREATE TABLE t (v BIGINT) WITH ('on-error' = 'reject');
             CREATE MATERIALIZED VIEW s AS SELECT COUNT(*) AS n, SUM(taste(v)) AS total FROM t; INSERT INTO t VALUES (1), (-1), (NULL)",
        )
        .run()?;
    engine.flush()?;
    assert_eq!(
        engine.query("SELECT * FROM system.rejected_rows WHERE detail LIKE '%it is negative%'").run()?.len(),
        1
    );
    engine.close()?;

    let engine = builder(&folder).open_blocking()?;
    engine.table("t")?.append([(5,)])?;
    assert_fails(engine.close(), &["flow `s`", "taste"]);

    let engine = extended(builder(&folder)).open_blocking()?;
    engine.flush()?;
    assert_eq!(pairs(&engine, "SELECT * FROM s")?, [(3, 6)]);
    engine.close()
}

#[test]
fn a_source_counts_once_and_a_sink_that_keeps_its_epoch_does_too() -> Result<()> {
    #[derive(Default)]
    struct Ledger {
        calls: usize,
        staged: Vec<(i64,)>,
        stored: (Epoch, Vec<(i64,)>),
    }
    let (folder, log, ledger) = (Folder::new(), Log::default(), Arc::<Mutex<Ledger>>::default());
    for round in 0..4 {
        log.0
            .lock()
            .entry(format!("part {}", round % 2))
            .or_default()
            .extend(1000 + round * 5000..1000 + (round + 1) * 5000);
        let shared = Arc::clone(&ledger);
        let engine = builder(&folder).workers(1 + round as usize).source("log", log.clone()).sink(
            "ledger",
            move |changes| {
                let mut ledger = shared.lock();
                ledger.calls += 1;
                assert_eq!(changes.flow(), Some("out"));
                if changes.starts_epoch() {
                    ledger.staged.clear();
                }
                if ledger.calls == 2 {
                    return Err("the database is away".into());
                } else if changes.epoch() > Some(ledger.stored.0) {
                    ledger.staged.extend(changes.rows().deserialize::<(i64,)>()?);
                }
                if let Some(epoch) = changes.completed_epoch() {
                    let staged = std::mem::take(&mut ledger.staged);
                    ledger.stored.0 = epoch;
                    ledger.stored.1.extend(staged);
                }
                Ok(())
            },
        );
        let engine = engine.open_blocking()?;
        engine
            .execute("CREATE TABLE t (v BIGINT) WITH ('connector' = 'custom:log'); CREATE TABLE out WITH ('connector' = 'custom:ledger') AS SELECT v FROM t")
            .run()?;
        // The other rounds end as in a crash.
        if round % 2 == 1 {
            engine.flush()?;
        }
    }
    assert_eq!(sorted(ledger.lock().stored.1.clone()), Vec::from_iter((1000..21_000).map(|value| (value,))));
    Ok(())
}

#[test]
fn an_operator_and_an_aggregate_see_each_row_once_whatever_befalls_them() {
    for_seeds(25, |mut rng| {
        let mut job = TestJob::builder().workers(2).batch_rows(rng.usize(1..6)).extensions_of(extended(Engine::builder())).start(
            "CREATE TABLE t (k BIGINT, v BIGINT, s BIGINT, ts AS TO_TIMESTAMP_LTZ(s, 0), WATERMARK FOR ts AS ts - INTERVAL '4' SECOND) WITH ('connector' = 'datagen');
             CREATE MATERIALIZED VIEW b AS SELECT k, EXTRACT(EPOCH FROM rowtime) AS s, total FROM bursts(TABLE t PARTITION BY k, DESCRIPTOR(ts));
             CREATE MATERIALIZED VIEW of_updates AS SELECT squares(total) AS n FROM (SELECT k, squares(v) AS total FROM t GROUP BY k)",
        )?;
        let rows: Vec<_> = (0..60).map(|second| (rng.i64(0..3), second - rng.i64(0..5), rng.i64(0..3) * 2)).collect();
        for (key, second, value) in &rows {
            job.push("t", &format!("{key},{value},{second}"))?;
            match rng.u8(..12) {
                0 => job.crash_at(CommitStep::ALL[rng.usize(..5)]).and_then(|()| job.restart_with_workers(rng.usize(1..4)))?,
                1..4 => job.barrier()?,
                _ => {}
            }
        }
        job.end_input("t").and_then(|()| job.barrier())?;
        let (mut bursts, mut squares) = (Vec::<(i64, i64, i64)>::new(), [0; 3]);
        for (key, second, value) in sorted(rows) {
            squares[key as usize] += value * value;
            match bursts.last_mut().filter(|(open, end, _)| *open == key && second <= *end) {
                Some((_, _, total)) => *total += value,
                None => bursts.push((key, second + 5, value)),
            }
        }
        assert_eq!(sorted(job.output("b")?), sorted(bursts.iter().map(|(key, end, total)| format!("+I,{key},{end},{total}")).collect()));
        assert_eq!(job.query("SELECT * FROM of_updates")?, [squares.iter().map(|total| total * total).sum::<i64>().to_string()]);
        assert_eq!(job.query("SELECT SUM(entries) FROM system.state_tables WHERE flow = 'b' AND operator NOT LIKE 'Scan%'")?, ["0"]);
        Ok::<_, tidegate::Error>(())
    })
    .into_iter()
    .for_each(Result::unwrap);
}

#[test]
fn a_sink_that_is_down_fails_a_flush_and_gets_everything_once_it_is_back() -> Result<()> {
    let (folder, rows) = (Folder::new(), Arc::new(Mutex::new(None::<usize>)));
    let shared = Arc::clone(&rows);
    let sink = move |changes: tidegate::Changes| {
        Ok(shared.lock().as_mut().map(|rows| *rows += changes.rows().len()).ok_or("it is away")?)
    };
    let engine = builder(&folder).sink("away", sink).open_blocking()?;
    engine.execute("CREATE TABLE t (v INT); CREATE TABLE out WITH ('connector' = 'custom:away') AS SELECT v FROM t; INSERT INTO t VALUES (1), (2)").run()?;
    assert_fails(engine.flush(), &["flow `out`", "it is away"]);
    *rows.lock() = Some(0);
    engine.flush()?;
    assert_eq!(*rows.lock(), Some(2));
    engine.close()
}

#[test]
fn a_sink_may_use_its_engine_but_not_wait_for_it() -> Result<()> {
    let (folder, slot) = (Folder::new(), Arc::new(Mutex::new(None::<tidegate::blocking::Engine>)));
    let shared = Arc::clone(&slot);
    let sink = move |_| {
        let engine = shared.lock().take().ok_or("it was called twice")?;
        let epoch = engine.execute("INSERT INTO seen VALUES (1, 2)").run()?;
        assert_eq!(pairs(&engine, "SELECT * FROM seen")?, [(1, 2)]);
        for outcome in [
            engine.flush(),
            engine.query("SELECT 1").after(epoch).run().map(drop),
            engine.execute("DROP FLOW out").run().map(drop),
            engine.close(),
        ] {
            assert_fails(outcome, &["wait for itself"]);
        }
        Ok(())
    };
    let engine = builder(&folder).sink("own", sink).open_blocking()?;
    *slot.lock() = Some(engine.clone());
    engine.execute("CREATE TABLE seen (k BIGINT, v BIGINT); CREATE TABLE out WITH ('connector' = 'custom:own') AS SELECT 1 AS v").run()?;
    engine.flush()?;
    assert!(slot.lock().is_none());
    engine.close()
}
