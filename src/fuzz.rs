//! A seeded fuzzer for the parsers that are Tidegate's own. `PROPTEST_CASES` raises how many inputs each gets.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Decimal128Array, ListArray, StringViewArray};
use arrow::datatypes::Int32Type;
use fastrand::Rng;
use tidegate_actors::state::RowCodec;

use crate::mask::{RowIdMask, RowIdTreeMap};

const TRICKY: &[&[u8]] = &[
    b"\0",
    b"\xff",
    b"\xff\xff\xff\x7f",
    b"\"",
    b"'",
    b"`",
    b"\\",
    b"\n",
    b"\r",
    b",",
    b";",
    b"(",
    b")",
    b"[",
    b"{",
    b"<",
    b"--",
    b"/*",
    b"-1",
    b"99999999999999999999",
    b"1e999",
    "é".as_bytes(),
    "\u{2003}".as_bytes(),
    "\u{feff}".as_bytes(),
];

fn piece(rng: &mut Rng, length: usize) -> std::ops::Range<usize> {
    let (start, most) = (rng.usize(..=length), 1 << rng.u8(..7));
    start..length.min(start + rng.usize(..=most))
}

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>, other: &[u8]) {
    let place = piece(rng, bytes.len());
    let (place, with) = match rng.u8(..7) {
        0 => (place, Vec::new()),
        1 => (place.start..bytes.len(), Vec::new()),
        2 => (place.start..bytes.len().min(place.start + 1), vec![rng.u8(..)]),
        3 => (place.start..place.start, bytes[place].repeat(1 << rng.u8(..9))),
        4 => (place, other[piece(rng, other.len())].to_vec()),
        _ => (place.start..place.start, TRICKY[rng.usize(..TRICKY.len())].to_vec()),
    };
    bytes.splice(place, with);
}

/// Feeds mutants of `seeds` to `parse`, which says whether it took one. It must not panic, and must both take and refuse some.
pub(crate) fn fuzz(seeds: &[impl AsRef<[u8]>], mut parse: impl FnMut(&[u8]) -> bool) {
    let cases = std::env::var("PROPTEST_CASES").map_or(0, |cases| cases.parse().unwrap()).max(3000);
    let (mut rng, mut taken) = (Rng::with_seed(1), 0);
    for _ in 0..cases {
        let mut bytes = seeds[rng.usize(..seeds.len())].as_ref().to_vec();
        for _ in 0..rng.u8(1..4) {
            let other = seeds[rng.usize(..seeds.len())].as_ref();
            mutate(&mut rng, &mut bytes, other);
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| parse(&bytes)));
        taken +=
            usize::from(outcome.unwrap_or_else(|_| panic!("the input was b\"{}\"", bytes.escape_ascii())));
    }
    assert!(0 < taken && taken < cases, "{taken} of {cases} were taken");
}

#[test]
fn no_script_makes_the_sql_parser_panic() {
    let pages = [
        include_str!("../docs/sql.md"),
        include_str!("../docs/queries.md"),
        include_str!("../docs/side-inputs.md"),
        include_str!("../docs/kafka.md"),
    ];
    let blocks = pages
        .iter()
        .flat_map(|page| page.split("```sql").skip(1))
        .filter_map(|rest| rest.split("```").next());
    let others = [
        "CREATE TABLE t (a ROW<b ARRAY<INT>, c MAP<STRING, INT>> NOT NULL, m BIGINT METADATA FROM 'offset' VIRTUAL, PRIMARY KEY (a) NOT ENFORCED) PARTITIONED BY (a)",
        "EXECUTE STATEMENT SET BEGIN INSERT INTO a SELECT 1; END",
        "CREATE OR REPLACE FLOW f SINK TO t AS SELECT 1",
        "ALTER TABLE IF EXISTS c.s.t RENAME TO u; DROP SCHEMA s CASCADE; SET 'a' = 'b'; SHOW CREATE TABLE t; UPDATE t SET a = 1 WHERE b",
        "REFRESH INDEX i QUICK; OPTIMIZE INDEX i FULL; VACUUM INDEX i; EXPLAIN WHY f",
    ];
    let seeds = Vec::from_iter(blocks.flat_map(|block| block.split_inclusive(';')).chain(others));
    let run = move || fuzz(&seeds, |bytes| crate::sql::parse_script(&String::from_utf8_lossy(bytes)).is_ok());
    std::thread::Builder::new()
        .stack_size(crate::engine::PLANNING_STACK_BYTES)
        .spawn(run)
        .unwrap()
        .join()
        .unwrap();
}

#[test]
fn no_bytes_make_the_decoding_of_a_row_panic() {
    let columns: [ArrayRef; 3] = [
        Arc::new(StringViewArray::from(vec![Some("a\0é"), None])),
        Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>([
            Some(vec![Some(1), None]),
            Some(vec![]),
        ])),
        Arc::new(Decimal128Array::from(vec![Some(-5), None])),
    ];
    let codec = RowCodec::for_keys(&columns.each_ref().map(|column| column.data_type().clone())).unwrap();
    let rows = codec.encode(&columns, 2).unwrap();
    fuzz(&Vec::from_iter(rows.iter().flatten()), |bytes| {
        let validate = |column: &ArrayRef| column.to_data().validate_full().unwrap();
        codec.decode([bytes]).map(|columns| columns.iter().for_each(validate)).is_ok()
    });
}

#[test]
fn a_mask_is_refused_or_reads_back_the_same() {
    let mut rows = RowIdTreeMap::new();
    rows.insert(5);
    rows.insert_range(1 << 32..(1 << 32) + 70_000);
    rows.insert_fragment(7);
    fuzz(&[RowIdMask::from_block(rows).into_arrow().value(0)], |bytes| {
        let Ok(mask) = RowIdMask::from_arrow(&BinaryArray::from(vec![Some(bytes), None])) else {
            return false;
        };
        let again = RowIdMask::from_arrow(&mask.clone().into_arrow()).unwrap();
        assert_eq!(again.block_list(), mask.block_list());
        true
    });
}
