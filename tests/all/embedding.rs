//! The engine in a program: writes, queries and subscriptions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tidegate::blocking::{Engine, Subscription};
use tidegate::{EngineBuilder, Epoch, ErrorKind, Result};

use crate::process::{Folder, sorted, wait_for};

const TOTALS: &str = "CREATE TABLE t (k BIGINT, v BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
    CREATE MATERIALIZED VIEW totals AS SELECT k, SUM(v) AS total FROM t GROUP BY k";

/// No checkpoint comes by the interval, so a test passes only if each is asked for.
pub fn builder(folder: &Folder) -> EngineBuilder {
    tidegate::Engine::builder()
        .state_dir(folder.path("state"))
        .base_dir(folder.path(""))
        .workers(2)
        .checkpoint_interval(Duration::from_secs(3600))
}

pub fn pairs(engine: &Engine, sql: &str) -> Result<Vec<(i64, i64)>> {
    Ok(sorted(engine.query(sql).run()?.deserialize()?))
}

pub fn metric(engine: &Engine, name: &str) -> f64 {
    let page = engine.render_metrics();
    let series = page.lines().filter(|line| line.starts_with(name));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, parts: &[&str]) {
    let error = outcome.unwrap_err().to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "no {parts:?} in {error:?}");
}

/// Applies changes to `rows` until they are `wanted`, and returns that epoch.
fn follow(
    subscription: &mut Subscription,
    rows: &mut BTreeMap<i64, i64>,
    wanted: &[(i64, i64)],
) -> Result<Epoch> {
    loop {
        let changes = subscription.next().unwrap()?;
        for ((key, value), kind) in
            changes.rows().deserialize::<(i64, i64)>()?.into_iter().zip(changes.kinds())
        {
            match kind.retracts() {
                true => assert_eq!(rows.remove(&key), Some(value)),
                false => assert_eq!(rows.insert(key, value), None),
            }
        }
        if let Some(epoch) = changes.completed_epoch().filter(|_| Vec::from_iter(rows.clone()) == wanted) {
            return Ok(epoch);
        }
    }
}

#[test]
fn flows_subscriptions_and_producers_resume_after_the_engine_is_dropped() -> Result<()> {
    let (folder, mut seen) = (Folder::new(), BTreeMap::new());
    let engine = builder(&folder).open_blocking()?;
    engine.execute(TOTALS).run()?;
    let mut subscription = engine.subscribe("totals").run()?;
    engine.table("t")?.append_once("till", 1, [(1, 5, 0), (2, 7, 0)])?;
    let processed = follow(&mut subscription, &mut seen, &[(1, 5), (2, 7)])?;
    engine.table("t")?.append_once("till", 2, [(1, 10, 0)])?;
    drop(engine);

    let engine = builder(&folder).workers(3).open_blocking()?;
    let table = engine.table("t")?;
    table.append_once("till", 2, [(1, 10, 0)])?;
    table.append_once("other till", 2, [(3, 1, 0)])?;
    assert!(
        follow(
            &mut engine.subscribe("totals").after(processed).run()?,
            &mut seen,
            &[(1, 15), (2, 7), (3, 1)]
        )? > processed
    );
    engine.close()?;
    assert_eq!(table.append([(1, 1, 0)]).unwrap_err().kind(), ErrorKind::Unavailable);
    Ok(())
}

#[test]
fn a_subscription_past_the_log_is_an_error() -> Result<()> {
    let folder = Folder::new();
    let engine = builder(&folder).open_blocking()?;
    engine.execute("CREATE TABLE t (k BIGINT, v BIGINT) WITH ('log.max-size' = '1B')").run()?;
    let first = engine.table("t")?.append([(1, 1)])?;
    (2..5).try_for_each(|key| engine.table("t")?.append([(key, 1)]).map(drop))?;
    engine.flush()?;
    assert_fails(engine.subscribe("t").after(first).run(), &["left its log", "backfill"]);
    follow(
        &mut engine.subscribe("t").backfill().run()?,
        &mut BTreeMap::new(),
        &[(1, 1), (2, 1), (3, 1), (4, 1)],
    )?;
    engine.close()
}

#[test]
fn views_and_subscriptions_backfill_while_writes_go_on() -> Result<()> {
    let folder = Folder::new();
    let engine = builder(&folder).open_blocking()?;
    engine.execute("CREATE TABLE t (k BIGINT PRIMARY KEY, v BIGINT); CREATE MATERIALIZED VIEW twice AS SELECT k, v * 2 AS v FROM t").run()?;
    let (table, is_done) = (engine.table("t")?, AtomicBool::new(false));
    table.append(Vec::from_iter((0..20_000).map(|key| (key, 1))))?;
    let mut subscription = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut rng = fastrand::Rng::with_seed(1);
            while !is_done.load(SeqCst) {
                table.append([(); 20].map(|()| (rng.i64(0..21_000), rng.i64(0..100)))).unwrap();
                engine.execute("DELETE FROM t WHERE k = $1").bind(rng.i64(0..20_000)).run().unwrap();
            }
        });
        let define = || {
            for (view, source) in [("of_table", "t"), ("of_view", "twice")] {
                engine.execute(&format!("CREATE MATERIALIZED VIEW {view} AS SELECT k % 7 AS k, SUM(v) AS v FROM {source} GROUP BY k % 7")).run()?;
            }
            engine.flush()?;
            engine.subscribe("twice").backfill().run()
        };
        let subscription = define();
        is_done.store(true, SeqCst);
        subscription
    })?;
    engine.flush()?;
    assert_eq!(
        pairs(&engine, "SELECT * FROM of_table")?,
        pairs(&engine, "SELECT k % 7, SUM(v) FROM t GROUP BY k % 7")?
    );
    assert_eq!(
        pairs(&engine, "SELECT * FROM of_view")?,
        pairs(&engine, "SELECT k % 7, SUM(v) * 2 FROM t GROUP BY k % 7")?
    );
    follow(&mut subscription, &mut BTreeMap::new(), &pairs(&engine, "SELECT k, v * 2 FROM t")?)?;
    engine.close()
}

#[tokio::test]
async fn each_of_many_tasks_reads_its_own_writes_through_two_views() -> Result<()> {
    let folder = Folder::new();
    let engine = builder(&folder).open().await?;
    engine.execute(TOTALS).await?;
    engine.execute("CREATE MATERIALIZED VIEW doubled AS SELECT k, total * 2 AS total FROM totals").await?;
    let write_and_read = |key: i64| {
        let engine = engine.clone();
        tokio::spawn(async move {
            for count in 1..=10 {
                let epoch = engine.table("t")?.append([(key, 1, 0)]).await?;
                let rows =
                    engine.query("SELECT total FROM doubled WHERE k = $1").bind(key).after(epoch).await?;
                assert_eq!(rows.deserialize::<(i64,)>()?, [(2 * count,)]);
            }
            Ok::<_, tidegate::Error>(())
        })
    };
    futures::future::join_all((0..8).map(write_and_read))
        .await
        .into_iter()
        .try_for_each(|outcome| outcome.unwrap())?;
    let plan =
        engine.query("EXPLAIN SELECT total FROM doubled WHERE k = 1").await?.deserialize::<(String,)>()?;
    assert!(plan.iter().any(|(line,)| line.contains("one row by its key")), "{plan:?}");
    engine.close().await
}

#[test]
fn an_uncommitted_subscriber_causes_no_barrier_where_no_output_waits_for_one() -> Result<()> {
    let first =
        "(SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY seen) AS place FROM t) WHERE place = 1";
    for from in ["t WHERE k > 0", first] {
        let folder = Folder::new();
        let engine = builder(&folder).open_blocking()?;
        let table = "CREATE TABLE t (k BIGINT, seen AS PROCTIME())";
        engine.execute(&format!("{table}; CREATE MATERIALIZED VIEW v AS SELECT k FROM {from}")).run()?;
        engine.flush()?;
        let mut changes = engine.subscribe("v").uncommitted().run()?;
        let before = metric(&engine, "tidegate_barriers_total");
        for k in 1..20 {
            engine.table("t")?.send([(k,)])?;
            assert_eq!(changes.next().unwrap()?.rows().deserialize::<(i64,)>()?, [(k,)]);
        }
        assert_eq!(metric(&engine, "tidegate_barriers_total"), before, "{from}");
        engine.close()?;
    }
    Ok(())
}

#[test]
fn a_view_with_no_key_follows_updates_and_deletes_of_equal_rows() -> Result<()> {
    let folder = Folder::new();
    let engine = builder(&folder).open_blocking()?;
    let script = "CREATE TABLE t (k BIGINT, v BIGINT, w BIGINT);
        CREATE MATERIALIZED VIEW low AS SELECT k, v FROM t WHERE v < 9;
        INSERT INTO t VALUES (1, 1, 0), (1, 1, 1), (2, 2, 0), (3, 9, 0), (4, 4, 0);
        UPDATE t SET w = 5 WHERE k = 1; UPDATE t SET v = 11 - v WHERE k IN (2, 3); DELETE FROM t WHERE k = 4";
    engine.execute(script).run()?;
    engine.flush()?;
    assert_eq!(pairs(&engine, "SELECT * FROM low")?, [(1, 1), (1, 1), (3, 2)]);
    assert_eq!(metric(&engine, "tidegate_unmatched_retractions_total"), 0.0);
    engine.close()
}

#[test]
fn an_uncommitted_subscriber_needs_no_checkpoint_interval() -> Result<()> {
    let folder = Folder::new();
    let engine = builder(&folder).open_blocking()?;
    engine.execute(&format!("{TOTALS}; CREATE MATERIALIZED VIEW copy AS SELECT k, v FROM t")).run()?;
    for view in ["copy", "totals"] {
        let mut subscription = engine.subscribe(view).uncommitted().run()?;
        engine.table("t")?.send([(view.len() as i64, 5, 0)])?;
        wait_for("the row", || {
            subscription
                .next()?
                .unwrap()
                .rows()
                .deserialize()
                .unwrap()
                .contains(&(view.len(), 5))
                .then_some(())
        });
    }
    engine.close()
}

#[test]
fn rows_of_every_type_come_back_as_they_went_in() -> Result<()> {
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    struct Buyer {
        name: String,
        vip: Option<bool>,
    }
    #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
    struct Order {
        id: u32,
        price: String,
        weight: Option<f32>,
        day: String,
        placed: i64,
        buyer: Option<Buyer>,
        tags: Vec<String>,
        counts: BTreeMap<String, i16>,
    }
    let folder = Folder::new();
    let engine = builder(&folder).open_blocking()?;
    engine
        .execute(
            "CREATE TABLE orders (ID BIGINT NOT NULL, price DECIMAL(8, 2), weight FLOAT, `day` DATE, placed TIMESTAMP_LTZ(3),
               buyer ROW<name STRING, vip BOOLEAN>, tags ARRAY<STRING>, counts MAP<STRING, SMALLINT>);
             CREATE MATERIALIZED VIEW joined AS SELECT a.id, a.price, a.weight, a.`day`, a.placed, b.buyer, b.tags, b.counts
               FROM orders a JOIN orders b ON a.id = b.id",
        )
        .run()?;
    let full = Order {
        id: 1,
        price: "12.50".into(),
        weight: Some(0.5),
        day: "2026-03-01".into(),
        placed: 9000,
        buyer: Some(Buyer { name: "Zoë \0 O'Neill".into(), vip: None }),
        tags: vec!["a".into(), String::new()],
        counts: [("x".into(), -3)].into(),
    };
    let orders = [
        full.clone(),
        Order { id: 2, weight: None, buyer: None, tags: Vec::new(), counts: BTreeMap::new(), ..full.clone() },
    ];
    let (table, at) = (engine.table("orders")?, SystemTime::UNIX_EPOCH + Duration::from_secs(9));
    let rows = engine
        .query("SELECT * FROM joined WHERE placed = $1 ORDER BY id")
        .bind(at)
        .after(table.append(&orders)?)
        .run()?;
    assert_eq!(rows.deserialize::<Order>()?, orders);

    assert_fails(table.append([full.clone(), Order { price: "1e9".into(), ..full }]), &["orders", "price"]);
    assert_fails(
        table.append([serde_json::json!({"id": 1}), serde_json::json!({"id": 2, "wieght": 3})]),
        &["wieght", "did you mean"],
    );
    assert_fails(table.append([serde_json::json!({"weight": 1.5})]), &["NOT NULL"]);
    assert_fails(engine.query("SELECT $1, $2").bind(1).run(), &["$2"]);
    table.append([
        serde_json::json!({"id": 3, "placed": "2026-01-01 09:00:00"}),
        serde_json::json!({"id": 4, "Weight": 2, "buyer": {"NAME": "n"}}),
    ])?;
    assert_fails(table.append([serde_json::json!({"id": 5, "buyer": {"nmae": "n"}})]), &["nmae"]);
    assert_fails(table.append([serde_json::json!({"id": 5, "placed": "20260101"})]), &["placed"]);
    assert_eq!(
        engine.query("SELECT buyer.name FROM orders WHERE id = 4").run()?.deserialize::<(String,)>()?,
        [("n".into(),)]
    );
    assert_fails(
        engine.query("SELECT CAST(2147483647 AS DATE)").run()?.deserialize::<(String,)>(),
        &["out of range"],
    );
    engine.execute("CREATE TABLE times (a TIMESTAMP_LTZ(3), b TIMESTAMP(3))").run()?;
    engine.table("times")?.append([(Some(at + Duration::from_micros(1500)), 7u8), (None, 8)])?;
    assert_eq!(pairs(&engine, "SELECT a, b FROM times WHERE a IS NOT NULL")?, [(9001, 7)]);
    assert_eq!(pairs(&engine, "SELECT COUNT(*), COUNT(a) FROM times")?, [(2, 1)]);
    assert_eq!(
        engine
            .query("SELECT b FROM times ORDER BY $1, b DESC LIMIT $1")
            .bind(1)
            .run()?
            .deserialize::<(i64,)>()?,
        [(8,)]
    );
    rows.batches().iter().try_for_each(|batch| table.append(batch).map(drop))?;
    assert_eq!(pairs(&engine, "SELECT SUM(id), COUNT(weight) FROM orders")?, [(13, 3)]);
    engine.close()
}

#[test]
fn two_engines_in_one_process_do_not_meet() -> Result<()> {
    let folders = [Folder::new(), Folder::new()];
    let first = builder(&folders[0]).function("own() RETURNS BIGINT", |(): ()| Ok(1)).open_blocking()?;
    let second = builder(&folders[1]).open_blocking()?;
    for (engine, rows) in [(&first, 1), (&second, 2)] {
        engine.execute(TOTALS).run()?;
        engine.table("t")?.append(vec![(1, 1, 0); rows])?;
        engine.flush()?;
    }
    first.execute("SET 'table.local-time-zone' = '+02:00'").run()?;
    let hour = "SELECT total, CAST(HOUR(TO_TIMESTAMP_LTZ(0, 0)) AS BIGINT) FROM totals";
    assert_eq!([pairs(&first, hour)?, pairs(&second, hour)?], [[(1, 2)], [(2, 0)]]);
    assert_eq!(pairs(&first, "SELECT own(), 1")?, [(1, 1)]);
    assert_fails(second.query("SELECT own()").run(), &["own"]);
    assert!(
        first.render_metrics().contains("source=\"t\"} 1\n")
            && second.render_metrics().contains("source=\"t\"} 2\n")
    );
    first.close()?;
    second.table("t")?.append([(1, 1, 0)])?;
    second.flush()?;
    assert_eq!(pairs(&second, "SELECT * FROM totals")?, [(1, 3)]);
    second.close()
}

#[test]
fn a_programs_recorder_gets_the_metrics() -> Result<()> {
    let (folder, recorder) =
        (Folder::new(), metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder());
    let (page, engine) = (recorder.handle(), builder(&folder).recorder(Arc::new(recorder)).open_blocking()?);
    engine.execute(&format!("{TOTALS}; INSERT INTO t VALUES (1, 1, NULL)")).run()?;
    engine.flush()?;
    assert!(page.render().contains("tidegate_rows_out_total{flow=\"totals\"} 1\n"), "{}", page.render());
    engine.close()
}

#[test]
fn dropping_a_table_ends_its_writers_and_subscribers() -> Result<()> {
    let folder = Folder::new();
    let engine = builder(&folder).open_blocking()?;
    engine.execute(TOTALS).run()?;
    let (table, mut subscription) = (engine.table("t")?, engine.subscribe("totals").run()?);
    engine.execute("ALTER TABLE t RENAME TO u").run()?;
    table.append([(1, 2, 0)])?;
    follow(&mut subscription, &mut BTreeMap::new(), &[(1, 2)])?;
    engine.execute("DROP TABLE u CASCADE").run()?;
    assert_fails(table.append([(1, 1, 0)]), &["dropped"]);
    assert_fails(subscription.next().unwrap(), &["`totals` was dropped"]);
    assert!(subscription.next().is_none());
    engine.close()
}

#[test]
fn an_epoch_from_before_a_view_was_made_again_is_gone_also_after_a_restart() -> Result<()> {
    let folder = Folder::new();
    let fill = |engine: &Engine| {
        engine.execute(&format!("{TOTALS}; INSERT INTO t VALUES (1, 1, NULL)")).run()?;
        follow(&mut engine.subscribe("totals").backfill().run()?, &mut BTreeMap::new(), &[(1, 1)])
    };
    let engine = builder(&folder).open_blocking()?;
    let old = fill(&engine)?;
    engine.execute("DROP TABLE t CASCADE").run()?;
    engine.close()?;
    let engine = builder(&folder).open_blocking()?;
    assert!(fill(&engine)? > old);
    assert_eq!(engine.subscribe("totals").after(old).run().unwrap_err().kind(), ErrorKind::Gone);
    engine.close()
}

#[test]
fn a_query_that_races_a_reset_gives_the_old_answer_or_the_new() -> Result<()> {
    let (folder, is_done) = (Folder::new(), AtomicBool::new(false));
    let engine = builder(&folder).open_blocking()?;
    let view = |call| format!("CREATE OR REPLACE MATERIALIZED VIEW m AS SELECT {call}(v) AS v FROM t");
    engine.execute("SET 'flow.on-mismatch' = 'reset-state'; CREATE TABLE t (v BIGINT); INSERT INTO t VALUES (2), (3)").run()?;
    let epoch = engine.execute(&view("MIN")).run()?;
    std::thread::scope(|scope| {
        let replacing = scope.spawn(|| {
            let outcome = ["MAX", "MIN"]
                .repeat(10)
                .into_iter()
                .try_for_each(|call| engine.execute(&view(call)).run().and_then(|_| engine.flush()));
            is_done.store(true, SeqCst);
            outcome
        });
        while !is_done.load(SeqCst) {
            let rows = engine.query("SELECT v FROM m").after(epoch).run()?.deserialize::<(i64,)>()?;
            assert!(matches!(rows[..], [(2 | 3,)]), "{rows:?}");
        }
        replacing.join().unwrap()
    })?;
    engine.close()
}
