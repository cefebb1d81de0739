//! Scalar expressions, against the answers of Apache Flink.

use tidegate::testing::TestJob;

#[test]
fn expressions_give_flinks_answers_in_flows_and_in_batch_queries() -> tidegate::Result<()> {
    let mut job = TestJob::start(
        "CREATE TABLE t (s STRING, n STRING, i INT, f DOUBLE, d DECIMAL(8, 2), ts TIMESTAMP(3)) WITH ('connector' = 'datagen');
         CREATE MATERIALIZED VIEW m AS SELECT * FROM t",
    )?;
    job.push("t", &"Hello World,,7,2.5,2.00,2026-03-01 09:15:30.678\n".repeat(2))?;
    job.barrier()?;
    let mut wrong = Vec::new();
    for line in include_str!("../cases/functions.tsv").lines().skip(1) {
        let (expression, answer) = line.split_once('\t').unwrap();
        for table in ["t", "m"] {
            let got = job
                .query(&format!("SELECT '~' || COALESCE(CAST({expression} AS STRING), 'NULL') FROM {table}"));
            let quoted = format!("\"~{}\"", answer.replace('"', "\"\""));
            if got.as_ref().ok()
                != Some(&vec![if answer.contains([',', '"']) { quoted } else { format!("~{answer}") }; 2])
            {
                wrong.push(format!(
                    "{expression} on {table} gives {:?}, not {answer}",
                    got.map_err(|error| error.to_string())
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}
