//! Splits CSV (RFC 4180, with any one-byte ASCII delimiter) into cells.
//!
//! A block with no quote and no irregular line is indexed where it lies, 64 bytes at a time.
//! Any other is copied record by record. A quote has meaning only at the start of a field.

use arrow::buffer::Buffer;
use memchr::{memchr, memchr2, memrchr};
use wide::u8x16;

use super::cells::{Cells, CellsBuilder};
use super::decoder::Split;
use super::{Layout, Span};

/// Where the quoted field that opens at `open` closes.
fn closing_quote(text: &[u8], open: usize) -> Option<usize> {
    let mut from = open + 1;
    loop {
        let quote = from + memchr(b'"', &text[from..])?;
        if text.get(quote + 1) != Some(&b'"') {
            return Some(quote);
        }
        from = quote + 2;
    }
}

/// The length of the whole records that `text` starts with: up to its last line break outside quotes.
pub(super) fn frame(text: &[u8], delimiter: u8) -> usize {
    let (mut from, mut whole) = (0, 0);
    loop {
        let quote = memchr(b'"', &text[from..]).map(|found| from + found);
        if let Some(line_end) = memrchr(b'\n', &text[from..quote.unwrap_or(text.len())]) {
            whole = from + line_end + 1;
        }
        let opens_field =
            |quote: usize| quote == 0 || text[quote - 1] == delimiter || text[quote - 1] == b'\n';
        match quote
            .and_then(|quote| if opens_field(quote) { closing_quote(text, quote) } else { Some(quote) })
        {
            Some(passed) => from = passed + 1,
            None => return whole,
        }
    }
}

/// Adds the cells of the record at `start` to `cells`. Returns where it ends, before its
/// line break, and what is wrong with its quotes.
pub(super) fn read_record(
    text: &[u8],
    start: usize,
    delimiter: u8,
    cells: &mut CellsBuilder,
) -> (usize, Option<&'static str>) {
    let (mut at, mut fault) = (start, None);
    loop {
        let quoted = text.get(at) == Some(&b'"');
        if quoted {
            let Some(close) = closing_quote(text, at) else {
                // Only this line is given up, so that the lines after it are still read.
                return (
                    memchr(b'\n', &text[at..]).map_or(text.len(), |found| at + found),
                    Some("a quote is never closed"),
                );
            };
            let mut inside = &text[at + 1..close];
            while let Some(quote) = memchr(b'"', inside) {
                cells.text.extend_from_slice(&inside[..=quote]);
                inside = &inside[quote + 2..];
            }
            cells.text.extend_from_slice(inside);
            at = close + 1;
        }
        let end = memchr2(delimiter, b'\n', &text[at..]).map_or(text.len(), |found| at + found);
        let is_last = text.get(end) != Some(&delimiter);
        let rest = &text[at..end];
        if !quoted {
            cells.text.extend_from_slice(if is_last {
                rest.strip_suffix(b"\r").unwrap_or(rest)
            } else {
                rest
            });
        } else if !rest.trim_ascii().is_empty() {
            let is_json = text[start..].starts_with(b"{\"");
            fault = Some(if is_json {
                "it looks like JSON, and is read as CSV"
            } else {
                "text follows a closing quote"
            });
        }
        cells.end_cell(quoted);
        if is_last {
            return (end, fault);
        }
        at = end + 1;
    }
}

pub(super) fn split(text: &Buffer, layout: &Layout) -> Split {
    split_in_place(text, layout).unwrap_or_else(|| split_by_copying(text, layout))
}

/// The start of every cell, and the number of lines. `None` if there is a quote.
fn index(text: &[u8], delimiter: u8) -> Option<(Vec<u32>, usize)> {
    let (blocks, rest) = text.as_chunks::<64>();
    let mut last = [if delimiter == 0 { 1 } else { 0 }; 64];
    last[..rest.len()].copy_from_slice(rest);
    let mut starts = Vec::with_capacity(text.len() / 8);
    starts.push(0);
    let [delimiters, newlines, quotes] = [delimiter, b'\n', b'"'].map(u8x16::splat);
    let mut any_quote = u8x16::splat(0);
    for (number, block) in blocks.iter().chain([&last]).enumerate() {
        let mut ends = 0u64;
        for (lane, bytes) in block.as_chunks::<16>().0.iter().enumerate() {
            let bytes = u8x16::from(*bytes);
            any_quote |= bytes.simd_eq(quotes);
            ends |=
                u64::from((bytes.simd_eq(delimiters) | bytes.simd_eq(newlines)).to_bitmask()) << (16 * lane);
        }
        // Four at a time, whether there are that many or not, spares most of the branches.
        let length = starts.len() + ends.count_ones() as usize;
        loop {
            starts.extend_from_slice(&[(); 4].map(|()| {
                let start = number as u32 * 64 + ends.trailing_zeros() + 1;
                ends &= ends.wrapping_sub(1);
                start
            }));
            if ends == 0 {
                break starts.truncate(length);
            }
        }
    }
    (any_quote.to_bitmask() == 0).then(|| (starts, super::count_lines(text) as usize))
}

pub(super) fn split_in_place(text: &Buffer, layout: &Layout) -> Option<Split> {
    let width = layout.width;
    let (starts, lines) = index(text, layout.delimiter)?;
    if starts.len() != lines * width + 1 || text.last() != Some(&b'\n') {
        return None;
    }
    // With as many records as line breaks, and each ending in one, all have `width` cells.
    let mut spans = Vec::with_capacity(lines);
    for record in starts.windows(width + 1).step_by(width) {
        let (start, end) = (record[0], record[width] - 1);
        let line = &text[start as usize..end as usize];
        let is_blank = line.strip_suffix(b"\r").unwrap_or(line).len() < width;
        if text[end as usize] != b'\n' || is_blank {
            return None;
        }
        spans.push((start, end));
    }
    let cells = Cells {
        text: text.clone(),
        starts,
        width,
        quoted: Vec::new(),
        may_end_in_cr: true,
        is_utf8: Default::default(),
    };
    Some(Split { cells, spans, faults: Default::default(), kinds: Vec::new() })
}

pub(super) fn split_by_copying(text: &[u8], layout: &Layout) -> Split {
    let mut cells = CellsBuilder::with_capacity(text.len());
    let (mut spans, mut faults) = (Vec::new(), std::collections::BTreeMap::new());
    let mut start = 0;
    while start < text.len() {
        let first = cells.len();
        let (end, fault) = read_record(text, start, layout.delimiter, &mut cells);
        let found = cells.len() - first;
        let is_spaces = found == 1 && layout.width > 1 && text[start..end].trim_ascii().is_empty();
        if fault.is_none() && (is_spaces || cells.is_blank_from(first)) && !layout.keeps_empty_row(found) {
            cells.blank_from(first, 0);
        } else {
            let wrong_width = || (found != layout.width).then(|| layout.wrong_width(found));
            if let Some(fault) = fault.map(str::to_owned).or_else(wrong_width) {
                faults.insert(spans.len(), fault);
                cells.blank_from(first, layout.width);
            }
            spans.push((start as u32, end as u32));
        }
        start = end + 1;
    }
    Split { cells: cells.finish(layout.width), spans, faults, kinds: Vec::new() }
}

/// One record for each of `messages`.
pub(super) fn split_messages(text: &Buffer, messages: Vec<Span>, layout: &Layout) -> Split {
    if let Some(split) = split_in_place(text, layout).filter(|split| split.spans == messages) {
        return split;
    }
    let (mut cells, mut faults) =
        (CellsBuilder::with_capacity(text.len()), std::collections::BTreeMap::new());
    for (row, &(start, end)) in messages.iter().enumerate() {
        let (first, message) = (cells.len(), &text[start as usize..end as usize]);
        let (end, fault) = read_record(message, 0, layout.delimiter, &mut cells);
        let fault =
            fault.or((!message[end..].trim_ascii().is_empty()).then_some("it has more than one line"));
        let found = cells.len() - first;
        let wrong_width = || format!("it has {found} fields, and should have {}", layout.width);
        if let Some(fault) = fault.map(str::to_owned).or_else(|| (found != layout.width).then(wrong_width)) {
            faults.insert(row, fault);
            cells.blank_from(first, layout.width);
        }
    }
    Split { cells: cells.finish(layout.width), spans: messages, faults, kinds: Vec::new() }
}
