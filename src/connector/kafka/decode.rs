//! Makes rows of a partition's records, from their keys, their values and what Kafka knows of them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryBuilder, Int32Array, Int64Array, MapBuilder, MapFieldNames, StringViewArray,
    StringViewBuilder, TimestampMillisecondArray, UInt32Array,
};
use arrow::buffer::Buffer;
use arrow::compute::{cast, take};
use tidegate_actors::Result;
use tidegate_actors::message::{ChangeKind, Chunk, Origin, Provenance, SourcePolicy};
use tidegate_actors::rejects::Rejects;

use super::cluster::PartitionId;
use super::queue::Record;
use super::{KafkaTable, Part};
use crate::catalog::Column;
use crate::connector::metadata::key_of;
use crate::format::{Decoder, Envelope, Format, Parsed, Span};

/// The keys or the values of some records, each followed by a line break.
#[derive(Default)]
struct Texts<T> {
    text: T,
    /// By record; absent for a null.
    spans: Vec<Option<Span>>,
}

impl Texts<Vec<u8>> {
    fn push(&mut self, bytes: Option<&[u8]>) {
        self.spans.push(bytes.map(|bytes| (self.text.len() as u32, (self.text.len() + bytes.len()) as u32)));
        if let Some(bytes) = bytes {
            self.text.extend_from_slice(bytes);
            self.text.push(b'\n');
        }
    }

    fn finish(self) -> Texts<Buffer> {
        Texts { text: Buffer::from_vec(self.text), spans: self.spans }
    }
}

impl Texts<Buffer> {
    fn get(&self, record: usize) -> Option<&[u8]> {
        self.spans.get(record)?.map(|(start, end)| &self.text[start as usize..end as usize])
    }

    /// The rows, and each one's record.
    fn parse(&self, decoder: &Decoder) -> Result<(Parsed, Vec<u32>)> {
        let parsed = decoder.parse_messages(&self.text, self.spans.iter().flatten().copied().collect())?;
        let mut record = 0;
        let owner = |&(start, _): &Span| {
            while self.spans[record].is_none_or(|(_, end)| end < start) {
                record += 1;
            }
            record as u32
        };
        let records = parsed.spans.iter().map(owner).collect();
        Ok((parsed, records))
    }
}

/// Records as they were fetched. What no column needs is left out.
pub(super) struct Messages {
    id: PartitionId,
    offsets: Vec<i64>,
    values: Texts<Vec<u8>>,
    keys: Option<Texts<Vec<u8>>>,
    timestamps: Option<Vec<(Option<i64>, &'static str)>>,
    leader_epochs: Option<Vec<Option<i32>>>,
    headers: Option<MapBuilder<StringViewBuilder, BinaryBuilder>>,
}

impl Messages {
    pub(super) fn len(&self) -> usize {
        self.offsets.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.values.text.len() + self.keys.as_ref().map_or(0, |keys| keys.text.len())
    }

    pub(super) fn push(&mut self, record: &Record) {
        self.offsets.push(record.offset());
        self.values.push(record.value());
        self.keys.iter_mut().for_each(|keys| keys.push(record.key()));
        self.timestamps.iter_mut().for_each(|timestamps| timestamps.push(record.timestamp()));
        self.leader_epochs.iter_mut().for_each(|epochs| epochs.push(record.leader_epoch()));
        if let Some(headers) = &mut self.headers {
            // Of two with one name, the last counts.
            for (name, value) in BTreeMap::from_iter(record.headers()) {
                headers.keys().append_value(name);
                headers.values().append_option(value);
            }
            // It fails only if there are more keys than values.
            _ = headers.append(true);
        }
    }
}

struct Block {
    id: PartitionId,
    offsets: Vec<i64>,
    values: Texts<Buffer>,
    keys: Option<Texts<Buffer>>,
    source: Arc<SourcePolicy>,
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "records of {:?}", self.id)
    }
}

impl Provenance for Block {
    fn source(&self) -> &SourcePolicy {
        &self.source
    }

    fn position(&self, record: usize) -> String {
        format!("topic `{}`, partition {}, offset {}", self.id.0, self.id.1, self.offsets[record])
    }

    fn raw(&self, record: usize) -> String {
        let bytes = self.values.get(record).or_else(|| self.keys.as_ref()?.get(record));
        String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned()
    }

    fn size_bytes(&self) -> usize {
        self.values.text.len() + self.offsets.len() * 20
    }
}

/// Where a wanted column comes from.
enum Wanted {
    /// With its place among those that are decoded of it.
    Key(usize),
    Value(usize),
    Metadata(Column),
}

pub(super) struct RecordDecoder {
    wanted: Vec<Wanted>,
    key: Option<Decoder>,
    value: Decoder,
    upserts: bool,
}

impl RecordDecoder {
    pub(super) fn new(
        table: &KafkaTable,
        wanted: &[usize],
        source: &Arc<SourcePolicy>,
        is_timed: bool,
    ) -> Self {
        let place_in = |part: &Part, column: &usize| part.places.iter().position(|place| place == column);
        let decoder = |part: &Part| Decoder {
            options: part.format.clone(),
            columns: part.columns.clone(),
            wanted: Vec::new(),
            key: table.primary_key.iter().filter_map(|column| place_in(part, column)).collect(),
            is_timed,
            source: Arc::clone(source),
        };
        let (mut key, mut value) = (table.key.as_ref().map(decoder), decoder(&table.value));
        let want = |decoder: &mut Decoder, place| {
            decoder.wanted.push(place);
            decoder.wanted.len() - 1
        };
        let origin = |column: &usize| {
            let in_key = table.key.as_ref().and_then(|key| place_in(key, column)).zip(key.as_mut());
            match (in_key, place_in(&table.value, column)) {
                (Some((place, key)), in_value) if table.upserts || in_value.is_none() => {
                    Wanted::Key(want(key, place))
                }
                (_, Some(place)) => Wanted::Value(want(&mut value, place)),
                _ => Wanted::Metadata(table.columns[*column].clone()),
            }
        };
        let wanted = wanted.iter().map(origin).collect();
        Self { wanted, key: key.filter(|key| !key.wanted.is_empty()), value, upserts: table.upserts }
    }

    /// An empty block.
    pub(super) fn messages(&self, id: PartitionId) -> Messages {
        let wants = |start: &str| {
            self.wanted.iter().any(|wanted| matches!(wanted, Wanted::Metadata(column) if key_of(column).is_some_and(|key| key.starts_with(start))))
        };
        let names = || MapFieldNames {
            entry: "entries".to_owned(),
            key: "key".to_owned(),
            value: "value".to_owned(),
        };
        Messages {
            id,
            offsets: Vec::new(),
            values: Texts::default(),
            keys: self.key.as_ref().map(|_| Texts::default()),
            timestamps: wants("timestamp").then(Vec::new),
            leader_epochs: wants("leader-epoch").then(Vec::new),
            headers: wants("headers")
                .then(|| MapBuilder::new(Some(names()), StringViewBuilder::new(), BinaryBuilder::new())),
        }
    }

    /// Gives each tombstone a row among those of the values: a delete, or for `raw` a NULL. In other formats it is no row.
    fn with_tombstones(
        &self,
        values: Parsed,
        records: Vec<u32>,
        block: &Block,
    ) -> Result<(Parsed, Vec<u32>)> {
        let tombstones = (0..)
            .zip(&block.values.spans)
            .filter(|(_, span)| span.is_none())
            .map(|(record, _)| (record, None));
        if !(self.upserts || self.value.options.format == Format::Raw) || tombstones.clone().next().is_none()
        {
            return Ok((values, records));
        }
        let mut rows: Vec<(u32, Option<u32>)> =
            records.into_iter().zip((0..).map(Some)).chain(tombstones).collect();
        rows.sort();
        let old_rows = UInt32Array::from_iter(rows.iter().map(|&(_, row)| row));
        let kind = |row: Option<u32>| {
            if row.is_none() && self.upserts { ChangeKind::Delete } else { ChangeKind::Insert }
        };
        let fault =
            |(row, old): (usize, Option<u32>)| Some((row, values.faults.get(&(old? as usize))?.clone()));
        let parsed = Parsed {
            columns: values
                .columns
                .iter()
                .map(|column| take(column, &old_rows, None))
                .collect::<Result<_, _>>()?,
            spans: Vec::new(),
            faults: old_rows.iter().enumerate().filter_map(fault).collect(),
            kinds: old_rows.iter().map(kind).collect(),
        };
        Ok((parsed, rows.into_iter().map(|(record, _)| record).collect()))
    }

    /// The key's columns for the rows of some `records`. What is wrong with a key is added to `faults`.
    fn keys(
        &self,
        block: &Block,
        records: &[u32],
        faults: &mut BTreeMap<usize, String>,
    ) -> Result<Vec<ArrayRef>> {
        let Some((decoder, texts)) = self.key.as_ref().zip(block.keys.as_ref()) else {
            return Ok(Vec::new());
        };
        let ((keys, owners), mut by_record) = (texts.parse(decoder)?, vec![None; block.offsets.len()]);
        (0..).zip(owners).for_each(|(row, record)| by_record[record as usize] = Some(row));
        let rows = UInt32Array::from_iter(records.iter().map(|&record| by_record[record as usize]));
        for (row, key) in rows.iter().enumerate() {
            let fault = match key {
                Some(key) => keys.faults.get(&(key as usize)).map(|fault| format!("in its key, {fault}")),
                None => self.upserts.then(|| "it has no key".to_owned()),
            };
            faults.extend(fault.map(|fault| (row, fault)));
        }
        Ok(keys.columns.iter().map(|column| take(column, &rows, None)).collect::<Result<_, _>>()?)
    }

    pub(super) fn decode(&self, messages: Messages, rejects: &mut Rejects) -> Result<Chunk> {
        let Messages { id, offsets, values, keys, timestamps, leader_epochs, headers } = messages;
        let (values, keys, source) =
            (values.finish(), keys.map(Texts::finish), Arc::clone(&self.value.source));
        let block = Block { id, offsets, values, keys, source };
        let (values, records) = block.values.parse(&self.value)?;
        let (mut rows, records) = self.with_tombstones(values, records, &block)?;
        let keys = self.keys(&block, &records, &mut rows.faults)?;

        let (records, count, headers) =
            (UInt32Array::from(records), block.offsets.len(), headers.map(|mut headers| headers.finish()));
        let timestamps = || timestamps.iter().flatten();
        let envelopes = std::cell::LazyCell::new(|| {
            Vec::from_iter(
                (0..count).map(|record| Envelope::of(block.values.get(record).unwrap_or_default())),
            )
        });
        let sources = || envelopes.iter().map(|envelope| envelope.source.as_deref());
        let source_text = |field: fn(&Envelope) -> &Option<String>| {
            Arc::new(StringViewArray::from_iter(sources().map(|source| field(source?).as_deref())))
        };
        let metadata = |column: &Column| -> Result<ArrayRef> {
            let by_record: ArrayRef = match key_of(column).unwrap_or_default() {
                "headers" if let Some(headers) = &headers => Arc::new(headers.clone()),
                "partition" => Arc::new(Int32Array::from_value(block.id.1, count)),
                "offset" => Arc::new(Int64Array::from(block.offsets.clone())),
                "leader-epoch" => Arc::new(Int32Array::from_iter(leader_epochs.iter().flatten())),
                "timestamp" => {
                    Arc::new(TimestampMillisecondArray::from_iter(timestamps().map(|&(millis, _)| millis)))
                }
                "timestamp-type" => {
                    Arc::new(StringViewArray::from_iter_values(timestamps().map(|&(_, kind)| kind)))
                }
                "value.ingestion-timestamp" => Arc::new(TimestampMillisecondArray::from_iter(
                    envelopes.iter().map(|envelope| envelope.ts_ms),
                )),
                "value.source.timestamp" => {
                    Arc::new(TimestampMillisecondArray::from_iter(sources().map(|source| source?.ts_ms)))
                }
                "value.source.database" => source_text(|source| &source.db),
                "value.source.schema" => source_text(|source| &source.schema),
                "value.source.table" => source_text(|source| &source.table),
                _ => Arc::new(StringViewArray::from_iter_values(std::iter::repeat_n(&block.id.0, count))),
            };
            Ok(cast(&take(&by_record, &records, None)?, &column.sql_type.arrow())?)
        };
        let column = |wanted: &Wanted| match wanted {
            Wanted::Key(place) => Ok(Arc::clone(&keys[*place])),
            Wanted::Value(place) => Ok(Arc::clone(&rows.columns[*place])),
            Wanted::Metadata(column) => metadata(column),
        };
        rows.columns = self.wanted.iter().map(column).collect::<Result<_>>()?;
        drop(envelopes);
        rows.into_chunk(Origin { block: Arc::new(block), records }, rejects)
    }
}
