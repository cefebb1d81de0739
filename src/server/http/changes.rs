//! `GET /v1/tables/{name}/changes`: a table's or a view's committed changes, as JSON lines without end.

use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::json;
use tidegate_actors::message::Epoch;
use tokio::sync::mpsc;

use super::{Failure, Http, Parsed};
use crate::engine::{COMMIT, Feed, Session, guarded};
use crate::error::{Error, Result};
use crate::format::{RowWriter, Style};
use crate::server::client::stopping;
use crate::sql::{Start, parse_name};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct From {
    after: Option<u64>,
    #[serde(default)]
    backfill: bool,
}

async fn next_lines(feed: &mut Feed, writer: &RowWriter) -> Result<Vec<u8>> {
    let ((changes, delivery), mut text) = (feed.next().await?, Vec::new());
    let epoch = json!(delivery.epoch.map(|epoch| epoch.0));
    let start = |row: usize, text: &mut Vec<u8>| {
        if row < changes.len() {
            _ = write!(text, r#"{{"epoch":{epoch},"op":"{}","row":"#, changes.kind(row).symbol());
        }
    };
    let mut row = 0;
    start(row, &mut text);
    writer.write_each(&changes, &mut text, |text| {
        row += 1;
        text.extend_from_slice(b"}\n");
        start(row, text);
    })?;
    if delivery.is_last {
        _ = writeln!(text, r#"{{"epoch":{epoch},"op":"{COMMIT}"}}"#);
    }
    Ok(text)
}

pub(super) async fn follow(
    State(http): State<Arc<Http>>,
    name: Parsed<Path<String>>,
    from: Parsed<Query<From>>,
) -> Result<Response, Failure> {
    let (Path(name), Query(from), server) = (name?, from?, Arc::clone(&http.server));
    let start = match (from.after, from.backfill) {
        (Some(_), true) => {
            return Err(Error::invalid("`after` and `backfill` contradict each other; keep one").into());
        }
        (Some(epoch), false) => Start::After(Epoch(epoch)),
        (None, true) => Start::Backfill,
        (None, false) => Start::Now,
    };
    let place = http.take_place(&http.streams)?;
    let open = async move {
        let table =
            Session::new(&server.engine).existing_table(&parse_name(&name).map_err(Error::unplaced)?)?;
        let writer = RowWriter::new(
            Style::Json,
            table.physical_columns().into_iter().map(|column| column.name).collect(),
        );
        let (mut feed, (sender, receiver)) =
            (Feed::open(Arc::clone(&server.engine), table, start)?, mpsc::channel(1));
        tokio::spawn(async move {
            let pass_on = async {
                while sender
                    .send(server.in_turns(guarded(next_lines(&mut feed, &writer))).await?)
                    .await
                    .is_ok()
                {}
                Ok(())
            };
            let ending = tokio::select! {
                outcome = pass_on => outcome,
                () = sender.closed() => Ok(()),
                () = server.stopping() => Err(stopping()),
            };
            if let Err(error) = ending {
                drop(
                    sender
                        .send(format!("{}\n", json!({ "error": Failure::from(error).json() })).into())
                        .await,
                );
            }
            drop(place);
        });
        Ok(receiver)
    };
    let mut receiver = http.server.read(open).await?;
    let lines = futures::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|lines| lines.map(Ok::<_, Infallible>))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}
