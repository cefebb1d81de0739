//! Sends a statement's rows, all or a few at a time. It reads no faster than the client does.

use std::collections::VecDeque;

use bytes::{BufMut, BytesMut};
use pgwire::api::Type;
use pgwire::messages::PgWireBackendMessage as Backend;
use pgwire::messages::copy::{CopyData, CopyDone, CopyOutResponse};
use pgwire::messages::data::{DataRow, FieldDescription, RowDescription};
use pgwire::messages::extendedquery::PortalSuspended;
use pgwire::messages::response::CommandComplete;
use tidegate_actors::message::Chunk;

use super::command::{Command, Parsed};
use super::encode::{Column, type_of};
use super::wire::{Fault, PROTOCOL_VIOLATION, Reply, Wire};
use crate::engine::Answer;
use crate::error::Error;
use crate::sql::Action;

/// A command that was started.
pub(super) enum Progress {
    Rows(Box<Cursor>),
    /// With its tag.
    Done(String),
}

pub(super) struct Cursor {
    answer: Answer,
    types: Vec<Type>,
    binary: Vec<bool>,
    is_copy: bool,
    unsent: VecDeque<Backend>,
}

/// Whether the value at `place` among `count` is binary. There is no format, one for all, or one for each.
pub(super) fn is_binary(formats: &[i16], place: usize, count: usize) -> Reply<bool> {
    match formats {
        [] => Ok(false),
        [format] => Ok(*format == 1),
        _ if formats.len() == count => Ok(formats[place] == 1),
        _ => Err(Fault::error(
            PROTOCOL_VIOLATION,
            format!("{} formats are given for {count} values", formats.len()),
        )),
    }
}

/// Appends a value as `COPY` spells it.
fn escape(value: &[u8], line: &mut BytesMut) {
    for &byte in value {
        match byte {
            b'\\' => line.put_slice(br"\\"),
            b'\t' => line.put_slice(br"\t"),
            b'\n' => line.put_slice(br"\n"),
            b'\r' => line.put_slice(br"\r"),
            _ => line.put_u8(byte),
        }
    }
}

impl Cursor {
    pub(super) fn new(answer: Answer, formats: &[i16], is_copy: bool) -> Reply<Self> {
        let (types, formats) =
            (Vec::from_iter(answer.types.iter().map(type_of)), if is_copy { &[] } else { formats });
        let binary =
            (0..types.len()).map(|place| is_binary(formats, place, types.len())).collect::<Reply<_>>()?;
        Ok(Self { answer, types, binary, is_copy, unsent: VecDeque::new() })
    }

    fn encode(&mut self, chunk: &Chunk) -> arrow::error::Result<()> {
        let normal = chunk.columns()[..self.types.len()]
            .iter()
            .map(Column::normalize)
            .collect::<Result<Vec<_>, _>>()?;
        let columns = normal.iter().map(|column| Column::new(column)).collect::<Result<Vec<_>, _>>()?;
        let (mut value, mut row_bytes) = (Vec::new(), BytesMut::new());
        for row in 0..chunk.len() {
            for (place, (column, &is_binary)) in columns.iter().zip(&self.binary).enumerate() {
                value.clear();
                let is_valid = column.write(row, is_binary, &mut value)?;
                if self.is_copy {
                    if is_valid {
                        escape(&value, &mut row_bytes)
                    } else {
                        row_bytes.put_slice(br"\N")
                    }
                    row_bytes.put_u8(if place + 1 == columns.len() { b'\n' } else { b'\t' });
                } else {
                    row_bytes.put_i32(if is_valid { value.len() as i32 } else { -1 });
                    row_bytes.put_slice(&value);
                }
            }
            self.unsent.push_back(match self.is_copy {
                true => Backend::CopyData(CopyData::new(row_bytes.split().freeze())),
                false => Backend::DataRow(DataRow::new(row_bytes.split(), columns.len() as i16)),
            });
        }
        Ok(())
    }

    /// Sends up to `most` rows, and returns how many if those were the last.
    async fn send(&mut self, wire: &mut Wire, parsed: &Parsed, most: usize) -> Reply<Option<usize>> {
        let mut sent = 0;
        while sent < most {
            if let Some(row) = self.unsent.pop_front() {
                wire.send(row).await?;
                sent += 1;
                continue;
            } else if self.answer.follows {
                wire.flush().await?;
            }
            tokio::task::consume_budget().await;
            let Some(chunk) = wire.wait(self.answer.next()).await?.map_err(|error| parsed.blame(error))?
            else {
                return Ok(Some(sent));
            };
            self.encode(&chunk).map_err(|cause| Error::from(tidegate_actors::Error::from(cause)))?;
        }
        Ok(None)
    }
}

impl Progress {
    pub(super) fn types(&self) -> Option<&[Type]> {
        if let Self::Rows(cursor) = self { Some(&cursor.types) } else { None }
    }

    pub(super) fn description(&self) -> Option<Backend> {
        let Self::Rows(cursor) = self else { return None };
        let field = |((name, own), &is_binary): ((&String, &Type), &bool)| {
            FieldDescription::new(name.replace('\0', ""), 0, 0, own.oid(), -1, -1, is_binary.into())
        };
        let fields = cursor.answer.names.iter().zip(&cursor.types).zip(&cursor.binary).map(field);
        (!cursor.is_copy).then(|| Backend::RowDescription(RowDescription::new(fields.collect())))
    }

    /// Sends up to `most` rows, and then says whether there may be more.
    pub(super) async fn send(&mut self, wire: &mut Wire, parsed: &Parsed, most: usize) -> Reply {
        let tag = match self {
            Self::Done(tag) => tag.clone(),
            Self::Rows(cursor) if cursor.is_copy => {
                let columns = cursor.types.len();
                wire.send(Backend::CopyOutResponse(CopyOutResponse::new(
                    0,
                    columns as i16,
                    vec![0; columns],
                )))
                .await?;
                let rows = cursor.send(wire, parsed, usize::MAX).await?.unwrap_or_default();
                wire.send(Backend::CopyDone(CopyDone::new())).await?;
                format!("COPY {rows}")
            }
            Self::Rows(cursor) => {
                // Only a query of a table without end could go on for good unnoticed.
                if cursor.answer.follows
                    && matches!(&parsed.command, Command::Own(own) if matches!(own.action, Action::Query(_)))
                {
                    let notice = "the input has no end, so this runs until its LIMIT or a cancel; in psql, COPY (...) TO STDOUT shows rows as they come";
                    wire.send(Backend::NoticeResponse(
                        super::wire::report("NOTICE", "00000", notice.to_owned()).into(),
                    ))
                    .await?;
                }
                match cursor.send(wire, parsed, most).await? {
                    Some(rows) => format!("SELECT {rows}"),
                    None => return wire.send(Backend::PortalSuspended(PortalSuspended::new())).await,
                }
            }
        };
        wire.send(Backend::CommandComplete(CommandComplete::new(tag))).await
    }
}
