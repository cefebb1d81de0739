//! Random `MATCH_RECOGNIZE` patterns under crashes and rescaling, against a naive search.

use fastrand::Rng;
use tidegate::testing::TestJob;

use crate::process::{for_seeds, sorted};

#[derive(Clone, Copy)]
struct Variable {
    least: usize,
    most: usize,
    is_greedy: bool,
    /// It takes the values of 0, 1 and 2 that are not this one.
    refuses: u8,
}

/// How many rows each variable takes in the shortest match at the start of `rows`. A greedy variable never passes a row on that it could take.
fn shortest(variables: &[Variable], rows: &[(i64, u8)]) -> Option<Vec<usize>> {
    let Some((variable, rest)) = variables.split_first() else { return Some(Vec::new()) };
    let available = rows.iter().take(variable.most).take_while(|row| row.1 != variable.refuses).count();
    let least =
        if variable.is_greedy && !rest.is_empty() { available.max(variable.least) } else { variable.least };
    let matches =
        (least..=available).filter_map(|count| Some([vec![count], shortest(rest, &rows[count..])?].concat()));
    matches.min_by_key(|counts| counts.iter().sum::<usize>())
}

fn check(mut rng: Rng) -> tidegate::Result<usize> {
    let mut variables: Vec<_> = (0..rng.usize(0..3))
        .map(|_| {
            let (least, most) = [(1, 1), (1, 99), (0, 99), (0, 1), (2, 3)][rng.usize(..5)];
            Variable {
                least,
                most,
                is_greedy: if most == 1 { least == 1 } else { rng.u8(..3) > 0 },
                refuses: rng.u8(..3),
            }
        })
        .collect();
    variables.push(Variable { least: 1, most: 1, is_greedy: true, refuses: rng.u8(..3) });
    let (within, overlaps) = (rng.i64(2..20), rng.bool());
    let spell = |part: &dyn Fn(usize, &Variable) -> String, separator| {
        variables
            .iter()
            .enumerate()
            .map(|(place, variable)| part(place, variable))
            .collect::<Vec<_>>()
            .join(separator)
    };
    let quantified = |place, &Variable { least, most, is_greedy, .. }: &Variable| {
        let quantifier = match (least, most) {
            (1, 1) => "",
            (1, _) => "+",
            (0, 1) => "?",
            (0, _) => "*",
            _ => "{2,3}",
        };
        format!("x{place}{quantifier}{}", if is_greedy || most == 1 { "" } else { "?" })
    };
    let mut job = TestJob::builder().workers(2).batch_rows(rng.usize(1..9)).start(&format!(
        "CREATE TABLE t (k INT, v INT, s BIGINT, ts AS TO_TIMESTAMP_LTZ(s, 0), WATERMARK FOR ts AS ts - INTERVAL '3' SECOND) WITH ('connector' = 'datagen');
         CREATE MATERIALIZED VIEW m AS SELECT * FROM t MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts MEASURES FIRST(s) AS began, LAST(s) AS ended
           AFTER MATCH SKIP {} PATTERN ({}) WITHIN INTERVAL '{within}' SECOND DEFINE {})",
        if overlaps { "TO NEXT ROW" } else { "PAST LAST ROW" },
        spell(&quantified, " "),
        // A condition that counts rows takes the slower way.
        spell(&|place, variable| format!("x{place} AS x{place}.v <> {}{}", variable.refuses, if place % 2 == 1 { " AND COUNT(s) > 0" } else { "" }), ", "),
    ))?;
    let mut rows = vec![Vec::new(); 2];
    for second in (0..60).map(|second| second ^ 1) {
        let (key, value) = (rng.usize(..2), rng.u8(..3));
        rows[key].push((second, value));
        job.push("t", &format!("{key},{value},{second}"))?;
        match rng.u8(..20) {
            0 => job.restart_with_workers(rng.usize(1..4))?,
            1..5 => job.barrier()?,
            _ => {}
        }
    }
    job.end_input("t").and_then(|()| job.barrier())?;

    let mut expected = Vec::new();
    for (key, rows) in rows.into_iter().map(sorted).enumerate() {
        let mut start = 0;
        while let Some(&(began, _)) = rows.get(start) {
            let in_time = &rows[start..rows.partition_point(|row| row.0 < began + within)];
            let length = shortest(&variables, in_time).map(|counts| counts.iter().sum::<usize>());
            expected.extend(length.map(|length| format!("+I,{key},{began},{}", in_time[length - 1].0)));
            start += length.filter(|_| !overlaps).unwrap_or(1);
        }
    }
    assert_eq!(sorted(job.output("m")?), sorted(expected.clone()), "{}", spell(&quantified, " "));
    assert_eq!(
        job.query("SELECT SUM(entries) FROM system.state_tables WHERE bound LIKE '%watermark:%'")?,
        ["0"]
    );
    Ok(expected.len())
}

#[test]
fn a_pattern_finds_the_naive_matches_whatever_befalls_it() {
    assert!(for_seeds(60, |rng| check(rng).unwrap()).into_iter().sum::<usize>() > 0);
}
