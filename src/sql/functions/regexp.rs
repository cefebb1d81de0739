//! Regular expressions.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, StringViewBuilder};
use arrow::datatypes::DataType;
use datafusion::error::Result;
use regex::{CaptureLocations, NoExpand, Regex};

use super::Parameter::{Checked, Integer, Text};
use super::pool::Pool;
use super::{Arguments, Function, Parameter};

const REGEX: Parameter = Checked(|pattern| compile(pattern).map(drop));
const SIMILAR: Parameter = Checked(|pattern| compile_similar(pattern).map(drop));

type Compiled = (Regex, CaptureLocations);

fn compile(pattern: &str) -> Result<Compiled, String> {
    let regex = Regex::new(pattern).map_err(|cause| cause.to_string())?;
    let locations = regex.capture_locations();
    Ok((regex, locations))
}

/// SQL's `SIMILAR TO`: it matches the whole text, `%` and `_` are wildcards, and `\` is plain.
fn compile_similar(pattern: &str) -> Result<Compiled, String> {
    let mut in_class = false;
    let translate = |char: char| {
        in_class = (in_class || char == '[') && char != ']';
        match char {
            '%' if !in_class => ".*".to_owned(),
            '_' if !in_class => ".".to_owned(),
            '^' if in_class => char.to_string(),
            '\\' | '^' | '$' | '&' | '~' => format!("\\{char}"),
            _ => char.to_string(),
        }
    };
    compile(&format!("^(?s:{})$", pattern.chars().map(translate).collect::<String>()))
}

pub(super) fn functions() -> Vec<Function> {
    let pooled =
        |name, parameters, returns, compile, body: fn(&Arguments, &Pool<Compiled>) -> Result<ArrayRef>| {
            let pool = Pool::new(compile);
            Function::new(name, parameters, returns, move |arguments| body(arguments, &pool))
        };
    vec![
        pooled("regexp", &[Text, REGEX][..], DataType::Boolean, compile as fn(&str) -> _, matches),
        pooled("SIMILAR TO", &[Text, SIMILAR], DataType::Boolean, compile_similar, matches),
        pooled("regexp_replace", &[Text, REGEX, Text], DataType::Utf8View, compile, replace),
        pooled("regexp_extract", &[Text, REGEX, Integer], DataType::Utf8View, compile, extract).optional(1),
    ]
}

fn matches(arguments: &Arguments, pool: &Pool<Compiled>) -> Result<ArrayRef> {
    let mut lease = pool.lease();
    let rows = arguments.texts(0).zip(arguments.texts(1)).map(|(text, pattern)| {
        text.zip(pattern).map(|(text, pattern)| Ok(lease.get(pattern)?.0.is_match(text))).transpose()
    });
    Ok(Arc::new(rows.collect::<Result<BooleanArray>>()?))
}

/// Replaces every match. As in Flink, the replacement is plain text, in which `$1` is no group.
fn replace(arguments: &Arguments, pool: &Pool<Compiled>) -> Result<ArrayRef> {
    let (mut lease, mut texts) = (pool.lease(), StringViewBuilder::with_capacity(arguments.rows));
    for ((text, pattern), replacement) in arguments.texts(0).zip(arguments.texts(1)).zip(arguments.texts(2)) {
        match (text, pattern, replacement) {
            (Some(text), Some(pattern), Some(replacement)) => {
                texts.append_value(lease.get(pattern)?.0.replace_all(text, NoExpand(replacement)))
            }
            _ => texts.append_null(),
        }
    }
    Ok(Arc::new(texts.finish()))
}

/// A group of the first match, or all of it; NULL if there is none.
fn extract(arguments: &Arguments, pool: &Pool<Compiled>) -> Result<ArrayRef> {
    let (mut lease, mut parts) = (pool.lease(), StringViewBuilder::with_capacity(arguments.rows));
    for ((text, pattern), group) in
        arguments.texts(0).zip(arguments.texts(1)).zip(arguments.integers_or(2, 0))
    {
        let (Some(text), Some(pattern), Some(group)) =
            (text, pattern, group.and_then(|group| usize::try_from(group).ok()))
        else {
            parts.append_null();
            continue;
        };
        let (regex, locations) = lease.get(pattern)?;
        parts.append_option(
            regex
                .captures_read(locations, text)
                .and_then(|_| locations.get(group))
                .map(|(start, end)| &text[start..end]),
        );
    }
    Ok(Arc::new(parts.finish()))
}
