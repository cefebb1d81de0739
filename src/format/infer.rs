//! Infers a table's columns from the starts of its text files. A type must hold every value seen, or the column is a `STRING`.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::cells::MAX_SHOWN_CHARS;
use super::document::{self, Framing};
use super::header::{self, Row};
use super::number::{parse_float, parse_integer};
use super::time::{TimeFormat, TimeParser, parse_time_of_day};
use super::{Format, FormatOptions, Sample, csv, debezium, json};
use crate::catalog::{Column, SqlType};

/// An object with more keys than this is taken to be a map, and is left as text.
const MAX_FIELDS: usize = 1000;
const MAX_DEPTH: usize = 16;

/// What the values so far have in common.
#[derive(Clone, Default, PartialEq)]
enum Guess {
    #[default]
    Null,
    Plain(SqlType),
    Array(Box<Self>),
    Row(Vec<(String, Self)>),
}

const TEXT: Guess = Guess::Plain(SqlType::String);
const LONG_INTEGER: SqlType = SqlType::Decimal(38, 0);

impl Guess {
    fn add(&mut self, other: Self) {
        use SqlType::*;
        match (&mut *self, other) {
            (_, Self::Null) => {}
            (Self::Null, other) => *self = other,
            (Self::Array(own), Self::Array(other)) => own.add(*other),
            (Self::Row(own), Self::Row(others)) if own.len() <= MAX_FIELDS => {
                for (place, (name, other)) in others.into_iter().enumerate() {
                    let same = own.get(place).filter(|(own, _)| *own == name).map(|_| place);
                    match same
                        .or_else(|| own.iter().position(|(own, _)| own.to_lowercase() == name.to_lowercase()))
                    {
                        Some(place) => own[place].1.add(other),
                        None => own.push((name, other)),
                    }
                }
            }
            (Self::Plain(own), Self::Plain(other)) => {
                *own = match (own.clone(), other) {
                    (own, other) if own == other => own,
                    (BigInt | LONG_INTEGER, BigInt | LONG_INTEGER) => LONG_INTEGER,
                    (BigInt | Double, BigInt | Double) => Double,
                    (Timestamp(a), Timestamp(b)) => Timestamp(a.max(b)),
                    (Timestamp(a) | TimestampLtz(a), Timestamp(b) | TimestampLtz(b)) => {
                        TimestampLtz(a.max(b))
                    }
                    (Date, time) | (time, Date) if time.is_timestamp() => time,
                    _ => String,
                }
            }
            _ => *self = TEXT,
        }
    }

    fn sql_type(self) -> SqlType {
        match self {
            Self::Plain(sql_type) => sql_type,
            Self::Array(element) => SqlType::Array(Box::new(element.sql_type())),
            Self::Row(fields) if fields.iter().all(|(name, _)| !name.is_empty()) && !fields.is_empty() => {
                SqlType::Row(fields.into_iter().map(|(name, field)| (name, field.sql_type())).collect())
            }
            Self::Null | Self::Row(_) => SqlType::String,
        }
    }
}

/// A code such as `007` or `+358` is no number.
fn number(text: &str, decimal_comma: bool) -> Option<SqlType> {
    let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
    match digits {
        [] | [b'0', b'0'..=b'9', ..] | [b'+', ..] => None,
        _ if digits.iter().all(u8::is_ascii_digit) => match parse_integer(text.as_bytes()) {
            Some(_) => Some(SqlType::BigInt),
            None => (digits.len() <= 38).then_some(LONG_INTEGER),
        },
        _ => parse_float::<f64>(text.as_bytes(), decimal_comma).map(|_| SqlType::Double),
    }
}

fn time(text: &str, format: &TimeFormat) -> Option<SqlType> {
    let format = if let TimeFormat::Epoch(_) = format { &TimeFormat::YearFirst } else { format };
    let (cell, mut parser) = (text.as_bytes(), TimeParser::new(format));
    let Some((_, clock)) = text.split_once(':') else {
        return parser.days(cell).map(|_| SqlType::Date);
    };
    let Some(micros) = parser.ticks::<1_000_000>(cell) else {
        return parse_time_of_day(cell).map(|_| SqlType::Time);
    };
    let has_nanos = parser.ticks::<1_000_000_000>(cell).is_some_and(|nanos| nanos % 1000 != 0);
    let digits = if has_nanos {
        9
    } else if micros % 1000 != 0 {
        6
    } else {
        3
    };
    Some(if clock.contains(['+', '-', 'Z', 'z', 'U', 'G']) {
        SqlType::TimestampLtz(digits)
    } else {
        SqlType::Timestamp(digits)
    })
}

/// An object's members, in their order.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

/// The columns of the files that it has been shown.
pub(crate) struct Inference<'a> {
    options: &'a FormatOptions,
    row: Guess,
    /// The start of the first record that is no JSON object.
    pub(crate) first_malformed: Option<String>,
}

impl<'a> Inference<'a> {
    pub(crate) fn new(options: &'a FormatOptions) -> Self {
        Self { options, row: Guess::Row(Vec::new()), first_malformed: None }
    }

    fn cell(&self, cell: &str, decimal_comma: bool) -> Guess {
        let is = |word: &str| cell.eq_ignore_ascii_case(word);
        if cell.is_empty() || cell == "NA" || is("null") || self.options.null_literal.as_deref() == Some(cell)
        {
            return Guess::Null;
        }
        let found = (is("true") || is("false")).then_some(SqlType::Boolean);
        found
            .or_else(|| time(cell, &self.options.time_format))
            .or_else(|| number(cell, decimal_comma))
            .map_or(TEXT, Guess::Plain)
    }

    /// The type of the values of a partition column.
    pub(crate) fn type_of(&self, values: impl IntoIterator<Item = String>) -> SqlType {
        let mut guess = Guess::Null;
        values.into_iter().for_each(|value| guess.add(self.cell(&value, false)));
        guess.sql_type()
    }

    fn value(&self, json: &str, depth: usize) -> serde_json::Result<Guess> {
        Ok(match json.trim_ascii_start().as_bytes().first() {
            _ if depth > MAX_DEPTH => TEXT,
            Some(b'{') => {
                let members = serde_json::from_str::<Members<'_>>(json)?.0.into_iter();
                let fields = members.map(|(name, value)| Ok((name, self.value(value.get(), depth + 1)?)));
                let mut row = Guess::Row(Vec::new());
                row.add(Guess::Row(fields.collect::<serde_json::Result<_>>()?));
                row
            }
            Some(b'[') => {
                let mut guess = Guess::Null;
                for element in serde_json::from_str::<Vec<&RawValue>>(json)? {
                    guess.add(self.value(element.get(), depth + 1)?);
                }
                Guess::Array(Box::new(guess))
            }
            Some(b'"') => time(&serde_json::from_str::<String>(json)?, &self.options.time_format)
                .map_or(TEXT, Guess::Plain),
            Some(b't' | b'f') => Guess::Plain(SqlType::Boolean),
            Some(b'n') | None => Guess::Null,
            _ => number(json, false).map_or(TEXT, Guess::Plain),
        })
    }

    /// Takes the start of a file. Records that are malformed are left for the reader to report.
    pub(crate) fn add(&mut self, sample: Sample<'_>) -> Result<(), String> {
        let text = header::readable(sample.text)?;
        match self.options.format {
            Format::Csv => self.add_csv(Sample { text, ..sample }),
            Format::Raw => {
                self.row.add(Guess::Row(vec![("line".to_owned(), TEXT)]));
                Ok(())
            }
            _ => self.add_json(text, sample.is_whole),
        }
    }

    fn add_json(&mut self, text: &[u8], is_whole: bool) -> Result<(), String> {
        let root = &self.options.json_root;
        let Some((framing, start)) = document::inspect(text, root, is_whole)? else { return Ok(()) };
        let text = &text[start..];
        let spans =
            if framing == Framing::Lines { json::lines(text) } else { json::elements(text, framing, root) };
        for record in
            spans.iter().flat_map(|&(start, end)| str::from_utf8(&text[start as usize..end as usize]))
        {
            let rows = match self.options.format {
                Format::DebeziumJson => {
                    debezium::changes(record, true).into_iter().flatten().map(|(_, row)| row).collect()
                }
                _ => vec![record],
            };
            for row in rows {
                match self.value(row, 0) {
                    Ok(row @ Guess::Row(_)) => self.row.add(row),
                    _ => {
                        _ = self
                            .first_malformed
                            .get_or_insert_with(|| row.chars().take(MAX_SHOWN_CHARS).collect())
                    }
                }
            }
        }
        Ok(())
    }

    fn add_csv(&mut self, Sample { text, is_whole, is_sink_file }: Sample<'_>) -> Result<(), String> {
        // The delimiter is the one that gives the most rows of one width.
        let reading = |delimiter: u8| {
            let rows = header::rows(text, delimiter, is_whole, 2 * header::MAX_HEADER_ROW);
            let count = |width| rows.iter().filter(|row| row.cells.len() == width).count();
            let widths = rows.iter().map(|row| (count(row.cells.len()), row.cells.len()));
            let (count, width) = widths.max().unwrap_or_default();
            (if width > 1 { count } else { 0 }, width, delimiter)
        };
        let readings = header::delimiters(self.options).into_iter().rev().map(reading);
        let Some((_, width, delimiter)) = readings.max_by_key(|&(count, width, _)| (count, width)) else {
            return Ok(());
        };
        let text = if is_whole { text } else { &text[..csv::frame(text, delimiter)] };
        let mut rows = header::rows(text, delimiter, true, usize::MAX);
        rows.retain(|row| row.cells.len() == width);
        // A spreadsheet pads a title to the width of the table, and a data frame's index has no name.
        let widest = rows.iter().take(header::MAX_HEADER_ROW).map(Row::filled).max().unwrap_or_default();
        let Some(first) = rows
            .iter()
            .position(|row| 2 * row.filled() > widest || row.cells[1..].iter().all(|cell| !cell.is_empty()))
        else {
            return Ok(());
        };
        let guesses = |rows: &[Row]| {
            let mut guesses = vec![Guess::Null; width];
            for (guess, cell) in rows.iter().flat_map(|row| row.cells.iter().enumerate()) {
                if guesses[guess] != TEXT {
                    guesses[guess].add(self.cell(cell, delimiter == b';'));
                }
            }
            guesses
        };
        let (top, below) = (guesses(&rows[first..=first]), guesses(&rows[first + 1..]));
        let is_text = |guess: &Guess| *guess == TEXT || *guess == Guess::Null;
        let has_header = !is_sink_file
            && (top.iter().all(is_text)
                || top.iter().zip(&below).any(|(top, below)| *top == TEXT && !is_text(below)));
        let fields: Vec<_> = match has_header {
            true => rows[first].cells.iter().cloned().zip(below).collect(),
            false => (0..).map(|place| format!("column{place}")).zip(guesses(&rows)).collect(),
        };
        if fields.iter().any(|(name, _)| name.contains('\u{fffd}')) {
            return Err(format!("its header is not UTF-8 {}", super::NOT_UTF8_HINT));
        }
        // A column is found by its name, so of two with one name only the first is.
        let is_first = |place: usize| {
            fields[..place].iter().all(|(name, _)| name.to_lowercase() != fields[place].0.to_lowercase())
        };
        self.row.add(Guess::Row(
            (0..width).filter(|&place| is_first(place)).map(|place| fields[place].clone()).collect(),
        ));
        Ok(())
    }

    /// Takes the columns of a file that declares them.
    pub(crate) fn add_declared(&mut self, columns: Vec<Column>) {
        let Guess::Row(known) = &mut self.row else { return };
        for column in columns {
            if known.iter().all(|(name, _)| name.to_lowercase() != column.folded_name()) {
                known.push((column.name, Guess::Plain(column.sql_type)));
            }
        }
    }

    /// Those that have a name.
    pub(crate) fn columns(self) -> Vec<Column> {
        let Guess::Row(fields) = self.row else { return Vec::new() };
        let named = fields.into_iter().filter(|(name, _)| !name.is_empty());
        named.map(|(name, guess)| Column::new(&name, guess.sql_type())).collect()
    }
}
