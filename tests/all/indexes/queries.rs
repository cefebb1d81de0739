//! Which indexes a query uses, and how.

use tidegate::Result;
use tidegate::blocking::Engine;

use super::{builder, metric, number, texts};
use crate::process::Folder;

/// Ten files of a hundred rows. `id` counts up, `day` is the file's number, and `zone` goes round.
fn engine_over_ten_files(folder: &Folder, indexes: &str) -> Result<Engine> {
    (0..10).for_each(|day| add(folder, day));
    let engine = builder(folder).open_blocking()?;
    let table = "CREATE TABLE t (id BIGINT, `day` DATE, zone STRING, note STRING) WITH ('connector' = 'filesystem', 'path' = 't', 'format' = 'csv')";
    engine.execute(&format!("{table}; {indexes}")).run()?;
    Ok(engine)
}

fn add(folder: &Folder, day: i64) {
    let row = |id| format!("{id},2026-01-{:02},z{},note {id}\n", day + 1, id % 7);
    folder.write(&format!("t/{day}.csv"), String::from_iter((day * 100..day * 100 + 100).map(row)));
}

/// Asserts how many rows pass `filter`, the index lines of its plan, and how many rows the scan hands on.
#[track_caller]
fn assert_reads(engine: &Engine, filter: &str, [rows, read]: [i64; 2], plan: &[&str]) {
    let select = format!("SELECT COUNT(note) FROM t WHERE {filter}");
    let lines = texts(engine, &format!("EXPLAIN {select}")).join("\n");
    let uses_index = |line: &&str| ["index", "Mask"].iter().any(|word| line.contains(word));
    let lines =
        Vec::from_iter(lines.lines().filter(uses_index).map(|line| line.trim().split(':').next().unwrap()));
    assert_eq!(lines, plan, "{filter}");
    let before = metric(engine, "tidegate_rows_in_total");
    assert_eq!(number(engine, &select), rows, "{filter}");
    assert_eq!(metric(engine, "tidegate_rows_in_total") - before, read as f64, "{filter}");
}

#[test]
fn a_covering_index_gives_the_rows_and_a_hybrid_scan_adds_what_it_lacks() -> Result<()> {
    let folder = Folder::new();
    let engine = engine_over_ten_files(&folder, "CREATE INDEX ids ON t (id) INCLUDE (note, zone)")?;
    let used = ["Rows of index ids"];
    assert_reads(&engine, "id = 512", [1, 1], &used);
    assert_reads(&engine, "id IN (1, 999, 5000, NULL) AND zone = 'z1'", [1, 2], &used);
    assert_reads(&engine, "id IN (1, NULL)", [1, 1], &used);
    assert_reads(&engine, "id > 95 AND id <= 105 OR id = 7", [11, 11], &used);
    assert_reads(&engine, "id + 1 = 8", [1, 1000], &[]);

    add(&folder, 10);
    std::fs::remove_file(folder.path("t/9.csv")).unwrap();
    let hybrid = [used[0], "Hybrid scan of the 1 of 10 files that are not indexed"];
    assert_reads(&engine, "id BETWEEN 899 AND 1000", [2, 101], &hybrid);
    assert_eq!(metric(&engine, "tidegate_index_rows_masked_total"), 100.0);
    (11..16).for_each(|day| add(&folder, day));
    assert_reads(&engine, "id = 512", [1, 1500], &[]);

    let read = metric(&engine, "tidegate_index_source_bytes_total");
    engine.execute("REFRESH INDEX ids QUICK").run()?;
    assert_eq!(metric(&engine, "tidegate_index_source_bytes_total"), read);
    engine.execute("REFRESH INDEX ids INCREMENTAL").run()?;
    let new: u64 = (10..16).map(|day| folder.path(&format!("t/{day}.csv")).metadata().unwrap().len()).sum();
    assert_eq!(metric(&engine, "tidegate_index_source_bytes_total"), read + new as f64);
    assert_reads(&engine, "id BETWEEN 899 AND 1000", [2, 2], &used);
    engine.execute("DROP INDEX ids").run()?;
    assert_reads(&engine, "id = 512", [1, 1500], &[]);
    engine.close()
}

#[test]
fn the_masks_of_several_indexes_combine() -> Result<()> {
    let (folder, indexes) = (Folder::new(), "CREATE INDEX ids ON t (id); CREATE INDEX days ON t (`day`)");
    let engine = engine_over_ten_files(&folder, indexes)?;
    let (ids, days) = ("Mask of index ids", "Mask of index days");
    assert_reads(&engine, "`day` = DATE '2026-01-03'", [100, 100], &[days]);
    assert_reads(&engine, "id < 250 AND `day` >= '2026-01-03'", [50, 100], &["Mask AND", ids, days]);
    assert_reads(&engine, "id = 5 OR `day` = DATE '2026-01-03'", [101, 200], &["Mask OR", ids, days]);
    let plan = ["Mask AND", ids, "Mask NOT", days];
    assert_reads(&engine, "id < 250 AND `day` <> DATE '2026-01-02'", [150, 200], &plan);
    engine.close()
}
