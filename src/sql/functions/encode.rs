//! Functions that encode text, or take it apart.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, ListBuilder, MapBuilder, StringViewArray, StringViewBuilder};
use arrow::datatypes::DataType;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use chrono::DateTime;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use percent_encoding::percent_decode_str;
use sha1::{Digest, Sha1};
use tidegate_actors::operator::time::Zone;

use super::Parameter::{Any, Checked, Integer, Text};
use super::pool::Pool;
use super::{Arguments, Function, Parameter};
use crate::catalog::SqlType;
use crate::format::{parse_event_time, reshape};

fn texts(values: impl Iterator<Item = Option<impl AsRef<str>>>) -> Result<ArrayRef> {
    Ok(Arc::new(values.collect::<StringViewArray>()))
}

fn hex(arguments: &Arguments) -> Result<ArrayRef> {
    let values = arguments.each_row(0)?;
    if values.data_type().is_integer() {
        let numbers = reshape(&values, &DataType::Int64)?;
        return texts(
            numbers
                .as_primitive::<arrow::datatypes::Int64Type>()
                .iter()
                .map(|number| Some(format!("{:X}", number?))),
        );
    }
    texts(
        reshape(&values, &DataType::Binary)?
            .as_binary::<i32>()
            .iter()
            .map(|bytes| Some(bytes?.iter().map(|byte| format!("{byte:02X}")).collect::<String>())),
    )
}

fn split(arguments: &Arguments) -> Result<ArrayRef> {
    let mut lists = ListBuilder::new(StringViewBuilder::new());
    for (text, separator) in arguments.texts(0).zip(arguments.texts(1)) {
        lists.append_option(text.zip(separator).map(|(text, separator)| {
            text.split(separator)
                .filter(move |part| !part.is_empty() || !(separator.is_empty() || text.is_empty()))
                .map(Some)
        }));
    }
    Ok(Arc::new(lists.finish()))
}

fn map_type() -> DataType {
    SqlType::Map(Box::new(SqlType::String), Box::new(SqlType::String)).arrow()
}

/// Both separators are regular expressions. Of two pairs with one key, the last counts.
fn str_to_map(arguments: &Arguments, patterns: &Pool<regex::Regex>) -> Result<ArrayRef> {
    let separators = |position: usize, default| {
        (0..arguments.rows).zip(
            (position < arguments.arrays.len())
                .then(|| arguments.texts(position))
                .into_iter()
                .flatten()
                .chain(std::iter::repeat(Some(default))),
        )
    };
    let (mut maps, mut leases) = (
        MapBuilder::new(None, StringViewBuilder::new(), StringViewBuilder::new()),
        [patterns.lease(), patterns.lease()],
    );
    for (text, ((_, between), (_, within))) in
        arguments.texts(0).zip(separators(1, ",").zip(separators(2, "=")))
    {
        let given = text.zip(between.zip(within));
        if let Some((text, (between, within))) = given.filter(|(text, _)| !text.is_empty()) {
            let [pairs, halves] = &mut leases;
            let within = halves.get(within)?;
            let pairs = pairs
                .get(between)?
                .split(text)
                .map(|pair| within.splitn(pair, 2))
                .filter_map(|mut halves| Some((halves.next()?, halves.next())));
            for (key, value) in pairs.collect::<std::collections::BTreeMap<_, _>>() {
                maps.keys().append_value(key);
                maps.values().append_option(value);
            }
        }
        maps.append(given.is_some())?;
    }
    Ok(reshape(&(Arc::new(maps.finish()) as ArrayRef), &map_type())?)
}

fn url_part<'a>(url: &'a str, part: &str, key: Option<&str>) -> Option<&'a str> {
    let cut = |text: &'a str, at: char| {
        text.split_once(at).map_or((text, None), |(before, after)| (before, Some(after)))
    };
    let (protocol, rest) = url.split_once("://")?;
    let (rest, fragment) = cut(rest, '#');
    let (authority, file) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let ((path, query), (user, host)) = (
        cut(file, '?'),
        authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host)),
    );
    match (part, key) {
        ("QUERY", Some(key)) => query?.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')),
        (_, Some(_)) => None,
        ("PROTOCOL", _) => Some(protocol),
        ("HOST", _) => {
            Some(host.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(host, |(host, _)| host))
        }
        ("AUTHORITY", _) => Some(authority),
        ("USERINFO", _) => user,
        ("PATH", _) => Some(path),
        ("FILE", _) => Some(file),
        ("QUERY", _) => query,
        ("REF", _) => fragment,
        _ => None,
    }
}

fn parse_url(arguments: &Arguments) -> Result<ArrayRef> {
    let mut keys = (arguments.arrays.len() > 2).then(|| arguments.texts(2));
    texts(arguments.texts(0).zip(arguments.texts(1)).map(|(url, part)| {
        let key = keys.as_mut().map_or(Some(None), |keys| keys.next().flatten().map(Some));
        url_part(url?, part?, key?)
    }))
}

const ZONE: Parameter = Checked(|name| zone_named(name).map(drop));

fn zone_named(name: &str) -> Result<Zone, String> {
    Zone::named(name).ok_or_else(|| {
        format!("there is no time zone {name:?}; name one such as 'Europe/Berlin' or '+02:00'")
    })
}

fn convert_tz(arguments: &Arguments) -> Result<ArrayRef> {
    let zone = |name: &str| zone_named(name).map_err(|why| exec_datafusion_err!("{why}"));
    let each = |(time, (from, to)): (Option<&str>, (Option<&str>, Option<&str>))| {
        let Some((time, (from, to))) = time.and_then(parse_event_time).zip(from.zip(to)) else {
            return Ok(None);
        };
        let instant = zone(from)?.instant(time.0);
        Ok(DateTime::from_timestamp((instant + zone(to)?.offset_ms(instant)).div_euclid(1000), 0)
            .map(|time| time.naive_utc().to_string()))
    };
    texts(
        arguments
            .texts(0)
            .zip(arguments.texts(1).zip(arguments.texts(2)))
            .map(each)
            .collect::<Result<Vec<_>>>()?
            .into_iter(),
    )
}

pub(super) fn functions() -> Vec<Function> {
    let text = |name, parameters, body: fn(&Arguments) -> Result<ArrayRef>| {
        Function::new(name, parameters, DataType::Utf8View, body)
    };
    let patterns = Pool::new(super::regexp::java_regex);
    let each = |name, change: fn(&str) -> Option<String>| {
        Function::new(name, &[Text], DataType::Utf8View, move |arguments| {
            texts(arguments.texts(0).map(|text| change(text?)))
        })
    };
    vec![
        text("hex", &[Any][..], hex),
        text("bin", &[Integer], |arguments| {
            texts(arguments.integers(0).map(|number| Some(format!("{:b}", number?))))
        }),
        each("to_base64", |text| Some(BASE64_STANDARD.encode(text))),
        each("from_base64", |text| {
            String::from_utf8(BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok()?).ok()
        }),
        each("sha1", |text| Some(Sha1::digest(text).iter().map(|byte| format!("{byte:02x}")).collect())),
        each("url_encode", |text| Some(form_urlencoded::byte_serialize(text.as_bytes()).collect())),
        each("url_decode", |text| {
            let is_whole = |escape: &str| {
                escape.get(..2).is_some_and(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
            };
            text.split('%')
                .skip(1)
                .all(is_whole)
                .then(|| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned())
        }),
        text("parse_url", &[Text, Text, Text], parse_url).optional(1),
        text("convert_tz", &[Text, ZONE, ZONE], convert_tz),
        Function::new("split", &[Text, Text], SqlType::Array(Box::new(SqlType::String)).arrow(), split),
        Function::new("str_to_map", &[Text, Text, Text], map_type(), move |arguments| {
            str_to_map(arguments, &patterns)
        })
        .optional(2),
    ]
}
