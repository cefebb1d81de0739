//! `POST /v1/sql`: a script, and all its results in one document.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tidegate_actors::message::Epoch;

use super::guard::Body;
use super::{Failure, Http};
use crate::catalog::SqlType;
use crate::engine::{Answer, guarded};
use crate::error::{Error, Result, refuse};
use crate::format::ColumnText;
use crate::server::client::{Client, Outcome, check_size, is_cancellable, stopping};
use crate::sql::{Parameter, Statement, parse_script};

const DEFAULT_MAX_ROWS: usize = 10_000;
/// The rows of one response stop here, whatever their number.
const MAX_RESULT_BYTES: usize = 64 << 20;

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
struct Script {
    sql: String,
    #[serde(default)]
    params: Vec<Value>,
    after: Option<u64>,
    max_rows: Option<usize>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Given {
    Rows { columns: Vec<Value>, rows: Box<RawValue>, truncated: bool },
    Changed { changed_rows: usize },
    Done {},
}

#[derive(Serialize, Default)]
struct Reply {
    results: Vec<Given>,
    notices: Vec<String>,
    epoch: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Value>,
}

fn parameter(value: Value) -> Result<Parameter> {
    Ok(match value {
        Value::Null => Parameter::Null,
        Value::Bool(value) => Parameter::Boolean(value),
        Value::Number(number) if let Some(whole) = number.as_i128() => Parameter::Integer(whole),
        Value::Number(number) => Parameter::Double(number.as_f64().unwrap_or(f64::NAN)),
        Value::String(text) => Parameter::Text(text),
        Value::Array(_) | Value::Object(_) => {
            refuse!("a parameter is null, a boolean, a number or a string; bind each part apart")
        }
    })
}

/// The first `most` rows, as far as they fit the `room` that is left.
async fn rows_of(mut answer: Answer, most: usize, room: &mut usize) -> Result<Given> {
    let column = |(name, data_type)| json!({ "name": name, "type": SqlType::name_of(data_type) });
    let columns = Vec::from_iter(answer.names.iter().zip(&answer.types).map(column));
    let (mut text, mut scratch, mut count, mut truncated) = (b"[".to_vec(), String::new(), 0, false);
    while !truncated && let Some(chunk) = answer.next().await? {
        let mut write = || {
            let values = chunk.columns()[..columns.len()].iter().map(|column| ColumnText::new(column));
            let values = values.collect::<Result<Vec<_>, _>>()?;
            for row in 0..chunk.len() {
                if count == most || text.len() >= *room {
                    return Ok(true);
                }
                text.extend_from_slice(if count == 0 { b"[" } else { b",[" });
                for (place, values) in values.iter().enumerate() {
                    text.extend((place > 0).then_some(b','));
                    values.json(row, &mut scratch, &mut text)?;
                }
                text.push(b']');
                count += 1;
            }
            Ok::<_, tidegate_actors::Error>(false)
        };
        truncated = write()?;
    }
    text.push(b']');
    *room = room.saturating_sub(text.len());
    Ok(Given::Rows { columns, rows: serde_json::from_slice(&text).map_err(Error::internal)?, truncated })
}

async fn run_script(
    client: &mut Client,
    script: Script,
    statements: &[Statement],
    results: &mut Vec<Given>,
) -> Result<()> {
    let mut room = MAX_RESULT_BYTES;
    let parameters = script.params.into_iter().map(parameter).collect::<Result<Vec<_>>>()?;
    if !parameters.is_empty() && statements.len() != 1 {
        refuse!(
            "parameters are bound to one statement, and the script has {}; send each apart",
            statements.len()
        );
    }
    client.session.after = script.after.map(Epoch);
    for statement in statements {
        results.push(match client.run(statement, parameters.clone()).await? {
            Outcome::Rows(answer) => rows_of(answer, script.max_rows.unwrap_or(DEFAULT_MAX_ROWS), &mut room)
                .await
                .map_err(|error| error.at_statement(statement.place))?,
            Outcome::Done(Some(changed_rows)) => Given::Changed { changed_rows },
            Outcome::Done(None) => Given::Done {},
        });
    }
    Ok(())
}

async fn answer(mut client: Client, script: Script, statements: Vec<Statement>) -> Result<Response> {
    let mut reply = Reply::default();
    let failure =
        run_script(&mut client, script, &statements, &mut reply.results).await.err().map(Failure::from);
    (reply.epoch, reply.error) = (client.epoch().map(|epoch| epoch.0), failure.as_ref().map(Failure::json));
    reply.notices = client.notices;
    let text = serde_json::to_string(&reply).map_err(Error::internal)? + "\n";
    let status = failure.map_or(StatusCode::OK, |failure| failure.status);
    Ok((status, [(header::CONTENT_TYPE, "application/json")], text).into_response())
}

pub(super) async fn run(State(http): State<Arc<Http>>, request: Request) -> Result<Response, Failure> {
    let Body { kind, bytes, place } = http.body(request, &["application/json", "application/sql"]).await?;
    let (client, server) = (Client::new(&http.server, &http.metrics, false), Arc::clone(&http.server));
    let work = async move {
        let script = match kind {
            "application/sql" => String::from_utf8(bytes)
                .map(|sql| Script { sql, ..Default::default() })
                .map_err(|_| Error::invalid("the script is not UTF-8; send it as that")),
            _ => serde_json::from_slice(&bytes).map_err(|cause| {
                Error::invalid(format!(
                    r#"the body must be an object such as {{"sql": "SELECT 1"}}: {cause}"#
                ))
            }),
        }?;
        let statements = check_size(&script.sql).and_then(|()| parse_script(&script.sql))?;
        let may_be_given_up = statements.iter().all(|statement| is_cancellable(&statement.action));
        let work = async move { (answer(client, script, statements).await, place).0 };
        if may_be_given_up {
            return work.await;
        }
        // A client that goes must not leave half of its script's writes.
        tokio::spawn(async move { server.in_turns(guarded(work)).await }).await.map_err(|_| stopping())?
    };
    Ok(http.server.read(work).await?)
}
