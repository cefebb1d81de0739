//! Prints a statement's rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow::util::pretty::pretty_format_batches_with_schema;
use tidegate_actors::message::Chunk;

use super::args::{Format, Shared};
use super::console::{Console, printable};
use crate::engine::{Answer, Session};
use crate::error::{Error, Result};
use crate::format::{RowWriter, Style};
use crate::sql::Statement;

/// A table's columns are as wide as their widest value, so a long result is printed as tables of about this many rows.
const TABLE_ROWS: usize = 10_000;

/// Runs a statement, and prints its rows if it has any.
pub(super) async fn execute(
    session: &mut Session,
    statement: &Statement,
    flags: &Shared,
    console: &Console,
) -> Result<()> {
    let Some(answer) = session.execute(statement).await? else { return Ok(()) };
    print(answer, flags.format, flags.changelog, console)
        .await
        .map_err(|error| error.at_statement(statement.place))
}

async fn print(mut answer: Answer, format: Format, changelog: bool, console: &Console) -> Result<()> {
    let style = match format {
        Format::Table => return print_tables(answer, changelog, console).await,
        Format::Csv => Style::Csv(b','),
        Format::Json => Style::Json,
    };
    let (rows, mut text) = (RowWriter::new(style, answer.names.clone()).with_kinds(changelog), Vec::new());
    rows.header(&mut text);
    while let Some(chunk) = answer.next().await? {
        rows.write(&chunk, &mut text)?;
        console.print(&text)?;
        text.clear();
    }
    console.print(&text)
}

async fn print_tables(mut answer: Answer, changelog: bool, console: &Console) -> Result<()> {
    let names = changelog.then_some("op").into_iter().chain(answer.names.iter().map(String::as_str));
    let schema = Arc::new(Schema::new(
        names.map(|name| Field::new(printable(name), DataType::Utf8, false)).collect::<Vec<_>>(),
    ));
    let (mut page, mut printed) = (Vec::<RecordBatch>::new(), false);
    loop {
        let chunk = answer.next().await?;
        if let Some(chunk) = chunk.as_ref().filter(|chunk| !chunk.is_empty()) {
            let columns =
                as_text(chunk, answer.names.len(), changelog).map_err(tidegate_actors::Error::from)?;
            page.push(RecordBatch::try_new(Arc::clone(&schema), columns).map_err(Error::internal)?);
        }
        let rows: usize = page.iter().map(RecordBatch::num_rows).sum();
        if rows >= TABLE_ROWS || (rows > 0 && answer.follows) || (chunk.is_none() && (rows > 0 || !printed)) {
            let table = pretty_format_batches_with_schema(Arc::clone(&schema), &std::mem::take(&mut page))
                .map_err(Error::internal)?;
            console.print(format!("{table}\n").as_bytes())?;
            printed = true;
        }
        if chunk.is_none() {
            return Ok(());
        }
    }
}

fn as_text(chunk: &Chunk, width: usize, changelog: bool) -> arrow::error::Result<Vec<ArrayRef>> {
    let options = FormatOptions::new().with_null("NULL").with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.f"));
    let kinds = changelog
        .then(|| Ok((0..chunk.len()).map(|row| Some(chunk.kind(row).symbol())).collect::<StringArray>()));
    let columns = chunk.columns()[..width].iter().map(|column| {
        let formatter = ArrayFormatter::try_new(column, &options)?;
        (0..chunk.len()).map(|row| Ok(Some(printable(&formatter.value(row).try_to_string()?)))).collect()
    });
    kinds.into_iter().chain(columns).map(|column| column.map(|column| Arc::new(column) as ArrayRef)).collect()
}
