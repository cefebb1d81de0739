//! Makes Kafka records of changes, and delivers them.
//!
//! A flow's mark is a record under its token in a compacted topic, written in the transaction that it stands for.
//! A group's offset would not do, since that expires.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BooleanArray, NullBufferBuilder, new_null_array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use rdkafka::Offset;
use rdkafka::message::{Header, OwnedHeaders};
use serde::{Deserialize, Serialize};
use tidegate_actors::message::{ChangeKind, Chunk, event_times};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::{Error, Result};

use super::cluster::Cluster;
use super::queue::Queue;
use super::writer::{NewRecord, Writer};
use super::{KafkaTable, Part, headers_type};
use crate::connector::metadata::key_of;
use crate::connector::remote::{Connection, MARK_FORMAT, Mark, Remote, Sender};
use crate::format::{Format, RowWriter};

/// A record's key, value, timestamp and headers.
pub(super) fn record_types() -> Vec<DataType> {
    vec![DataType::Binary, DataType::Binary, DataType::Int64, headers_type().arrow()]
}

impl Part {
    /// Each row's bytes. There are none where `is_present` says so, or for a raw NULL.
    fn encode(&self, changes: &Chunk, is_present: impl Fn(usize) -> bool) -> Result<BinaryArray> {
        let own = changes
            .clone()
            .with_columns(self.places.iter().map(|&place| Arc::clone(&changes.columns()[place])).collect())?;
        let (mut bytes, mut ends) = (Vec::new(), vec![0]);
        let writer =
            RowWriter::of(&self.format, self.columns.iter().map(|column| column.name.clone()).collect());
        writer.write_each(&own, &mut bytes, |bytes| ends.push(bytes.len() as i32))?;
        if i32::try_from(bytes.len()).is_err() {
            return Err(Error::Input("one batch has over 2 GiB of records; lower --batch-rows".to_owned()));
        }
        let mut nulls = NullBufferBuilder::new(own.len());
        (0..own.len()).for_each(|row| nulls.append(is_present(row)));
        let raw_nulls = own.columns()[0].nulls().filter(|_| self.format.format == Format::Raw);
        Ok(BinaryArray::new(
            OffsetBuffer::new(ends.into()),
            bytes.into(),
            NullBuffer::union(nulls.finish().as_ref(), raw_nulls),
        ))
    }
}

/// The headers of one record.
fn headers_of(headers: &dyn Array, row: usize) -> impl Iterator<Item = (&str, Option<&[u8]>)> {
    let headers = headers.as_map();
    let (names, values) = (headers.keys().as_string_view(), headers.values().as_binary::<i32>());
    let entries = if headers.is_valid(row) {
        headers.offsets()[row] as usize..headers.offsets()[row + 1] as usize
    } else {
        0..0
    };
    entries.map(|entry| (names.value(entry), values.is_valid(entry).then(|| values.value(entry))))
}

#[derive(Serialize, Deserialize)]
struct StoredMark {
    format: u32,
    flow: String,
    #[serde(flatten)]
    mark: Mark,
}

impl KafkaTable {
    pub(super) fn records(&self, changes: Chunk, rejects: &mut Rejects) -> Result<Chunk> {
        let rows = changes.len();
        let keys = self
            .key
            .as_ref()
            .map(|key| key.encode(&changes, |_| true))
            .transpose()?
            .unwrap_or_else(|| BinaryArray::new_null(rows));
        let values = self.value.encode(&changes, |row| !(self.upserts && changes.kind(row).retracts()))?;
        let written = |key| {
            let place =
                self.columns.iter().position(|column| column.is_written() && key_of(column) == Some(key));
            place.map(|place| &changes.columns()[place])
        };
        let timestamps: ArrayRef = match written("timestamp") {
            Some(times) => Arc::new(event_times(times)?),
            None => new_null_array(&DataType::Int64, rows),
        };
        let headers = written("headers").map(|headers| cast(headers, &headers_type().arrow())).transpose()?;
        let headers = headers.unwrap_or_else(|| new_null_array(&headers_type().arrow(), rows));
        let (most, mut keep) = (self.properties.max_record_bytes(), Vec::with_capacity(rows));
        for row in 0..rows {
            let header_bytes =
                headers_of(&headers, row).map(|(name, value)| name.len() + value.map_or(0, <[u8]>::len) + 10);
            let bytes = keys.value(row).len()
                + if values.is_valid(row) { values.value(row).len() } else { 0 }
                + header_bytes.sum::<usize>();
            let fault = if bytes > most {
                Some(format!(
                    "its record has {bytes} bytes, and may have {most} (raise 'properties.message.max.bytes', and the topic's limit)"
                ))
            } else if timestamps.is_valid(row) && timestamps.as_primitive::<Int64Type>().value(row) < 0 {
                Some("its timestamp is before 1970".to_owned())
            } else {
                (self.upserts && keys.is_null(row)).then(|| "its key is NULL".to_owned())
            };
            if let Some(fault) = &fault {
                rejects.error(&changes, row, &format!("table `{}` cannot take a row: {fault}", self.name))?;
            }
            let is_replaced = self.upserts
                && changes.kind(row) == ChangeKind::UpdateBefore
                && keys.value(row) == keys.value(row + 1);
            keep.push(fault.is_none() && !is_replaced);
        }
        Chunk::new(vec![Arc::new(keys), Arc::new(values), timestamps, headers], rows)?
            .filter(&BooleanArray::from(keep))
    }

    pub(super) fn open_sink(
        &self,
        topic: &str,
        base_dir: &Path,
        sender: &Sender,
    ) -> Result<(Box<dyn Connection>, Option<Mark>)> {
        let cluster = Cluster::new(&self.properties, base_dir);
        let id = self.is_exact.then(|| format!("{}-{}", self.id_prefix, sender.token));
        let sink = KafkaSink {
            writer: Writer::open(&cluster, topic, id.as_deref(), &[("delivery.report.only.error", "true")])?,
            topic: topic.to_owned(),
            partition: self.only_partition(),
            marks: self
                .is_exact
                .then(|| (self.marks_topic.clone(), sender.token.clone(), sender.name.clone())),
        };
        let mark = if self.is_exact { self.read_mark(&cluster, &sender.token)? } else { None };
        Ok((Box::new(sink), mark))
    }

    fn read_mark(&self, cluster: &Cluster, token: &str) -> Result<Option<Mark>> {
        let (consumer, id) =
            (cluster.consumer(&[("isolation.level", "read_committed")])?, [(self.marks_topic.clone(), 0)]);
        cluster.ensure_topic(&consumer, &self.marks_topic, true)?;
        let (start, mut last) = (cluster.offsets(&consumer, &id, Offset::Beginning)?[0], None);
        Queue::open(&consumer, &id[0], start.unwrap_or(0), &Arc::default())?.take_all(cluster, |record| {
            if record.key() == Some(token.as_bytes()) {
                last = record.value().map(serde_json::from_slice::<StoredMark>);
            }
            Ok(())
        })?;
        match last {
            None => Ok(None),
            Some(Ok(StoredMark { format: MARK_FORMAT, mark, .. })) => Ok(Some(mark)),
            Some(_) => Err(Error::Corrupt(format!(
                "the record of this flow in the topic `{}` is not in format {MARK_FORMAT}; use the Tidegate that wrote it",
                self.marks_topic
            ))),
        }
    }
}

/// Sends what [`KafkaTable::records`] made.
pub(crate) fn send_records(
    writer: &Writer,
    topic: &str,
    partition: Option<i32>,
    records: &Chunk,
) -> Result<()> {
    let columns = records.columns();
    let (keys, values, timestamps) = (
        columns[0].as_binary::<i32>(),
        columns[1].as_binary::<i32>(),
        columns[2].as_primitive::<Int64Type>(),
    );
    for (row, ((key, payload), timestamp)) in keys.iter().zip(values).zip(timestamps).enumerate() {
        let add = |headers: Option<OwnedHeaders>, (key, value)| {
            Some(headers.unwrap_or_default().insert(Header { key, value }))
        };
        let headers = headers_of(&columns[3], row).fold(None, add);
        writer.send(NewRecord { key, payload, timestamp, headers, partition, ..NewRecord::to(topic) })?;
    }
    Ok(())
}

struct KafkaSink {
    writer: Writer,
    topic: String,
    partition: Option<i32>,
    /// Their topic, and the flow's token and name. Without them there are no transactions.
    marks: Option<(String, String, String)>,
}

impl Connection for KafkaSink {
    fn begin(&mut self, _: Mark) -> Result<()> {
        if self.marks.is_some() { self.writer.begin() } else { Ok(()) }
    }

    fn write(&mut self, records: &Chunk) -> Result<()> {
        send_records(&self.writer, &self.topic, self.partition, records)
    }

    fn commit(&mut self, mark: Mark) -> Result<()> {
        // Other flows read their marks only once this transaction has ended, so it comes to their topic last.
        self.writer.flush()?;
        let Some((topic, token, flow)) = &self.marks else { return Ok(()) };
        let value = serde_json::to_vec(&StoredMark { format: MARK_FORMAT, flow: flow.clone(), mark });
        let value = value.map_err(|cause| Error::Internal(cause.to_string()))?;
        self.writer.send(NewRecord::to(topic).partition(0).key(token.as_bytes()).payload(&value))?;
        self.writer.commit()
    }

    /// A commit returns before its markers are in the partitions, and the next transaction starts only after that.
    fn wait_until_shown(&mut self, mark: Mark) -> Result<()> {
        self.begin(mark).and_then(|()| self.commit(mark))
    }
}
