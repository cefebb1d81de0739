//! Reads a materialized view from the nodes that have its partitions, each as of its own last commit.
//!
//! The answer for a partition is [messages](super::wire) of rows, each after its length as a little-endian `u32`, and then a length of 0.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine as _};
use bytes::{Buf, Bytes, BytesMut};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt};
use reqwest::{Client, Response, StatusCode};
use serde_json::Value;
use tidegate_actors::catch_panic;
use tidegate_actors::message::Chunk;
use tidegate_actors::state::RowCodec;
use tidegate_actors::state::shared::Piece;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::options::http_client;
use super::wire::{self, Message, Rows};
use crate::catalog::{Catalog, TableInfo};
use crate::engine::{Engine, Views};
use crate::error::{Error, ErrorKind, Result};
use crate::storage::root_cause;

/// How long a query waits for a partition that moves, or for its next rows.
const PATIENCE: Duration = Duration::from_secs(30);
/// A node that is frozen takes connections, and never answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const PARTITIONS_AT_ONCE: usize = 8;
const LENGTH_BYTES: usize = size_of::<u32>();

fn unavailable(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, why)
}

/// The answer for a partition that runs on this node: all its rows, or the one with a `key`. It holds `place` until it ends.
pub(crate) fn serve_partition(
    engine: &Engine,
    (view, partition): (u32, u32),
    key: Option<&str>,
    place: impl Send + 'static,
) -> Result<mpsc::Receiver<Bytes>> {
    let key =
        key.map(|key| BASE64.decode(key)).transpose().map_err(|_| Error::invalid("`key` is not base64"))?;
    let (view, batch_rows) = (engine.catalog.tables.get(view).ok(), engine.config.batch_rows);
    let rows = view.as_ref().map(|view| engine.pin_partition(view, partition)).transpose()?.flatten();
    let (view, rows) = view.zip(rows).ok_or_else(|| unavailable("it does not run there now"))?;
    let (codec, (sender, receiver)) = (RowCodec::for_values(&view.physical_types())?, mpsc::channel(2));
    tokio::task::spawn_blocking(move || {
        let send = |message: &[u8]| {
            sender.blocking_send([&(message.len() as u32).to_le_bytes(), message].concat().into()).is_ok()
        };
        let send_rows =
            |piece: Piece| Ok(piece.is_empty() || send(&Rows::of(&piece.decode(&codec)?)?.encode()?));
        let sent = catch_panic(|| match &key {
            Some(key) => send_rows(rows.get([&key[..]])?).map(drop),
            None => rows.scan(batch_rows, send_rows),
        });
        match sent {
            Ok(()) => _ = send(&[]),
            Err(error) => {
                tracing::warn!("partition {partition} of `{}` was not read to its end: {error}", view.label())
            }
        }
        drop(place);
    });
    Ok(receiver)
}

pub(super) struct Peers {
    client: Client,
    catalog: Arc<Catalog>,
    password: Option<String>,
}

impl Peers {
    pub(super) fn new(catalog: Arc<Catalog>, password: Option<String>) -> Result<Self> {
        Ok(Self { client: http_client(None)?, catalog, password })
    }

    async fn ask(&self, view: u32, partition: u32, key: Option<&[u8]>) -> Result<Response> {
        let holders = self.catalog.tables.holders(view)?;
        if holders.is_empty() {
            return Err(Error::new(ErrorKind::Gone, "the view was dropped"));
        }
        let node = holders
            .iter()
            .find(|(_, regions)| regions.contains(&partition))
            .map(|(node, _)| self.catalog.nodes.get(*node));
        let address =
            node.transpose()?.flatten().ok_or_else(|| unavailable("no node that lives has it"))?.address;
        let query = key.map(|key| format!("?key={}", BASE64.encode(key))).unwrap_or_default();
        let request = self.client.get(format!("{address}/cluster/views/{view}/{partition}{query}"));
        let answer = async {
            let sent = self.password.iter().fold(request, reqwest::RequestBuilder::bearer_auth).send().await;
            let response = sent.map_err(|cause| {
                unavailable(format!("{}; check that node's --advertise", root_cause(&cause)))
            })?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            let body = serde_json::from_slice::<Value>(&response.bytes().await.unwrap_or_default())
                .unwrap_or_default();
            let why = body["error"]["message"].as_str().unwrap_or(status.as_str());
            Err(match status {
                StatusCode::SERVICE_UNAVAILABLE => unavailable(why),
                StatusCode::UNAUTHORIZED => {
                    Error::invalid("it has another password; give all nodes the same")
                }
                StatusCode::INTERNAL_SERVER_ERROR => Error::new(ErrorKind::Unreadable, why),
                _ => Error::new(ErrorKind::Data, why),
            })
        };
        let answer =
            timeout(ANSWER_TIMEOUT, answer).await.unwrap_or_else(|_| Err(unavailable("it does not answer")));
        answer.map_err(|error| error.about(format_args!("at {address}")))
    }

    async fn open(self: Arc<Self>, view: u32, partition: u32, key: Option<Vec<u8>>) -> Result<Response> {
        let started = Instant::now();
        loop {
            match self.ask(view, partition, key.as_deref()).await {
                Err(error) if error.kind() == ErrorKind::Unavailable && started.elapsed() < PATIENCE => {
                    sleep(RETRY_PAUSE).await
                }
                answer => return answer,
            }
        }
    }
}

async fn next_rows(
    (mut response, mut unread): (Response, BytesMut),
) -> Result<Option<(Chunk, (Response, BytesMut))>> {
    let length = |unread: &[u8]| unread.first_chunk().map(|&length| u32::from_le_bytes(length) as usize);
    while length(&unread).is_none_or(|length| unread.len() < LENGTH_BYTES + length) {
        let Ok(Ok(Some(more))) = timeout(PATIENCE, response.chunk()).await else {
            return Err(unavailable("its node stopped in the middle; run the query again"));
        };
        unread.extend_from_slice(&more);
    }
    let length = unread.get_u32_le() as usize;
    match wire::decode(&unread.split_to(length)) {
        // Only a response that is read to its end leaves its connection for the next.
        _ if length == 0 => Ok(timeout(ANSWER_TIMEOUT, response.chunk()).await.ok().and(None)),
        Some(Message::Rows(chunk)) => Ok(Some((chunk, (response, unread)))),
        _ => Err(Error::new(
            ErrorKind::Unreadable,
            "its rows are in another format; run the same Tidegate on every node",
        )),
    }
}

impl Views for Peers {
    fn rows(
        self: Arc<Self>,
        view: &TableInfo,
        partitions: u32,
        key: Option<Vec<u8>>,
    ) -> BoxStream<'static, Result<Chunk>> {
        let (id, label) = (view.id, view.label());
        let rows_of = move |partition| {
            let opened = Arc::clone(&self).open(id, partition, key.clone());
            let rows = opened
                .map_ok(|response| stream::try_unfold((response, BytesMut::new()), next_rows))
                .try_flatten_stream();
            let subject = format!("partition {partition} of `{label}`");
            rows.map(move |rows| rows.map_err(|error| error.about(&subject))).boxed()
        };
        stream::iter(0..partitions).map(rows_of).flatten_unordered(PARTITIONS_AT_ONCE).boxed()
    }
}
