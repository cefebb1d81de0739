//! A block's cells as text, and their parsing into typed columns, one column at a time.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, NullBufferBuilder, PrimitiveArray,
    StringViewArray, make_view,
};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::*;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::number::{parse_boolean, parse_decimal, parse_float, parse_integer, parse_last_digits};
use super::time::{TimeParser, parse_time_of_day};
use super::{Format, FormatOptions, NOT_UTF8_HINT};
use crate::catalog::{Column, SqlType};

/// The most characters of a bad value that a message shows.
pub(super) const MAX_SHOWN_CHARS: usize = 80;

/// Records of `width` cells each. In `text`, one ASCII byte follows every cell.
pub(super) struct Cells {
    pub(super) text: Buffer,
    /// Where each cell starts, and then the end of the text.
    pub(super) starts: Vec<u32>,
    pub(super) width: usize,
    /// By cell, whether it was in quotes, so is a string as it stands. Empty if none was.
    pub(super) quoted: Vec<bool>,
    /// Whether a record's last cell may still end in the `\r` of its line.
    pub(super) may_end_in_cr: bool,
    /// Whether all the text is, once a column has asked.
    pub(super) is_utf8: OnceCell<bool>,
}

/// Copies cells into a new text, for records that cannot be used where they lie.
pub(super) struct CellsBuilder {
    pub(super) text: Vec<u8>,
    starts: Vec<u32>,
    quoted: Vec<bool>,
}

impl CellsBuilder {
    pub(super) fn with_capacity(bytes: usize) -> Self {
        Self { text: Vec::with_capacity(bytes + 1), starts: vec![0], quoted: Vec::new() }
    }

    /// Ends a cell with what was added to `text` since the last one.
    pub(super) fn end_cell(&mut self, quoted: bool) {
        self.text.push(b'\n');
        self.starts.push(self.text.len() as u32);
        self.quoted.push(quoted);
    }

    pub(super) fn len(&self) -> usize {
        self.quoted.len()
    }

    pub(super) fn cell(&self, index: usize) -> &[u8] {
        &self.text[self.starts[index] as usize..self.starts[index + 1] as usize - 1]
    }

    /// Whether the cells from `first` on are empty and unquoted.
    pub(super) fn is_blank_from(&self, first: usize) -> bool {
        (first..self.len()).all(|index| !self.quoted[index] && self.cell(index).is_empty())
    }

    /// Replaces the cells from `first` on with `count` empty ones.
    pub(super) fn blank_from(&mut self, first: usize, count: usize) {
        self.text.truncate(self.starts[first] as usize);
        self.starts.truncate(first + 1);
        self.quoted.truncate(first);
        (0..count).for_each(|_| self.end_cell(false));
    }

    pub(super) fn finish(self, width: usize) -> Cells {
        Cells {
            text: Buffer::from_vec(self.text),
            starts: self.starts,
            width,
            quoted: self.quoted,
            may_end_in_cr: false,
            is_utf8: OnceCell::new(),
        }
    }
}

impl Cells {
    fn rows(&self) -> usize {
        (self.starts.len() - 1) / self.width
    }

    /// Each record's cell `field`, with its offset.
    pub(super) fn column(&self, field: usize) -> impl Iterator<Item = (u32, &[u8])> {
        let strips_cr = self.may_end_in_cr && field + 1 == self.width;
        let text = self.text.as_slice();
        (0..self.rows()).map(move |row| {
            let index = row * self.width + field;
            let cell = &text[self.starts[index] as usize..self.starts[index + 1] as usize - 1];
            (self.starts[index], if strips_cr { cell.strip_suffix(b"\r").unwrap_or(cell) } else { cell })
        })
    }
}

/// Parses one column. A cell that does not parse becomes NULL, and a fault of its record.
pub(super) struct ColumnReader<'a> {
    pub(super) cells: &'a Cells,
    pub(super) field: usize,
    pub(super) column: &'a Column,
    pub(super) options: &'a FormatOptions,
    pub(super) decimal_comma: bool,
    pub(super) faults: &'a mut BTreeMap<usize, String>,
}

impl ColumnReader<'_> {
    pub(super) fn read(mut self) -> ArrayRef {
        let comma = self.decimal_comma;
        let mut times = TimeParser::new(&self.options.time_format);
        let array: ArrayRef = match (&self.column.sql_type, self.column.sql_type.arrow()) {
            (SqlType::String, _) => self.strings(),
            (SqlType::Array(_) | SqlType::Map(..) | SqlType::Row(_), _) => self.nested(),
            (SqlType::Bytes, _) => {
                let (values, nulls) =
                    self.values(|cell| BASE64_STANDARD.decode(cell).ok().filter(|_| !cell.is_empty()));
                let (offsets, bytes, _) = BinaryArray::from_iter_values(values).into_parts();
                Arc::new(BinaryArray::new(offsets, bytes, nulls))
            }
            (SqlType::Boolean, _) => {
                let (values, nulls) = self.values(parse_boolean);
                Arc::new(BooleanArray::new(values.into(), nulls))
            }
            (SqlType::TinyInt, _) => self.integers::<Int8Type>(),
            (SqlType::SmallInt, _) => self.integers::<Int16Type>(),
            (SqlType::Int, _) => self.integers::<Int32Type>(),
            (SqlType::BigInt, _) => self.integers::<Int64Type>(),
            (SqlType::Float, _) => self.primitives::<Float32Type>(|cell| parse_float(cell, comma)),
            (SqlType::Double, _) => self.primitives::<Float64Type>(|cell| parse_float(cell, comma)),
            (&SqlType::Decimal(precision, scale), _) => {
                self.primitives::<Decimal128Type>(|cell| parse_decimal(cell, precision, scale, comma))
            }
            (SqlType::Date, _) => self.primitives::<Date32Type>(|cell| times.days(cell)),
            (SqlType::Time, _) => self.primitives::<Time64NanosecondType>(parse_time_of_day),
            (_, DataType::Timestamp(TimeUnit::Second, _)) => {
                self.primitives::<TimestampSecondType>(|cell| times.ticks::<1>(cell))
            }
            (_, DataType::Timestamp(TimeUnit::Millisecond, _)) => {
                self.primitives::<TimestampMillisecondType>(|cell| times.ticks::<1000>(cell))
            }
            (_, DataType::Timestamp(TimeUnit::Microsecond, _)) => {
                self.primitives::<TimestampMicrosecondType>(|cell| times.ticks::<1_000_000>(cell))
            }
            (SqlType::Timestamp(_) | SqlType::TimestampLtz(_), _) => {
                self.primitives::<TimestampNanosecondType>(|cell| times.ticks::<1_000_000_000>(cell))
            }
        };
        if !self.column.nullable
            && let Some(nulls) = array.nulls()
        {
            (!nulls.inner())
                .set_indices()
                .for_each(|row| self.fault(row, "it is NULL, and declared NOT NULL"));
        }
        array
    }

    /// Where commas are decimal, `1.200` is either of two numbers.
    pub(super) fn refuse_thousands_points(&mut self) {
        let has_fraction =
            matches!(self.column.sql_type, SqlType::Float | SqlType::Double | SqlType::Decimal(..));
        for (row, (_, cell)) in self.cells.column(self.field).enumerate().filter(|_| has_fraction) {
            let cell = cell.trim_ascii();
            if let whole @ [b'1'..=b'9', .., b'.', _, _, _] = cell.strip_prefix(b"-").unwrap_or(cell)
                && whole.len() <= 7
            {
                let shown = String::from_utf8_lossy(cell);
                self.fault(row, &format!("{shown:?} may have a thousands separator, since the file has decimal commas (save it without those)"));
            }
        }
    }

    pub(super) fn fault(&mut self, row: usize, what: &str) {
        self.faults.entry(row).or_insert_with(|| format!("column `{}`: {what}", self.column.name));
    }

    fn integers<T: ArrowPrimitiveType<Native: TryFrom<i64>>>(&mut self) -> ArrayRef {
        let text = self.cells.text.as_slice();
        self.primitives::<T>(|cell| {
            // Every cell lies in the text.
            let end = cell.as_ptr_range().end.addr() - text.as_ptr().addr();
            parse_last_digits(&text[..end], cell.len()).or_else(|| parse_integer(cell))?.try_into().ok()
        })
    }

    fn primitives<T: ArrowPrimitiveType>(
        &mut self,
        parse: impl FnMut(&[u8]) -> Option<T::Native>,
    ) -> ArrayRef {
        let (values, nulls) = self.values(parse);
        Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(self.column.sql_type.arrow()))
    }

    fn values<T: Default>(
        &mut self,
        mut parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> (Vec<T>, Option<NullBuffer>) {
        let null_literal = self.options.null_literal.as_ref().map(String::as_bytes);
        let (cells, field) = (self.cells, self.field);
        let mut nulls = NullBufferBuilder::new(cells.rows());
        let value = |(row, (_, cell)): (usize, (u32, &[u8]))| {
            let value = if null_literal == Some(cell) {
                None
            } else {
                parse(cell).or_else(|| self.untidy_value(row, cell, &mut parse))
            };
            nulls.append(value.is_some());
            value.unwrap_or_default()
        };
        let values = cells.column(field).enumerate().map(value).collect();
        (values, nulls.finish())
    }

    /// A cell that is padded, NULL or bad.
    #[cold]
    fn untidy_value<T>(
        &mut self,
        row: usize,
        cell: &[u8],
        parse: &mut dyn FnMut(&[u8]) -> Option<T>,
    ) -> Option<T> {
        let cell = cell.trim_ascii();
        let means_null =
            self.options.format == Format::Csv && (cell == b"NA" || cell.eq_ignore_ascii_case(b"null"));
        if cell.is_empty() || means_null {
            return None;
        }
        let value = parse(cell);
        if value.is_none() {
            let sql_type = self.column.sql_type.clone();
            let shown: String = String::from_utf8_lossy(cell).chars().take(MAX_SHOWN_CHARS).collect();
            let article = if sql_type == SqlType::Int { "an" } else { "a" };
            let hint = if sql_type.is_timestamp() || sql_type == SqlType::Date {
                self.options.time_format.hint()
            } else {
                ""
            };
            self.fault(row, &format!("{shown:?} is not {article} {sql_type}{hint}"));
        }
        value
    }

    /// Views into the block, with no copy.
    fn strings(&mut self) -> ArrayRef {
        let cells = self.cells;
        let all_utf8 = *cells.is_utf8.get_or_init(|| simdutf8::basic::from_utf8(&cells.text).is_ok());
        let null_literal = self.options.null_literal.as_ref().map(String::as_bytes);
        let mut nulls = NullBufferBuilder::new(cells.rows());
        let mut views = Vec::with_capacity(cells.rows());
        for (row, (offset, cell)) in cells.column(self.field).enumerate() {
            let looks_null = cell.is_empty() || null_literal == Some(cell);
            let mut present = !looks_null || cells.quoted.get(row * cells.width + self.field) == Some(&true);
            if !all_utf8 && str::from_utf8(cell).is_err() {
                self.fault(
                    row,
                    &format!(
                        "{:?} is not UTF-8 {NOT_UTF8_HINT}",
                        String::from_utf8_lossy(cell).chars().take(MAX_SHOWN_CHARS).collect::<String>()
                    ),
                );
                present = false;
            }
            nulls.append(present);
            views.push(if present { make_view(cell, 0, offset) } else { 0 });
        }
        // SAFETY: each view is empty, or made by `make_view` from a cell of buffer 0 at its own offset.
        // That cell is UTF-8: either it was checked alone, or the whole text was and ASCII bytes bound the cell.
        // The checked constructor would validate each value again, which is most of the cost of a string column.
        #[expect(unsafe_code)]
        let strings =
            unsafe { StringViewArray::new_unchecked(views.into(), vec![cells.text.clone()], nulls.finish()) };
        Arc::new(strings)
    }
}
