//! `POST /v1/tables/{name}/rows`: appends JSON lines, or an array, to a stored table, all or none.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, Request, State};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tidegate_actors::message::Chunk;

use super::{Failure, Http, Parsed};
use crate::catalog::{TableInfo, TableKind};
use crate::connector::Connector;
use crate::engine::{Session, fit};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::format::{Decoder, Format, FormatOptions, count_lines};
use crate::sql::parse_name;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Producer {
    producer: Option<String>,
    sequence: Option<u64>,
}

fn decode(mut text: Vec<u8>, table: &TableInfo) -> Result<Chunk> {
    text.push(b'\n');
    let (mut lines, mut start) = (Vec::new(), if text.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 });
    // One object or array may take any number of lines.
    let is_one_value = serde_json::from_slice::<IgnoredAny>(&text[start..]).is_ok();
    for end in memchr::memchr_iter(b'\n', &text).filter(|end| !is_one_value || end + 1 == text.len()) {
        lines.extend((!text[start..end].trim_ascii().is_empty()).then_some((start as u32, end as u32)));
        start = end + 1;
    }
    let (columns, text) = (table.physical_columns(), text.into());
    let decoder = Decoder {
        options: FormatOptions::plain(Format::Json),
        wanted: (0..columns.len()).collect(),
        columns,
        key: Vec::new(),
        is_timed: false,
        source: Connector::of(table)?.source.policy,
    };
    let parsed = decoder.parse_messages(&text, lines)?;
    if let Some((&row, fault)) = parsed.faults.first_key_value() {
        let line = 1 + count_lines(&text[..parsed.spans[row].0 as usize]);
        return Err(Error::new(ErrorKind::Data, format!("line {line}: {fault}. Nothing was written")));
    }
    let rows = parsed.spans.len();
    let fitted =
        parsed.columns.iter().zip(&decoder.columns).map(|(values, column)| fit(Some(values), rows, column));
    Ok(Chunk::new(fitted.collect::<Result<_>>()?, rows)?)
}

pub(super) async fn append(
    State(http): State<Arc<Http>>,
    name: Parsed<Path<String>>,
    producer: Parsed<Query<Producer>>,
    request: Request,
) -> Result<Json<Value>, Failure> {
    let (Path(name), Query(Producer { producer, sequence })) = (name?, producer?);
    let body = http.body(request, &["application/x-ndjson", "application/jsonl", "application/json"]).await?;
    let engine = Arc::clone(&http.server.engine);
    let work = async move {
        let (_place, table) =
            (body.place, Session::new(&engine).existing_table(&parse_name(&name).map_err(Error::unplaced)?)?);
        if table.kind != TableKind::Stored {
            refuse!("`{}` is not a stored table; a table with no 'connector' is", table.label());
        } else if producer.is_some() != sequence.is_some() {
            refuse!("`producer` and `sequence` go together; give both or neither");
        }
        let (rows, stored) = (decode(body.bytes, &table)?, engine.tables.stored(&table)?);
        let (epoch, is_new) = stored.append(&rows, producer.as_deref().zip(sequence), true).await?;
        tokio::task::spawn_blocking(move || stored.sync()).await.map_err(Error::internal)??;
        Ok(json!({ "rows": if is_new { rows.len() } else { 0 }, "epoch": epoch.0 }))
    };
    Ok(Json(http.server.write(false, work).await?))
}
