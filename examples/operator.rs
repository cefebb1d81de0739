//! A keyed operator with typed state and timers, and a test of it that injects barriers and a crash.
//!
//! ```sh
//! cargo run --example operator
//! cargo test --example operator
//! ```

use serde::{Deserialize, Serialize};
use tidegate::extend::{BoxError, Context, KeyedOperator};
use tidegate::{Engine, EngineBuilder};

const PATIENCE_MS: i64 = 60_000;
const FLOW: &str = "CREATE MATERIALIZED VIEW overheated AS
    SELECT machine, peak, rowtime FROM overheating(TABLE readings PARTITION BY machine, DESCRIPTOR(ts))";

/// Reports a machine once when it has stayed above `celsius` for a minute, even if it has stopped sending.
struct Overheating {
    celsius: f64,
}

#[derive(Deserialize)]
struct Reading {
    celsius: f64,
}

/// A machine has this state only while it is hot.
#[derive(Serialize, Deserialize)]
struct Hot {
    since: i64,
    peak: f64,
}

impl KeyedOperator for Overheating {
    type Input = Reading;
    type State = Hot;
    type Output = (f64,);

    fn on_row(&self, Reading { celsius }: Reading, context: &mut Context<Self>) -> Result<(), BoxError> {
        let now = context.time().ok_or("call it with a DESCRIPTOR")?;
        match context.state() {
            state if celsius <= self.celsius => *state = None,
            Some(hot) => hot.peak = hot.peak.max(celsius),
            None => {
                *context.state() = Some(Hot { since: now, peak: celsius });
                context.set_timer(now + PATIENCE_MS);
            }
        }
        // A machine that is never heard from again leaves nothing behind.
        context.keep_state_until(now + 60 * PATIENCE_MS);
        Ok(())
    }

    fn on_timer(&self, context: &mut Context<Self>) -> Result<(), BoxError> {
        let now = context.time();
        // The timer of an earlier spell still fires, and is passed over.
        if let Some(Hot { since, peak }) = *context.state()
            && now == Some(since + PATIENCE_MS)
        {
            context.emit((peak,));
        }
        Ok(())
    }
}

fn builder() -> EngineBuilder {
    Engine::builder().operator("overheating RETURNS ROW<peak DOUBLE>", Overheating { celsius: 90.0 })
}

fn main() -> tidegate::Result<()> {
    let engine = builder().open_blocking()?;
    engine
        .execute(
            "CREATE TABLE readings (machine STRING, celsius DOUBLE, ts TIMESTAMP(3), WATERMARK FOR ts AS ts)",
        )
        .run()?;
    engine.execute(FLOW).run()?;
    let epoch = engine.table("readings")?.append([
        ("press", 95.0, "2026-01-01T09:00:00"),
        ("lathe", 92.0, "2026-01-01T09:00:10"),
        ("press", 99.5, "2026-01-01T09:00:30"),
        ("lathe", 70.0, "2026-01-01T09:00:40"),
        ("lathe", 65.0, "2026-01-01T09:02:00"),
    ])?;
    for (machine, peak, time) in
        engine.query("SELECT * FROM overheated").after(epoch).run()?.deserialize::<(String, f64, String)>()?
    {
        println!("{time}: {machine} has been hot for a minute, and reached {peak} °C");
    }
    engine.close()
}

#[test]
fn a_timer_fires_once_whenever_the_crash_comes() -> tidegate::Result<()> {
    use tidegate::testing::{CommitStep, TestJob};

    for &step in CommitStep::ALL {
        let mut job = TestJob::builder().extensions_of(builder()).start(
            "CREATE TABLE readings (machine STRING, celsius DOUBLE, ts TIMESTAMP(3), WATERMARK FOR ts AS ts)
               WITH ('connector' = 'filesystem', 'path' = 'readings/', 'format' = 'csv')",
        )?;
        job.execute(FLOW)?;
        job.push("readings", "press,95,2026-01-01 09:00:00\npress,99.5,2026-01-01 09:00:30")?;
        job.barrier()?;
        assert!(job.output("overheated")?.is_empty());

        job.watermark("readings", "2026-01-01 09:05:00")?;
        job.crash_at(step)?;
        job.restart_with_workers(3)?;
        job.barrier()?;
        assert_eq!(job.output("overheated")?, ["+I,press,99.5,2026-01-01T09:01:00"]);

        let entries = "SELECT entries FROM system.state_tables WHERE operator LIKE 'Run overheating%'";
        assert_ne!(job.query(entries)?, ["0"]);
        job.watermark("readings", "2026-01-01 11:00:00")?;
        job.barrier()?;
        assert_eq!(job.query(entries)?, ["0"]);
    }
    Ok(())
}
