//! JSON functions. A path is `$`, and then any of `.name`, `['name']` and `[index]`. Text that is not JSON, or lacks the path, gives NULL.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, StringViewArray};
use arrow::datatypes::DataType;
use datafusion::common::exec_err;
use datafusion::error::Result;
use serde_json::value::RawValue;

use super::Parameter::{Any, Checked, Text};
use super::pool::Pool;
use super::{Arguments, Function, Parameter};
use crate::format::ColumnText;

const PATH: Parameter = Checked(|path| parse_path(path).map(drop));

enum Step {
    Name(String),
    Index(usize),
}

fn parse_path(path: &str) -> Result<Vec<Step>, String> {
    let bare = ["lax ", "strict "]
        .iter()
        .fold(path.trim(), |path, mode| path.strip_prefix(mode).unwrap_or(path))
        .trim_start();
    let steps = || {
        let (mut rest, mut steps) = (bare.strip_prefix('$')?, Vec::new());
        while !rest.is_empty() {
            let step;
            (step, rest) = if let Some(quoted) = rest.trim_start_matches('.').strip_prefix("['") {
                quoted.split_once("']").map(|(name, rest)| (Step::Name(name.to_owned()), rest))?
            } else if let Some(index) = rest.trim_start_matches('.').strip_prefix('[') {
                index
                    .split_once(']')
                    .and_then(|(index, rest)| Some((Step::Index(index.trim().parse().ok()?), rest)))?
            } else {
                let name = rest.strip_prefix('.')?;
                let (name, rest) = name.split_at(name.find(['.', '[']).unwrap_or(name.len()));
                (
                    Step::Name(
                        Some(name)
                            .filter(|name| !["", "*"].contains(name) && !name.ends_with("()"))?
                            .to_owned(),
                    ),
                    rest,
                )
            };
            steps.push(step);
        }
        Some(steps)
    };
    steps().ok_or_else(|| format!("the path {path:?} is not `$` and then any of .name, ['name'] and [index]"))
}

/// The text of the value at a path.
fn find<'a>(json: &'a str, path: &[Step]) -> Option<&'a str> {
    let Some((step, rest)) = path.split_first() else {
        return serde_json::from_str::<&RawValue>(json).ok().map(RawValue::get);
    };
    let inner = match step {
        Step::Name(name) => serde_json::from_str::<HashMap<String, &RawValue>>(json).ok()?.remove(name)?,
        Step::Index(index) => *serde_json::from_str::<Vec<&RawValue>>(json).ok()?.get(*index)?,
    };
    if rest.is_empty() { Some(inner.get()) } else { find(inner.get(), rest) }
}

fn at_path<T>(
    arguments: &Arguments,
    paths: &Pool<Vec<Step>>,
    result: fn(Option<&str>) -> Option<T>,
) -> Result<Vec<Option<T>>> {
    let mut lease = paths.lease();
    let each = |(json, path): (Option<&str>, Option<&str>)| {
        Ok(match json.zip(path) {
            Some((json, path)) => result(find(json, lease.get(path)?).filter(|found| *found != "null")),
            None => None,
        })
    };
    arguments.texts(0).zip(arguments.texts(1)).map(each).collect()
}

fn without_blanks(json: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    let is_kept = |&char: &char| {
        in_string ^= char == '"' && !escaped;
        escaped = char == '\\' && !escaped;
        in_string || !char.is_ascii_whitespace()
    };
    json.chars().filter(is_kept).collect()
}

/// Each row's value of an argument as JSON, unless it is NULL.
fn encoded(values: &ArrayRef) -> Result<Vec<Option<String>>> {
    let (column, mut scratch) = (ColumnText::new(values)?, String::new());
    let each = |row| {
        let mut json = Vec::new();
        column.json(row, &mut scratch, &mut json)?;
        Ok((json != b"null").then(|| String::from_utf8_lossy(&json).into_owned()))
    };
    (0..values.len()).map(each).collect()
}

/// The first argument is an array of keys, or NULL for a JSON array. The second is an array of JSON texts, and the third tells whether NULLs stay.
fn assemble(arguments: &Arguments) -> Result<ArrayRef> {
    use arrow::array::AsArray;
    let [keys, values, keeps_nulls] =
        [arguments.each_row(0)?, arguments.each_row(1)?, arguments.each_row(2)?];
    let texts = |lists: &ArrayRef, row: usize| {
        lists
            .as_list_opt::<i32>()
            .map(|lists| arrow::compute::cast(&lists.value(row), &DataType::Utf8View))
            .transpose()
    };
    let each = |row: usize| {
        let (keys, Some(values)) = (texts(&keys, row)?, texts(&values, row)?) else { return Ok(None) };
        let values = values
            .as_string_view()
            .iter()
            .map(|value| value.or(keeps_nulls.as_boolean().value(row).then_some("null")));
        let Some(keys) = keys else {
            return Ok(Some(format!("[{}]", values.flatten().collect::<Vec<_>>().join(","))));
        };
        let mut members = BTreeMap::new();
        for (key, value) in keys.as_string_view().iter().zip(values) {
            let Some(key) = key else { return exec_err!("a key of a JSON object is NULL") };
            members.extend(value.map(|value| (key, format!("{}:{value}", serde_json::Value::from(key)))));
        }
        Ok(Some(format!("{{{}}}", members.into_values().collect::<Vec<_>>().join(","))))
    };
    Ok(Arc::new((0..arguments.rows).map(each).collect::<Result<StringViewArray>>()?))
}

pub(super) fn functions() -> Vec<Function> {
    let text = |name, result: fn(Option<&str>) -> Option<String>| {
        let paths = Pool::new(parse_path);
        Function::new(name, &[Text, PATH], DataType::Utf8View, move |arguments| {
            Ok(Arc::new(StringViewArray::from(at_path(arguments, &paths, result)?)))
        })
    };
    let paths = Pool::new(parse_path);
    vec![
        text("json_value", |found| {
            found
                .filter(|found| !found.starts_with(['{', '[']))
                .map(|found| serde_json::from_str(found).unwrap_or_else(|_| found.to_owned()))
        }),
        text("json_query", |found| found.filter(|found| found.starts_with(['{', '['])).map(without_blanks)),
        Function::new("json_exists", &[Text, PATH], DataType::Boolean, move |arguments| {
            Ok(Arc::new(BooleanArray::from(at_path(arguments, &paths, |found| Some(found.is_some()))?)))
        }),
        Function::new("json_string", &[Any], DataType::Utf8View, |arguments| {
            Ok(Arc::new(StringViewArray::from(encoded(&arguments.each_row(0)?)?)))
        }),
        // The second argument has the characters that the text may start with, and is empty for any.
        Function::new("IS JSON", &[Text, Text], DataType::Boolean, |arguments| {
            let is_json = |(text, starts): (Option<&str>, Option<&str>)| {
                Some(
                    text.and_then(|text| find(text, &[]))
                        .zip(starts)
                        .is_some_and(|(json, starts)| starts.is_empty() || starts.contains(&json[..1])),
                )
            };
            Ok(Arc::new(arguments.texts(0).zip(arguments.texts(1)).map(is_json).collect::<BooleanArray>()))
        }),
        Function::new("JSON OF", &[Any, Any, Any], DataType::Utf8View, assemble),
    ]
}
