//! The state tables of one operator, and the small encodings that operators share.

use super::{Cleaning, StateTable, StateTableId, VirtualNodes};
use crate::operator::Environment;
use crate::side_input::Reader;
use crate::{Error, Result};

/// Where one actor's part of an operator keeps its state.
pub struct StateSpace<'a> {
    /// What the flow's operators share.
    pub environment: &'a Environment,
    /// The operator's first table.
    pub id: StateTableId,
    /// The actor's virtual nodes.
    pub vnodes: VirtualNodes,
    /// How long state that no watermark bounds is kept after its last change.
    pub ttl_ms: Option<i64>,
    /// The operator's side inputs.
    pub side_inputs: &'a [Reader],
}

impl StateSpace<'_> {
    /// Opens the table `part`, whose keys start with the operator's key.
    pub fn table(&self, part: u8) -> Result<StateTable> {
        StateTable::open(self.environment, self.id.part(part), self.vnodes.clone(), None)
    }

    /// Opens the table `part`, whose keys start with their expiry.
    pub fn cleaned_table(&self, part: u8) -> Result<StateTable> {
        StateTable::open(self.environment, self.id.part(part), self.vnodes.clone(), Some(Cleaning::default()))
    }

    pub(crate) fn arrivals(&self) -> Arrivals {
        Arrivals(u128::from(self.environment.resumed_from.0) << 48)
    }
}

/// Numbers an actor's rows. A key has one actor in each run, so its rows' numbers grow for good.
pub(crate) struct Arrivals(u128);

impl Arrivals {
    pub(crate) const BYTES: usize = 12;

    /// The run's epoch and a counter, in six bytes each.
    pub(crate) fn next(&mut self) -> [u8; Self::BYTES] {
        self.0 += 1;
        std::array::from_fn(|index| self.0.to_be_bytes()[16 - Self::BYTES + index])
    }
}

/// A number as bytes that sort as it does.
pub(crate) fn number_bytes(number: i64) -> [u8; 8] {
    (number ^ i64::MIN).to_be_bytes()
}

pub(crate) fn cut_short() -> Error {
    Error::Corrupt("a stored value is cut short".to_owned())
}

/// Consumes what [`number_bytes`] made.
pub(crate) fn take_number(bytes: &mut &[u8]) -> Result<i64> {
    let (number, rest) = bytes.split_first_chunk().ok_or_else(cut_short)?;
    *bytes = rest;
    Ok(i64::from_be_bytes(*number) ^ i64::MIN)
}

/// Appends `piece` after its length.
pub(crate) fn put_piece(out: &mut Vec<u8>, piece: &[u8]) {
    out.extend_from_slice(&(piece.len() as u32).to_le_bytes());
    out.extend_from_slice(piece);
}

/// Consumes what [`put_piece`] made.
pub(crate) fn take_piece<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk().ok_or_else(cut_short)?;
    *bytes = rest;
    bytes.split_off(..u32::from_le_bytes(*length) as usize).ok_or_else(cut_short)
}

/// The least key above all that start with `prefix`, if there is one.
pub fn prefix_end(prefix: &[u8]) -> Option<Vec<u8>> {
    let last = prefix.iter().rposition(|&byte| byte != 0xff)?;
    Some([&prefix[..last], &[prefix[last] + 1]].concat())
}

/// The least key above `key`.
pub(crate) fn successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// `parts` as one, in a buffer that is used again.
#[inline]
pub(crate) fn joined<'a>(scratch: &'a mut Vec<u8>, parts: &[&[u8]]) -> &'a [u8] {
    scratch.clear();
    parts.iter().for_each(|part| scratch.extend_from_slice(part));
    scratch
}
