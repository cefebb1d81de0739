//! String functions.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, StringViewArray};
use arrow::datatypes::DataType;
use datafusion::error::Result;

use super::Parameter::{Integer, Text};
use super::{Arguments, Function, check_length};

pub(super) fn functions() -> Vec<Function> {
    let text = |name, parameters, body: fn(&Arguments) -> Result<ArrayRef>| {
        Function::new(name, parameters, DataType::Utf8View, body)
    };
    let test = |name, holds: fn(&str) -> bool| {
        Function::new(name, &[Text], DataType::Boolean, move |arguments| {
            Ok(Arc::new(
                arguments
                    .texts(0)
                    .map(|text| Some(text.is_some_and(|text| !text.is_empty() && holds(text))))
                    .collect::<BooleanArray>(),
            ))
        })
    };
    vec![
        test("is_digit", |text| text.bytes().all(|byte| byte.is_ascii_digit())),
        test("is_alpha", |text| text.chars().all(char::is_alphabetic)),
        test("is_decimal", |text| {
            text.contains(|char: char| char.is_ascii_digit()) && text.parse::<f64>().is_ok()
        }),
        text("split_index", &[Text, Text, Integer][..], split_index),
        text("substring", &[Text, Integer, Integer], substring).optional(1),
        text("left", &[Text, Integer], |arguments| end(arguments, |text, count| split_after(text, count).0)),
        text("right", &[Text, Integer], |arguments| {
            end(arguments, |text, count| split_after(text, text.chars().count().saturating_sub(count)).1)
        }),
        text("lpad", &[Text, Integer, Text], |arguments| pad(arguments, |text, padding| padding + text)),
        text("rpad", &[Text, Integer, Text], |arguments| {
            pad(arguments, |text, padding| text.to_owned() + &padding)
        }),
        text("repeat", &[Text, Integer], repeat),
        Function::new("locate", &[Text, Text, Integer], DataType::Int64, locate).optional(1),
    ]
}

/// The first `count` characters, and the rest.
fn split_after(text: &str, count: usize) -> (&str, &str) {
    match text.get(..count) {
        Some(start) if start.is_ascii() => text.split_at(count),
        _ => text.split_at(text.char_indices().nth(count).map_or(text.len(), |(at, _)| at)),
    }
}

/// Positions count from 1, or back from the end. 0 is as 1.
fn substring(arguments: &Arguments) -> Result<ArrayRef> {
    let parts = arguments.texts(0).zip(arguments.integers(1)).zip(arguments.integers_or(2, i64::MAX)).map(
        |((text, from), length)| {
            let (text, distance, length) =
                (text?, from?.unsigned_abs() as usize, usize::try_from(length?).ok()?);
            let skipped = if from? < 0 {
                text.chars().count().checked_sub(distance)
            } else {
                Some(distance.saturating_sub(1))
            };
            Some(skipped.map_or("", |skipped| split_after(split_after(text, skipped).1, length).0))
        },
    );
    Ok(Arc::new(parts.collect::<StringViewArray>()))
}

fn end(arguments: &Arguments, take: fn(&str, usize) -> &str) -> Result<ArrayRef> {
    let ends = arguments
        .texts(0)
        .zip(arguments.integers(1))
        .map(|(text, count)| Some(take(text?, count?.try_into().unwrap_or(0))));
    Ok(Arc::new(ends.collect::<StringViewArray>()))
}

/// Cuts or pads to a length. NULL if that is negative, or the padding is empty.
fn pad(arguments: &Arguments, join: fn(&str, String) -> String) -> Result<ArrayRef> {
    let padded = arguments.texts(0).zip(arguments.integers(1)).zip(arguments.texts(2)).map(
        |((text, length), padding)| match (
            text,
            length.and_then(|length| usize::try_from(length).ok()),
            padding.filter(|padding| !padding.is_empty()),
        ) {
            (Some(text), Some(length), Some(padding)) => {
                check_length(length)?;
                let (text, _) = split_after(text, length);
                Ok(Some(join(text, padding.chars().cycle().take(length - text.chars().count()).collect())))
            }
            _ => Ok(None),
        },
    );
    Ok(Arc::new(padded.collect::<Result<StringViewArray>>()?))
}

fn repeat(arguments: &Arguments) -> Result<ArrayRef> {
    let repeated = arguments.texts(0).zip(arguments.integers(1)).map(|(text, count)| {
        let Some((text, count)) = text.zip(count) else { return Ok(None) };
        let count = usize::try_from(count).unwrap_or(0);
        check_length(text.chars().count().saturating_mul(count)).map(|()| Some(text.repeat(count)))
    });
    Ok(Arc::new(repeated.collect::<Result<StringViewArray>>()?))
}

/// Where the first argument starts in the second, from a position on; 0 if it does not.
fn locate(arguments: &Arguments) -> Result<ArrayRef> {
    let positions = arguments.texts(0).zip(arguments.texts(1)).zip(arguments.integers_or(2, 1)).map(
        |((wanted, text), from)| {
            let (text, skipped) = (text?, (from?.max(1) - 1) as usize);
            let (before, rest) = split_after(text, skipped);
            Some(rest.find(wanted?).map_or(0, |at| text[..before.len() + at].chars().count() as i64 + 1))
        },
    );
    Ok(Arc::new(positions.collect::<Int64Array>()))
}

/// The part with a given number, from 0; NULL if there is none.
fn split_index(arguments: &Arguments) -> Result<ArrayRef> {
    let part = |((text, separator), index): ((Option<&'_ str>, Option<&str>), Option<i64>)| {
        let (text, index) = (text.filter(|text| !text.is_empty())?, usize::try_from(index?).ok()?);
        match *separator?.as_bytes() {
            [] => Some(0..text.len()).filter(|_| index == 0),
            [byte] => nth_between(
                text.bytes().enumerate().filter_map(|(at, found)| (found == byte).then_some(at)),
                1,
                text.len(),
                index,
            ),
            ref bytes => {
                nth_between(memchr::memmem::find_iter(text.as_bytes(), bytes), bytes.len(), text.len(), index)
            }
        }
    };
    let ranges = arguments.texts(0).zip(arguments.texts(1)).zip(arguments.integers(2)).map(part);
    Ok(Arc::new(
        arguments.texts(0).zip(ranges).map(|(text, range)| text?.get(range?)).collect::<StringViewArray>(),
    ))
}

/// The `index`-th stretch between separators of `width` bytes that start at `separators`.
// As a call, it makes Nexmark's q22 an eighth slower.
#[inline(always)]
fn nth_between(
    mut separators: impl Iterator<Item = usize>,
    width: usize,
    length: usize,
    index: usize,
) -> Option<std::ops::Range<usize>> {
    let start = if index == 0 { 0 } else { separators.nth(index - 1)? + width };
    Some(start..separators.next().unwrap_or(length))
}
