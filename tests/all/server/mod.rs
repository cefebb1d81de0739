//! `tidegate serve`, with `curl`, `psql` and a driver as its clients.

mod access;
mod deploy;
mod http;
mod postgres;
mod why;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::process::{Collected, Ended, Folder, Killed, Running};

/// A server on free ports.
pub struct Server {
    pub process: Running,
    /// With its scheme.
    pub url: String,
    pub pg_port: u16,
    pub password: Option<&'static str>,
}

impl Server {
    /// It is ready once this returns.
    pub fn start(folder: &Folder, flags: &str) -> Self {
        let process = folder.start(&format!("serve --listen 127.0.0.1:0 --pg-listen 127.0.0.1:0 {flags}"));
        process.wait_until_it_says("ready");
        let log = process.stderr.so_far();
        let after = |start: &str, end| log.split_once(start).unwrap().1.split_once(end).unwrap().0.to_owned();
        let (url, pg_port) =
            (after("API are at ", "/\n"), after("postgresql://127.0.0.1:", "/").parse().unwrap());
        Self { process, url, pg_port, password: None }
    }

    pub fn curl(&self, path: &str, arguments: &[&str]) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--no-buffer", "--noproxy", "*", &format!("{}{path}", self.url)])
            .args(arguments);
        curl.args(self.password.iter().flat_map(|password| ["--oauth2-bearer", password]));
        curl
    }

    /// The status and the body of a response.
    pub fn get(&self, path: &str, arguments: &[&str]) -> (u16, String) {
        self.send(path, arguments, b"")
    }

    fn send(&self, path: &str, arguments: &[&str], input: &[u8]) -> (u16, String) {
        let mut curl = self.curl(path, arguments);
        let mut curl =
            curl.args(["-w", "%{http_code}"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        curl.stdin.take().unwrap().write_all(input).unwrap();
        let mut body = String::from_utf8(curl.wait_with_output().unwrap().stdout).unwrap();
        (body.split_off(body.len() - 3).parse().unwrap(), body)
    }

    pub fn post(&self, path: &str, kind: &str, body: impl AsRef<[u8]>) -> (u16, Value) {
        let (status, body) =
            self.send(path, &["-H", &format!("Content-Type: {kind}"), "--data-binary", "@-"], body.as_ref());
        (status, serde_json::from_str(&body).unwrap())
    }

    /// The rows of a script's last statement.
    #[track_caller]
    pub fn sql(&self, script: &str) -> Value {
        let (status, reply) = self.post("/v1/sql", "application/sql", script);
        assert_eq!(status, 200, "{reply}");
        reply["results"].as_array().unwrap().last().unwrap()["rows"].clone()
    }

    #[track_caller]
    pub fn assert_refuses(&self, script: &str, part: &str) {
        let (_, reply) = self.post("/v1/sql", "application/sql", script);
        assert!(
            reply["error"]["message"].as_str().is_some_and(|message| message.contains(part)),
            "{script}: {reply}"
        );
    }

    pub fn wait_for_rows(&self, query: &str, rows: Value) {
        crate::process::wait_for(query, || (self.sql(query) == json!(rows)).then_some(()));
    }

    pub fn psql_command(&self, commands: &[&str]) -> Command {
        let mut psql = Command::new("psql");
        psql.args([
            "-XAtw",
            "-h",
            "127.0.0.1",
            "-p",
            &self.pg_port.to_string(),
            "-d",
            "tidegate",
            "-v",
            "ON_ERROR_STOP=1",
        ]);
        psql.args(commands.iter().flat_map(|command| ["-c", command]));
        psql.envs(self.password.map(|password| ("PGPASSWORD", password)));
        psql
    }

    pub fn psql(&self, commands: &[&str]) -> Ended {
        self.psql_command(commands).output().unwrap().into()
    }
}

/// A client that runs until it is dropped, and its output.
fn follow(mut client: Command) -> (Killed, Collected) {
    let mut child = client.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let output = Collected::from(child.stdout.take().unwrap());
    (Killed(child), output)
}

const TOTALS: &str = "CREATE TABLE t (k STRING NOT NULL, v BIGINT); CREATE MATERIALIZED VIEW totals AS SELECT k, SUM(v) AS total FROM t GROUP BY k;";
