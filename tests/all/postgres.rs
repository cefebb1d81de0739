//! The `jdbc` sink, on a real PostgreSQL.

use std::collections::BTreeMap;

use crate::embedding::builder;
use crate::process::{Folder, for_seeds, sorted};
use crate::servers::{PASSWORD, POSTGRES, certified_folder, free_port};

#[test]
fn each_type_arrives_and_names_and_values_stay_text() {
    POSTGRES.run(
        r#"CREATE SCHEMA "Odd.schema"; CREATE TABLE "Odd.schema"."a""; DROP TABLE x; --" (id INT PRIMARY KEY, "the ""name""" VARCHAR(40), yes BOOLEAN,
           price NUMERIC(9, 2), ratio FLOAT8, day DATE, clock TIME, local TIMESTAMP, instant TIMESTAMPTZ, raw BYTEA, tags TEXT[], doc JSONB, code CHAR(3), other INT DEFAULT 7)"#,
    );
    let name = r#""Odd.schema"."a""; DROP TABLE x; --""#;
    let script = format!(
        r#"CREATE TABLE t (ID INT PRIMARY KEY, `the "name"` STRING, yes BOOLEAN, price DECIMAL(9, 2), ratio DOUBLE, `day` DATE, clock TIME, `local` TIMESTAMP(6),
             instant TIMESTAMP_LTZ(3), raw BYTES, tags ARRAY<STRING>, doc ROW<a INT>, code STRING) WITH ({});
           INSERT INTO t SELECT 1, 'x''); --\é', TRUE, 1.5, CAST('-inf' AS DOUBLE), DATE '2026-01-02', TIME '03:04:05', TIMESTAMP '2026-01-02 03:04:05.678901',
               TIMESTAMP '2026-01-02 03:04:05', X'00FF', ARRAY['a,"b', NULL], ROW(1), 'abc'
             UNION ALL SELECT 2, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL"#,
        POSTGRES.table(name)
    );
    Folder::new().run(&script, "").assert_says(0, &[]);
    let expected = [
        r#"1|x'); --\é|t|1.50|-Infinity|2026-01-02|03:04:05|2026-01-02 03:04:05.678901|2026-01-02 03:04:05+00|\x00ff|{"a,\"b",NULL}|{"a": 1}|abc|7"#,
        "2||NULL|NULL|NULL|NULL|NULL|NULL|NULL|NULL|NULL|NULL|NULL|7",
    ];
    assert_eq!(POSTGRES.run(&format!("SELECT * FROM {name} ORDER BY id")), expected);
}

#[test]
fn upserts_and_deletes_leave_the_rows_of_a_naive_model() {
    for_seeds(3, |mut random| {
        let schema = format!("model_{}", random.u32(..));
        POSTGRES.run(&format!("CREATE SCHEMA {schema}; CREATE TABLE {schema}.sums (g INT PRIMARY KEY, total BIGINT); CREATE TABLE {schema}.joined (k INT PRIMARY KEY, total BIGINT)"));
        let folder = Folder::new();
        let engine = builder(&folder).workers(random.usize(1..4)).open_blocking().unwrap();
        // The second key is one that the planner cannot know to be unique.
        let script = format!(
            "CREATE TABLE t (k INT PRIMARY KEY, g INT); CREATE VIEW s AS SELECT g, SUM(k) AS total FROM t GROUP BY g;
             CREATE TABLE sums (g INT PRIMARY KEY, total BIGINT) WITH ({}); INSERT INTO sums SELECT * FROM s;
             CREATE TABLE joined (k INT PRIMARY KEY, total BIGINT) WITH ({}); INSERT INTO joined SELECT k + 0, total FROM t JOIN s ON t.g = s.g",
            POSTGRES.table(&format!("{schema}.sums")),
            POSTGRES.table(&format!("{schema}.joined"))
        );
        engine.execute(&script).run().unwrap();
        let mut model = BTreeMap::new();
        for _ in 0..6 {
            let (rows, gone) =
                (Vec::from_iter((0..8).map(|_| (random.i32(0..12), random.i32(0..4)))), random.i32(0..4));
            engine.table("t").unwrap().send(rows.clone()).unwrap();
            engine.execute(&format!("DELETE FROM t WHERE g = {gone}")).run().unwrap();
            engine.flush().unwrap();
            model.extend(rows);
            model.retain(|_, group| *group != gone);
            let total =
                |group: &i32| model.iter().filter(|(_, own)| *own == group).map(|(key, _)| key).sum::<i32>();
            let mut sums =
                sorted(Vec::from_iter(model.values().map(|group| format!("{group}|{}", total(group)))));
            sums.dedup();
            assert_eq!(sorted(POSTGRES.run(&format!("SELECT * FROM {schema}.sums"))), sums);
            let joined =
                sorted(Vec::from_iter(model.iter().map(|(key, group)| format!("{key}|{}", total(group)))));
            assert_eq!(sorted(POSTGRES.run(&format!("SELECT * FROM {schema}.joined"))), joined);
        }
    });
}

fn copying(table: &str, key: &str) -> String {
    format!(
        "CREATE TABLE a (s STRING) WITH ('connector' = 'filesystem', 'path' = 'in.txt', 'format' = 'raw');
         CREATE TABLE b (s STRING {key}) WITH ({table}); INSERT INTO b SELECT * FROM a"
    )
}

#[test]
fn what_the_server_refuses_is_explained_and_kept_until_it_is_mended() {
    let (folder, script) = (Folder::new(), copying(&POSTGRES.table("mended"), "PRIMARY KEY"));
    folder.write("in.txt", "long\n");
    for (error, remedy) in [
        (r#"CREATE TABLE "mended" ("s" TEXT, PRIMARY KEY ("s"))"#, "CREATE TABLE mended (other VARCHAR(2))"),
        (r#"has no column `s`, only "other""#, "ALTER TABLE mended RENAME other TO s"),
        ("a primary key or a unique index", "ALTER TABLE mended ADD PRIMARY KEY (s)"),
        ("value too long", "ALTER TABLE mended ALTER s TYPE TEXT"),
    ] {
        folder.run(&script, "--state state").assert_says(1, &[error]);
        let rekeyed = folder.run(&script.replace("PRIMARY KEY", ""), "--state state --replace");
        rekeyed.assert_says(1, &["must first deliver its rows"]);
        POSTGRES.run(remedy);
    }
    folder.run(&script, "--state state").assert_says(0, &[]);
    folder.append("in.txt", "a\0b\n");
    folder.run(&script, "--state state").assert_says(1, &["in.txt, line 2", "NUL character"]);
    assert_eq!(POSTGRES.run("SELECT * FROM mended"), ["long"]);
}

#[test]
fn the_server_says_whether_a_checkpoint_was_delivered() {
    POSTGRES.run("CREATE SCHEMA marks; CREATE TABLE marks.t (s TEXT)");
    let (folder, script) = (Folder::new(), copying(&POSTGRES.table("marks.t"), ""));
    let run = |state: &str| folder.run(&script, &format!("--state {state}"));
    folder.write("in.txt", "1\n");
    folder
        .run(&script.replace(&POSTGRES.port.to_string(), &free_port().to_string()), "--state state")
        .assert_says(1, &["restarts", "refused"]);
    // The copy is as a crash would leave it after the server's commit, and before the flow had noted that.
    folder.copy(&folder.path("state"), "crashed");
    run("state").assert_says(0, &[]);
    folder.append("in.txt", "2\n");
    run("crashed").assert_says(0, &[]);
    run("state").assert_says(1, &["from a later state than this one", "DELETE FROM tidegate_commits"]);
    assert_eq!(POSTGRES.run("SELECT * FROM marks.t ORDER BY s"), ["1", "2"]);
}

#[test]
fn tls_is_checked_as_the_url_says_and_no_password_is_shown() {
    POSTGRES.run("CREATE TABLE secure (s TEXT)");
    let (mut folder, stranger) = (Folder::new(), certified_folder());
    folder.write("stranger.crt", std::fs::read(stranger.join("server.crt")).unwrap());
    std::fs::remove_dir_all(stranger).unwrap();
    folder.write("in.txt", "1\n");
    folder.1.push(("PW", PASSWORD));
    let (port, trusted) = (POSTGRES.port, POSTGRES.certificate.display());
    for (url, error) in [
        (
            format!("ann:${{env:PW}}@127.0.0.1:{port}/postgres?sslmode=verify-full&sslrootcert={trusted}"),
            None,
        ),
        (
            format!(
                "localhost:{port}/postgres?user=ann&password={PASSWORD}&sslmode=verify-ca&sslrootcert={trusted}"
            ),
            None,
        ),
        (
            format!("ann:{PASSWORD}@localhost:{port}/postgres?sslmode=verify-full&sslrootcert={trusted}"),
            Some("hostname mismatch"),
        ),
        (
            format!("ann:{PASSWORD}@127.0.0.1:{port}/postgres?sslmode=verify-ca&sslrootcert=stranger.crt"),
            Some("certificate verify failed"),
        ),
        (format!("ann:sesame-2@127.0.0.1:{port}/postgres"), Some("password authentication failed")),
        (format!("ann:{PASSWORD}@127.0.0.1:{port}/postgres?sslmod=require"), Some("its parameters may be")),
        (
            format!("ann:{PASSWORD}@127.0.0.1:{port}/postgres' 'password' '{PASSWORD}"),
            Some("expected `,` or `)`"),
        ),
    ] {
        let script = copying(
            &format!("'connector' = 'jdbc', 'table-name' = 'secure', 'url' = 'jdbc:postgresql://{url}'"),
            "",
        );
        let ended = folder.run(&format!("{script}; SHOW CREATE TABLE b; SELECT * FROM system.metadata"), "");
        ended.assert_says(i32::from(error.is_some()), error.as_slice());
        assert!(!format!("{ended:?}").contains("sesame"), "{ended:?}");
    }
    assert_eq!(POSTGRES.run("SELECT * FROM secure"), ["1", "1"]);
}
