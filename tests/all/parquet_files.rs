//! Parquet files that no `SELECT` makes.

use std::sync::Arc;

use parquet::data_type::{DataType, Int64Type, Int96, Int96Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::process::Folder;

/// A plain file with one required column `v` of this type.
fn file<T: DataType>(physical: &str, values: &[T::T]) -> Vec<u8> {
    let schema = Arc::new(parse_message_type(&format!("message m {{ required {physical} v; }}")).unwrap());
    let properties = Arc::new(WriterProperties::builder().set_dictionary_enabled(false).build());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<T>().write_batch(values, None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    writer.into_inner().unwrap()
}

fn table(sql_type: &str) -> String {
    format!(
        "CREATE TABLE t (v {sql_type}) WITH ('connector' = 'filesystem', 'path' = 't', 'format' = 'parquet');"
    )
}

#[test]
fn a_file_that_differs_only_in_its_middle_is_new() {
    let (folder, mut values) = (Folder::new(), vec![0; 30_000]);
    (values[0], values[1]) = (-9, 9);
    let job = table("BIGINT") + "CREATE MATERIALIZED VIEW m AS SELECT SUM(v) AS s FROM t; SELECT * FROM m";
    for (name, middle, sum) in [("a", 1, "1"), ("a", 1, "1"), ("a", 2, "3"), ("b", 2, "3"), ("c", 4, "7")] {
        values[15_000] = middle;
        _ = std::fs::remove_dir_all(folder.path("t"));
        folder.write(&format!("t/{name}.parquet"), file::<Int64Type>("int64", &values));
        assert_eq!(folder.run(&job, "--state state").lines(), ["s", sum], "{name}, {middle}");
    }
}

#[test]
fn int96_times_keep_their_year_and_round_down() {
    // Nanoseconds of the day, and the Julian day.
    let time = |nanos: u64, day: u32| Int96::from(vec![nanos as u32, (nanos >> 32) as u32, day]);
    let (folder, times) = (Folder::new(), [time(0, 5_373_484), time(86_399_999_999_000, 2_440_587)]);
    folder.write("t/a.parquet", file::<Int96Type>("int96", &times));
    let select = |sql_type| folder.run(&(table(sql_type) + "SELECT v FROM t ORDER BY v"), "");
    assert_eq!(select("TIMESTAMP(3)").lines(), ["v", "1969-12-31T23:59:59.999", "9999-12-31T00:00:00"]);
    select("TIMESTAMP(9)").assert_says(1, &["9999-12-31", "a lower precision"]);
}
