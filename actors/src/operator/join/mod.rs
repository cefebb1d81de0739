//! Joins. Both inputs are shuffled by the join's key, and a chunk says which side it is from.
//!
//! An input is (key, whether the row can match, values...). A row with a NULL in its key cannot.
//! The output is the left values and then, unless it is a semi, anti or mark join, the right ones.

mod backlog;
mod buckets;
mod gathered;
mod interval;
mod lookup;
mod regular;
mod side;
mod temporal;

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::DataType;
pub use interval::IntervalJoin;
pub use lookup::LookupJoin;
pub use regular::RegularJoin;
pub use temporal::TemporalJoin;

use super::changes::take_rows;
use super::{Expression, Output};
use crate::Result;
use crate::message::{ChangeKind, Chunk};
use crate::state::RowCodec;

const LEFT: usize = 0;
const RIGHT: usize = 1;
/// The columns of an input that come before its values.
const HEAD: usize = 2;

/// Which rows a join gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JoinKind {
    /// Pairs that match.
    Inner,
    /// Those, and each left row with no match, padded with NULL.
    Left,
    /// Those, and each right row with no match.
    Right,
    /// Those, and each row of either side with no match.
    Full,
    /// Left rows that have a match.
    Semi,
    /// Left rows that have none.
    Anti,
    /// Left rows, and whether they have a match.
    Mark,
}

impl JoinKind {
    /// Whether it gives pairs.
    pub fn pairs(self) -> bool {
        !matches!(self, Self::Semi | Self::Anti | Self::Mark)
    }

    /// Whether a row of `side` (0 is the left) is in the result by itself, if it `has_match` or not.
    pub fn shows_alone(self, side: usize, has_match: bool) -> bool {
        match self {
            Self::Inner => false,
            Self::Left | Self::Anti => side == LEFT && !has_match,
            Self::Right => side == RIGHT && !has_match,
            Self::Full => !has_match,
            Self::Semi => side == LEFT && has_match,
            Self::Mark => side == LEFT,
        }
    }

    /// Whether it matters to the result if a row of `side` has a match.
    fn watches(self, side: usize) -> bool {
        self.shows_alone(side, false) || self.shows_alone(side, true)
    }
}

/// What a join computes.
#[derive(Debug, Clone)]
pub struct Join {
    /// Which rows it gives.
    pub kind: JoinKind,
    /// The types of each side's values.
    pub types: [Vec<DataType>; 2],
    /// What a pair must meet beyond its key, over the left values and then the right.
    pub condition: Option<Arc<dyn Expression>>,
}

impl Join {
    fn codecs(&self) -> Result<[RowCodec; 2]> {
        Ok([RowCodec::for_values(&self.types[LEFT])?, RowCodec::for_values(&self.types[RIGHT])?])
    }

    /// Which pairs match. Pair i is row `rows[i]` of `own`, which is from `side`, and row i of `others`.
    fn test(
        &self,
        side: usize,
        own: &[ArrayRef],
        rows: &[u32],
        others: &[ArrayRef],
    ) -> Result<BooleanBuffer> {
        let Some(condition) = self.condition.as_ref().filter(|_| !rows.is_empty()) else {
            return Ok(BooleanBuffer::new_set(rows.len()));
        };
        let own = take_rows(own, &UInt32Array::from(rows.to_vec()))?;
        let columns = if side == LEFT { [&own, others] } else { [others, &own] }.concat();
        let passed = condition.evaluate(Chunk::new(columns, rows.len())?.batch())?;
        let values = passed.as_boolean().values();
        Ok(passed.nulls().map_or_else(|| values.clone(), |nulls| values & nulls.inner()))
    }
}

/// A row of the result.
#[derive(Clone, Copy)]
struct Joined {
    /// Its row in each side's columns.
    rows: [Option<u32>; 2],
    has_match: bool,
    /// How many copies are added, or with a minus sign retracted.
    count: i64,
}

/// Results that wait to be emitted.
#[derive(Default)]
struct Results {
    columns: [Vec<ArrayRef>; 2],
    rows: VecDeque<Joined>,
}

impl Results {
    /// Starts a slice over `own` rows of `side`, and `others` of the other side.
    fn over(side: usize, own: Vec<ArrayRef>, others: Vec<ArrayRef>) -> Self {
        Self { columns: if side == LEFT { [own, others] } else { [others, own] }, rows: VecDeque::new() }
    }

    fn pair(&mut self, kind: JoinKind, side: usize, own: usize, other: usize, count: i64) {
        let (own, other) = (Some(own as u32), Some(other as u32));
        let rows = if side == LEFT { [own, other] } else { [other, own] };
        self.rows.extend(kind.pairs().then_some(Joined { rows, has_match: true, count }));
    }

    fn alone(&mut self, kind: JoinKind, side: usize, row: usize, has_match: bool, count: i64) {
        let rows = [LEFT, RIGHT].map(|each| (each == side).then_some(row as u32));
        self.rows.extend(kind.shows_alone(side, has_match).then_some(Joined { rows, has_match, count }));
    }

    fn next(&mut self, kind: JoinKind, batch_rows: usize) -> Result<Option<Output>> {
        let mut slice = Vec::with_capacity(self.rows.len().min(batch_rows));
        while slice.len() < batch_rows
            && let Some(first) = self.rows.front_mut()
        {
            slice.push(*first);
            first.count -= first.count.signum();
            self.rows.pop_front_if(|first| first.count == 0);
        }
        if slice.is_empty() {
            *self = Self::default();
            return Ok(None);
        }
        let mut columns = Vec::new();
        for side in [LEFT, RIGHT].into_iter().filter(|&side| side == LEFT || kind.pairs()) {
            let rows: UInt32Array = slice.iter().map(|joined| joined.rows[side]).collect();
            match rows.null_count() == rows.len() {
                true => columns.extend(
                    self.columns[side].iter().map(|column| new_null_array(column.data_type(), rows.len())),
                ),
                false => columns.extend(take_rows(&self.columns[side], &rows)?),
            }
        }
        if kind == JoinKind::Mark {
            columns
                .push(Arc::new(slice.iter().map(|joined| Some(joined.has_match)).collect::<BooleanArray>()));
        }
        let kinds = slice.iter().map(|joined| ChangeKind::of_sign(joined.count)).collect();
        Ok(Some(Output::Chunk(Chunk::new(columns, slice.len())?.with_kinds(kinds))))
    }
}
