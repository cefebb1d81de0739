//! Finds the records of JSON that is not one to a line: the elements of an array, or values that span lines.
//!
//! It only matches brackets and quotes. The decoder finds what else is wrong with a record.

use std::ops::Range;

use memchr::memchr2;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

/// How a file's records are set apart.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Framing {
    #[default]
    Lines,
    /// The array at the root. Another document may follow the one that holds it.
    Array,
    /// One value after another.
    Values,
}

/// The keys of a JSON pointer, such as `/data/rows`.
pub(crate) fn parse_root(pointer: &str) -> Result<Vec<String>, String> {
    let keys = pointer.strip_prefix('/').ok_or("expected a JSON pointer to an array, such as '/features'")?;
    Ok(keys.split_terminator('/').map(|key| key.replace("~1", "/").replace("~0", "~")).collect())
}

/// The first place from `at` that is not space or a comma, and its byte.
pub(super) fn next(text: &[u8], at: usize) -> Option<(usize, u8)> {
    (at..).zip(text[at..].iter().copied()).find(|&(_, byte)| !byte.is_ascii_whitespace() && byte != b',')
}

fn string_end(text: &[u8], open: usize) -> Option<usize> {
    let mut at = open + 1;
    loop {
        at += memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some(at + 1);
        }
        at += 2;
    }
}

/// Where `depth` open brackets have closed.
fn closed(text: &[u8], mut at: usize, mut depth: usize) -> Option<usize> {
    while depth > 0 {
        match text.get(at)? {
            b'"' => at = string_end(text, at)? - 1,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    Some(at)
}

fn value_end(text: &[u8], at: usize) -> Option<usize> {
    match text[at] {
        b'"' => string_end(text, at),
        b'{' | b'[' => closed(text, at + 1, 1),
        _ => (at + 1..text.len()).find(|&end| text[end].is_ascii_whitespace() || b",]}".contains(&text[end])),
    }
}

/// The key of the next member of an object, and the start of its value; or the object's end. `None` if the text ends first.
fn member(text: &[u8], at: usize) -> Option<Result<(String, usize), ()>> {
    let (start, b'"') = next(text, at)? else { return Some(Err(())) };
    let end = string_end(text, start)?;
    let (colon, b':') = next(text, end)? else { return Some(Err(())) };
    Some(Ok((serde_json::from_slice(&text[start..end]).unwrap_or_default(), next(text, colon + 1)?.0)))
}

/// The place just inside the array at `root` of the document that starts at `at`. `None` if the text ends first.
fn find_root(text: &[u8], mut at: usize, root: &[String]) -> Option<Result<usize, String>> {
    for wanted in root {
        let (open, byte) = next(text, at)?;
        let mut keys = Vec::new();
        at = open + 1;
        at = loop {
            match if byte == b'{' { member(text, at)? } else { Err(()) } {
                Ok((key, value)) if key.eq_ignore_ascii_case(wanted) => break value,
                Ok((key, value)) => {
                    at = value_end(text, value)?;
                    keys.extend((keys.len() < 20).then(|| format!("{key:?}")));
                }
                Err(()) => {
                    let keys = if keys.is_empty() { "none".to_owned() } else { keys.join(", ") };
                    return Some(Err(format!(
                        "it has no key {wanted:?} for 'json.root'; the keys there are {keys}"
                    )));
                }
            }
        };
    }
    Some(match next(text, at)? {
        (open, b'[') => Ok(open + 1),
        _ if root.is_empty() => Err("other text follows the array; remove it".to_owned()),
        _ => Err("what 'json.root' names is not an array".to_owned()),
    })
}

/// How a file that starts with `text` is framed, and where its records start. `None` if that takes more of it.
pub(super) fn inspect(
    text: &[u8],
    root: &[String],
    is_whole: bool,
) -> Result<Option<(Framing, usize)>, String> {
    let Some((_, first)) = next(text, 0) else { return Ok(None) };
    if first == b'[' || !root.is_empty() {
        return match find_root(text, 0, root) {
            None if is_whole => Err(CUT_OFF.to_owned()),
            found => Ok(found.transpose()?.map(|start| (Framing::Array, start))),
        };
    }
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    Ok(match values.next() {
        Some(Ok(_)) if text[..values.byte_offset()].trim_ascii().contains(&b'\n') => {
            Some((Framing::Values, 0))
        }
        Some(Err(cause)) if cause.is_eof() && !is_whole => None,
        _ => (is_whole || text.contains(&b'\n')).then_some((Framing::Lines, 0)),
    })
}

pub(super) const CUT_OFF: &str =
    "it ends in the middle of a JSON document; wait until it is written, or mend its end";

/// Hands each whole record of `text`, which starts between two, to `take`. Tells whether the text ends where a file may.
pub(super) fn records(
    text: &[u8],
    framing: Framing,
    root: &[String],
    mut take: impl FnMut(Range<usize>),
) -> Result<bool, String> {
    let mut at = 0;
    loop {
        at = match next(text, at) {
            None => return Ok(framing == Framing::Values),
            Some((close, b']')) if framing == Framing::Array => {
                let Some(end) = closed(text, close + 1, root.len()) else { return Ok(false) };
                match find_root(text, end, root) {
                    Some(start) => start?,
                    None => return Ok(next(text, end).is_none()),
                }
            }
            Some((start, _)) => {
                let Some(end) = value_end(text, start) else { return Ok(false) };
                take(start..end);
                end
            }
        }
    }
}

/// A pointer to the first array of objects that is up to `depth` keys deep in the object `text`.
pub(super) fn likely_root(text: &[u8], depth: usize) -> Option<String> {
    let (open, b'{') = next(text, 0).filter(|_| depth > 0)? else { return None };
    let mut at = open + 1;
    loop {
        let (key, value) = member(text, at)?.ok()?;
        let holds_objects = text[value] == b'[' && next(text, value + 1)?.1 == b'{';
        if let Some(rest) = holds_objects.then(String::new).or_else(|| likely_root(&text[value..], depth - 1))
        {
            return Some(format!("/{}{rest}", key.replace('~', "~0").replace('/', "~1")));
        }
        at = value_end(text, value)?;
    }
}
