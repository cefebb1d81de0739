//! String functions.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray, StringViewBuilder};
use arrow::datatypes::DataType;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use parking_lot::Mutex;
use regex::Regex;

use super::Parameter::{Integer, Text};
use super::{Arguments, Function};

/// How many compiled patterns are kept between batches.
const MAX_PATTERNS: usize = 32;

pub(super) fn functions() -> [Function; 2] {
    let patterns = Mutex::new(Vec::new());
    let extract =
        Function::new("regexp_extract", &[Text, Text, Integer], DataType::Utf8View, move |arguments| {
            regexp_extract(arguments, &patterns)
        });
    [
        Function::new("split_index", &[Text, Text, Integer], DataType::Utf8View, split_index),
        Function { optional: 1, ..extract },
    ]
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
fn nth_between(
    mut separators: impl Iterator<Item = usize>,
    width: usize,
    length: usize,
    index: usize,
) -> Option<std::ops::Range<usize>> {
    let start = if index == 0 { 0 } else { separators.nth(index - 1)? + width };
    Some(start..separators.next().unwrap_or(length))
}

/// A group of the first match, or all of it; NULL if there is none.
fn regexp_extract(arguments: &Arguments, idle: &Mutex<Vec<Regex>>) -> Result<ArrayRef> {
    let mut groups = (arguments.arrays.len() > 2).then(|| arguments.integers(2));
    let mut parts = StringViewBuilder::with_capacity(arguments.rows);
    // A pattern is taken out of the pool while it is used, so workers do not share its scratch space.
    let give_back = |regex: Regex| {
        let mut idle = idle.lock();
        if idle.len() == MAX_PATTERNS {
            idle.remove(0);
        }
        idle.push(regex);
    };
    let mut current: Option<(Regex, regex::CaptureLocations)> = None;
    for (text, pattern) in arguments.texts(0).zip(arguments.texts(1)) {
        let group = groups.as_mut().map_or(Some(0), |groups| usize::try_from(groups.next()??).ok());
        let (Some(text), Some(pattern), Some(group)) = (text, pattern, group) else {
            parts.append_null();
            continue;
        };
        let (regex, locations) = match &mut current {
            Some((regex, locations)) if regex.as_str() == pattern => (&*regex, locations),
            current => {
                current.take().into_iter().for_each(|(regex, _)| give_back(regex));
                let pooled = idle.lock().extract_if(.., |regex| regex.as_str() == pattern).next();
                let regex = pooled
                    .map_or_else(|| Regex::new(pattern), Ok)
                    .map_err(|cause| exec_datafusion_err!("{cause}"))?;
                let locations = regex.capture_locations();
                let (regex, locations) = current.insert((regex, locations));
                (&*regex, locations)
            }
        };
        parts.append_option(
            regex
                .captures_read(locations, text)
                .and_then(|_| locations.get(group))
                .map(|(start, end)| &text[start..end]),
        );
    }
    current.into_iter().for_each(|(regex, _)| give_back(regex));
    Ok(Arc::new(parts.finish()))
}
