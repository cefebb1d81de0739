use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray};
use proptest::prelude::*;
use tidegate_actors::Result;
use tidegate_actors::message::{Chunk, SourcePolicy};
use tidegate_actors::rejects::Rejects;

use super::decoder::Split;
use super::*;
use crate::catalog::{Column, SqlType};
use crate::seeded;

fn decoder(format: Format, types: &[SqlType]) -> Decoder {
    let columns: Vec<_> =
        types.iter().zip(["a", "b"]).map(|(sql_type, name)| Column::new(name, sql_type.clone())).collect();
    Decoder {
        key: Vec::new(),
        is_timed: false,
        options: FormatOptions::plain(format),
        wanted: (0..columns.len()).collect(),
        columns,
        source: Arc::default(),
    }
}

fn decode(decoder: &Decoder, text: &[u8], rejects: &mut Rejects) -> Result<Chunk> {
    let layout = Arc::new(Layout::by_position(b',', decoder.columns.len()));
    decoder
        .decode(TextBlock { text: text.into(), layout, name: "f".into(), first_line: 1, offset: 0 }, rejects)
}

/// One value, as it is written again; or `None` if it is malformed.
fn value(sql_type: SqlType, text: &str) -> Option<String> {
    let chunk = decode(&decoder(Format::Csv, &[sql_type]), text.as_bytes(), &mut Rejects::new(0)).ok()?;
    RowWriter::new(Style::Csv(b','), vec!["a".into()]).lines(&chunk).unwrap().pop()
}

fn check(sql_type: SqlType, good: &[(&str, &str)], bad: &[&str]) {
    good.iter().for_each(|(text, expected)| {
        assert_eq!(value(sql_type.clone(), text).as_deref(), Some(*expected), "{text}")
    });
    bad.iter().for_each(|text| assert_eq!(value(sql_type.clone(), text), None, "{text}"));
}

#[test]
fn integers_are_exact_or_malformed() {
    let good = [
        ("007", "7"),
        (" -5 ", "-5"),
        ("+5", "5"),
        ("3.0", "3"),
        ("NA", ""),
        ("-9223372036854775808", "-9223372036854775808"),
    ];
    check(SqlType::BigInt, &good, &["9223372036854775808", "3.5", "3.000", "1e3", "1 000", "-", "\"1,000\""]);
    check(SqlType::TinyInt, &[("127", "127")], &["128"]);
}

#[test]
fn decimals_round_half_up_and_keep_their_precision() {
    let good = [
        ("1.005", "1.01"),
        ("-1.005", "-1.01"),
        ("1.0049", "1.00"),
        (".5", "0.50"),
        ("1e2", "100.00"),
        ("5e-3", "0.01"),
        ("5e-4", "0.00"),
        ("0e999", "0.00"),
    ];
    check(SqlType::Decimal(5, 2), &good, &["1000", "999.995", ".", "1.2.3", "1e", "1e999", "--1", "1.00x"]);
}

#[test]
fn times_are_year_first_and_convert_to_utc() {
    let good = [
        ("2026-01-01", "2026-01-01T00:00:00"),
        ("2026/1/2 3:04", "2026-01-02T03:04:00"),
        ("2026-01-01T02:00:02.5+02:00", "2026-01-01T00:00:02.500"),
        ("2026-01-01 00:00:00.1239 -0130", "2026-01-01T01:30:00.123"),
        ("1969-12-31 23:59:59.999Z", "1969-12-31T23:59:59.999"),
    ];
    let bad = [
        "03/04/2026",
        "2026-02-30",
        "2026-01-01 24:00",
        "2026-01-01 10:00 PM",
        "2026-01-01 00:00:00.",
        "1767225600",
        "2026-01/01",
    ];
    check(SqlType::Timestamp(3), &good, &bad);
    check(SqlType::Date, &[("1969-12-31", "1969-12-31")], &["2026-01-01 10:00"]);
}

#[test]
fn a_line_number_counts_the_breaks_inside_quotes() {
    let text = b"\"x\ny\",1\n\nz,many\n";
    let error = decode(&decoder(Format::Csv, &[SqlType::String, SqlType::Int]), text, &mut Rejects::new(0))
        .unwrap_err();
    assert!(
        error.to_string().starts_with("f, line 4, column `b`: \"many\" is not an INT; fix the record"),
        "{error}"
    );
}

#[test]
fn data_above_a_row_that_looks_like_the_header_is_not_skipped() {
    let decoder = decoder(Format::Csv, &[SqlType::String, SqlType::String]);
    let start = |text: &str| {
        decoder
            .inspect("f", Sample { text: text.as_bytes(), is_whole: true, is_sink_file: false })
            .unwrap()
            .unwrap()
            .1
    };
    assert_eq!([start("x,y\na,b\n"), start("Title\n\nB, a\nx,y\n"), start("a,x\n")], [0, 12, 0]);
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn strings_survive_being_written_framed_anywhere_and_read(is_csv: bool, cut: prop::sample::Index, rows in prop::collection::vec(("[a,\"\n\r é\\\\]{0,14}", prop::option::of("[a,\"\n]{0,3}")), 1..8)) {
        let (format, style) = if is_csv { (Format::Csv, Style::Csv(b',')) } else { (Format::Json, Style::Json) };
        let columns: Vec<ArrayRef> = vec![Arc::new(StringViewArray::from_iter_values(rows.iter().map(|row| &row.0))), Arc::new(rows.iter().map(|row| row.1.as_deref()).collect::<StringViewArray>())];
        let mut text = Vec::new();
        RowWriter::new(style, vec!["a".into(), "b".into()]).write(&Chunk::new(columns.clone(), rows.len()).unwrap(), &mut text).unwrap();

        let decoder = decoder(format, &[SqlType::String, SqlType::String]);
        let (first, second) = text.split_at(decoder.frame(&Layout::by_position(b',', 2), &text[..=cut.index(text.len())], false).unwrap());
        let [first, second] = [first, second].map(|text| decode(&decoder, text, &mut Rejects::new(0)).unwrap());
        for (index, column) in columns.iter().enumerate() {
            prop_assert_eq!(&arrow::compute::concat(&[&first.columns()[index], &second.columns()[index]]).unwrap(), column);
        }
    }

    #[test]
    fn any_bytes_give_valid_columns_and_both_ways_of_splitting_agree(lines in prop::collection::vec(prop::collection::vec(prop::sample::select(b"aaaaaaaaaa,,\r\"\xc3\xa9".to_vec()), 0..30), 0..4)) {
        let text: Vec<u8> = lines.into_iter().flat_map(|line| line.into_iter().chain([b'\n'])).collect();
        let lenient = Decoder { source: Arc::new(SourcePolicy { reject_errors: true, ..Default::default() }), ..decoder(Format::Csv, &[SqlType::String, SqlType::String]) };
        for column in decode(&lenient, &text, &mut Rejects::new(9)).unwrap().columns() {
            column.to_data().validate_full().unwrap();
        }
        let layout = Layout::by_position(b',', 2);
        if let Some(in_place) = csv::split_in_place(&text.as_slice().into(), &layout) {
            let read = |split: Split, field| cells::ColumnReader { cells: &split.cells, field, column: &lenient.columns[0], options: &lenient.options, decimal_comma: false, faults: &mut BTreeMap::new() }.read();
            let copied = csv::split_by_copying(&text, &layout);
            prop_assert_eq!(&in_place.spans, &copied.spans);
            prop_assert_eq!(&read(in_place, 1), &read(copied, 1));
        }
    }
}

#[test]
fn no_file_makes_framing_or_decoding_panic() {
    let csv = ["a,b\nx,1.5\n\"y\"\"\n\",2\n", "\u{feff}Title\r\n\r\nB;a\r\n1,5;é\r\n", "x\t1e2\ny\tNA"];
    let json = [
        "{\"a\": \"x\\u00e9\", \"b\": 1.5}\n{\"A\": [1, {\"c\": null}]}\n",
        "[{\"a\": \"]\"},\n {\"b\": \"2\"}]",
    ];
    let changes =
        ["{\"op\": \"u\", \"before\": {\"a\": \"x\", \"b\": 1}, \"after\": {\"a\": \"x\", \"b\": 2}}\n"];
    for (format, seeds) in [(Format::Csv, &csv[..]), (Format::Json, &json), (Format::DebeziumJson, &changes)]
    {
        let source = Arc::new(SourcePolicy { reject_errors: true, ..Default::default() });
        let decoder = Decoder { source, ..decoder(format, &[SqlType::String, SqlType::Decimal(5, 2)]) };
        crate::fuzz::fuzz(seeds, |text| {
            let is_whole = text.len().is_multiple_of(2);
            let Ok(Some((layout, start))) =
                decoder.inspect("f", Sample { text, is_whole, is_sink_file: false })
            else {
                return false;
            };
            let Ok(length) = decoder.frame(&layout, &text[start..], is_whole) else { return false };
            let text = text[start..][..length].into();
            let block =
                TextBlock { text, layout: Arc::new(layout), name: "f".into(), first_line: 1, offset: 0 };
            let Ok(chunk) = decoder.decode(block, &mut Rejects::new(9)) else { return false };
            chunk.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
            !chunk.is_empty()
        });
    }
}
