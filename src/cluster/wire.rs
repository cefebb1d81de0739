//! What partitions send each other. A message starts with the format in one byte, and its kind in another.
//!
//! **Rows**, of kind 0, go on with a little-endian `u32` length, a [`Header`] in JSON, and an Arrow IPC stream of one batch.
//! Its last columns are the change kinds and the stamps, if it has those. **Progress**, of kind 1, is JSON.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, UInt8Array, make_array};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Int64Type, UInt8Type};
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use serde::{Deserialize, Serialize};
use tidegate_actors::message::{ChangeKind, Chunk, EventTime, SourcePolicy};
use tidegate_actors::{Error, Result};

use crate::connector::decoded_rows;
use crate::connector::scan::Stand;

const FORMAT: u8 = 1;
const ROWS: u8 = 0;
const PROGRESS: u8 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Header {
    is_right: bool,
    is_copy: bool,
    has_kinds: bool,
    has_stamps: bool,
    /// Unless the rows are derived. Their places in it stay behind.
    source: Option<SourcePolicy>,
}

/// Where a partition is. It follows all the rows that it covers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    pub(super) watermark: EventTime,
    /// Only a flow's first shuffle carries these.
    pub(super) scans: Vec<Option<Stand>>,
}

impl Progress {
    pub(super) const START: Self = Self { watermark: EventTime::START, scans: Vec::new() };

    pub(super) fn encode(&self, sender: u32) -> Result<Vec<u8>> {
        Ok([&[FORMAT, PROGRESS][..], &json(&(sender, self))?].concat())
    }
}

pub(super) enum Message {
    Rows(Chunk),
    /// With its sender.
    Progress(u32, Progress),
}

fn json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|cause| Error::Internal(cause.to_string()))
}

/// A view keeps all of its buffers, and IPC would write them.
fn compact(array: &ArrayRef) -> Result<ArrayRef> {
    Ok(match array.data_type() {
        DataType::Utf8View => Arc::new(array.as_string_view().gc()),
        DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
        nested if nested.is_nested() => {
            let data = array.to_data();
            let children =
                data.child_data().iter().map(|child| Ok(compact(&make_array(child.clone()))?.to_data()));
            let children = children.collect::<Result<_>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
        _ => Arc::clone(array),
    })
}

/// The rows of one message, as they are gathered.
pub(super) struct Rows {
    header: Header,
    batches: Vec<RecordBatch>,
    pub(super) bytes: usize,
}

impl Rows {
    pub(super) fn of(chunk: &Chunk) -> Result<Self> {
        let kinds = chunk
            .kinds()
            .map(|kinds| Arc::new(UInt8Array::from_iter_values(kinds.iter().map(|&kind| kind as u8))) as _);
        let stamps = chunk.stamps().map(|stamps| Arc::new(Int64Array::from(stamps.to_vec())) as _);
        let header = Header {
            is_right: chunk.side() == 1,
            is_copy: chunk.is_copy(),
            has_kinds: kinds.is_some(),
            has_stamps: stamps.is_some(),
            source: chunk.origin().map(|origin| origin.block.source().clone()),
        };
        let columns = chunk.columns().iter().map(compact).chain(kinds.into_iter().chain(stamps).map(Ok));
        let batch = Chunk::new(columns.collect::<Result<_>>()?, chunk.len())?.batch().clone();
        Ok(Self { header, bytes: batch.get_array_memory_size(), batches: vec![batch] })
    }

    /// Whether `other` may go in the same message.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.header == other.header && self.batches[0].schema() == other.batches[0].schema()
    }

    pub(super) fn append(&mut self, mut other: Self) {
        self.batches.append(&mut other.batches);
        self.bytes += other.bytes;
    }

    pub(super) fn encode(self) -> Result<Vec<u8>> {
        let (header, batch) =
            (json(&self.header)?, concat_batches(self.batches[0].schema_ref(), &self.batches)?);
        let mut message = Vec::with_capacity(self.bytes + header.len());
        message.extend([FORMAT, ROWS].into_iter().chain((header.len() as u32).to_le_bytes()).chain(header));
        let options = IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?;
        let mut writer = StreamWriter::try_new_with_options(message, batch.schema_ref(), options)?;
        Ok(writer.write(&batch).and_then(|()| writer.into_inner())?)
    }
}

fn decode_rows(bytes: &[u8]) -> Option<Chunk> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (header, stream) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    let Header { is_right, is_copy, has_kinds, has_stamps, source } = serde_json::from_slice(header).ok()?;
    let (_, mut columns, rows) = StreamReader::try_new(stream, None).ok()?.next()?.ok()?.into_parts();
    let stamps =
        if has_stamps { Some(columns.pop()?.as_primitive_opt::<Int64Type>()?.clone()) } else { None };
    let kinds = if has_kinds {
        columns.pop()?.as_primitive_opt::<UInt8Type>()?.values().to_vec()
    } else {
        Vec::new()
    };
    let kinds = kinds
        .into_iter()
        .map(|kind| ChangeKind::ALL.get(usize::from(kind)).copied())
        .collect::<Option<_>>()?;
    let (all, mut chunk) = (Vec::from_iter(0..columns.len()), Chunk::new(columns, rows).ok()?);
    if let Some(source) = source {
        let place = format!("a row of `{}`, after a shuffle", source.name);
        chunk = decoded_rows(chunk, &all, &Arc::new(source), move |_| place.clone()).ok()?;
    }
    let chunk = chunk.with_kinds(kinds).with_stamps(stamps).marked_copy(is_copy);
    Some(if is_right { chunk.on_right_side() } else { chunk })
}

/// Nothing unless it is a message in this format.
pub(super) fn decode(bytes: &[u8]) -> Option<Message> {
    match bytes {
        [FORMAT, ROWS, rest @ ..] => decode_rows(rest).map(Message::Rows),
        [FORMAT, PROGRESS, rest @ ..] => {
            serde_json::from_slice(rest).ok().map(|(sender, progress)| Message::Progress(sender, progress))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{ListBuilder, StringViewArray, StringViewBuilder, UInt32Array};

    use super::*;

    #[test]
    fn rows_arrive_with_all_that_is_known_of_them_and_without_their_neighbours_text() {
        let text = |row: u32| format!("{row:01000}");
        let mut lists = ListBuilder::new(StringViewBuilder::new());
        (0..100).for_each(|row| lists.append_value([Some(text(row)), None]));
        let columns: Vec<ArrayRef> =
            vec![Arc::new(StringViewArray::from_iter_values((0..100).map(text))), Arc::new(lists.finish())];
        let source =
            Arc::new(SourcePolicy { name: "t".to_owned(), reject_errors: true, fail_on_late: false });
        let chunk =
            decoded_rows(Chunk::new(columns, 100).unwrap(), &[0, 1], &source, |_| String::new()).unwrap();
        let kinds = (0..100).map(|row| ChangeKind::ALL[row % 4]).collect();
        let chunk =
            chunk.with_kinds(kinds).with_stamps(Some((0..100).collect())).on_right_side().marked_copy(true);
        let take = |rows: &[u32]| chunk.take(&UInt32Array::from(rows.to_vec())).unwrap();

        let (mut rows, more) = (Rows::of(&take(&[1, 2])).unwrap(), Rows::of(&take(&[7, 8])).unwrap());
        assert!(rows.is_like(&more) && !rows.is_like(&Rows::of(&take(&[0]).marked_copy(false)).unwrap()));
        rows.append(more);
        let (mut bytes, expected) = (rows.encode().unwrap(), take(&[1, 2, 7, 8]));
        assert!(bytes.len() < 10_000, "{}", bytes.len());
        let Some(Message::Rows(found)) = decode(&bytes) else { panic!("no rows") };
        assert_eq!(
            (found.batch(), found.kinds(), found.stamps()),
            (expected.batch(), expected.kinds(), expected.stamps())
        );
        assert_eq!(
            (found.side(), found.is_copy(), found.origin().unwrap().block.source()),
            (1, true, &*source)
        );
        assert!(decode(&bytes[..bytes.len() / 2]).is_none());
        bytes[0] += 1;
        assert!(decode(&bytes).is_none());
    }
}
