//! Regular expressions.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, ListBuilder, StringViewBuilder};
use arrow::datatypes::DataType;
use datafusion::error::Result;
use regex::{CaptureLocations, NoExpand, Regex};

use super::Parameter::{Checked, Integer, Text};
use super::pool::Pool;
use super::{Arguments, Function, Parameter};
use crate::catalog::SqlType;

const REGEX: Parameter = Checked(|pattern| compile(pattern).map(drop));
const SIMILAR: Parameter = Checked(|pattern| compile_similar(pattern).map(drop));

type Compiled = (Regex, CaptureLocations);

/// Reads the escapes that mean something else in Java as Java does. There, `\w`, `\d` and `\s` are ASCII.
pub(super) fn java_regex(pattern: &str) -> Result<Regex, String> {
    let (mut translated, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('\\').filter(|(_, after)| !after.is_empty()) {
        let escape;
        (escape, rest) = after.split_at(after.ceil_char_boundary(1));
        translated += before;
        match escape {
            "w" => translated += "[[:word:]]",
            "W" => translated += "[[:^word:]]",
            "d" => translated += "[[:digit:]]",
            "D" => translated += "[[:^digit:]]",
            "s" => translated += "[[:space:]]",
            "S" => translated += "[[:^space:]]",
            "<" | ">" => translated += escape,
            "Q" => {
                let quoted;
                (quoted, rest) = rest.split_once("\\E").unwrap_or((rest, ""));
                translated += &regex::escape(quoted);
            }
            _ => translated.extend(["\\", escape]),
        }
    }
    Regex::new(&(translated + rest)).map_err(|cause| cause.to_string())
}

fn compile(pattern: &str) -> Result<Compiled, String> {
    let regex = java_regex(pattern)?;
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
        pooled("regexp_substr", &[Text, REGEX], DataType::Utf8View, compile, extract),
        pooled(
            "regexp_extract_all",
            &[Text, REGEX, Integer],
            SqlType::Array(Box::new(SqlType::String)).arrow(),
            compile,
            extract_all,
        )
        .optional(1),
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

/// A group of every match, by default the first group; NULL if the pattern lacks it.
fn extract_all(arguments: &Arguments, pool: &Pool<Compiled>) -> Result<ArrayRef> {
    let (mut lease, mut lists) = (pool.lease(), ListBuilder::new(StringViewBuilder::new()));
    for ((text, pattern), group) in
        arguments.texts(0).zip(arguments.texts(1)).zip(arguments.integers_or(2, 1))
    {
        let regex = pattern.map(|pattern| lease.get(pattern)).transpose()?.map(|(regex, _)| &*regex);
        let given = text.zip(regex).zip(group.and_then(|group| usize::try_from(group).ok()));
        lists.append_option(given.filter(|((_, regex), group)| *group < regex.captures_len()).map(
            |((text, regex), group)| {
                regex.captures_iter(text).map(move |groups| groups.get(group).map(|part| part.as_str()))
            },
        ));
    }
    Ok(Arc::new(lists.finish()))
}
