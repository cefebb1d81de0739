//! The small encodings that operators' keys and values share.

use crate::{Error, Result};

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
