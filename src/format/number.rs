//! Parses numbers and booleans. Each function takes the whole of its input or nothing.

use std::str::FromStr;

pub(super) fn parse_boolean(cell: &[u8]) -> Option<bool> {
    let is_any = |words: [&str; 5]| words.iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes()));
    if is_any(["true", "t", "1", "yes", "y"]) {
        Some(true)
    } else {
        is_any(["false", "f", "0", "no", "n"]).then_some(false)
    }
}

/// The value of up to 18 digits.
#[inline]
pub(super) fn parse_digits(digits: &[u8]) -> Option<i64> {
    if digits.is_empty() || digits.len() > 18 {
        return None;
    }
    digits.iter().try_fold(0, |value, byte| {
        let digit = byte.wrapping_sub(b'0');
        (digit < 10).then(|| value * 10 + i64::from(digit))
    })
}

/// The value of the last `count` bytes of `word`, from 1 to 8, if they are digits. It has no loop, whose end would be mispredicted.
#[inline]
fn last_digits(word: [u8; 8], count: usize) -> Option<i64> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let digits = (u64::from_le_bytes(word) ^ (ONES * 0x30)) & (u64::MAX << (64 - 8 * count));
    if (digits | digits.wrapping_add(ONES * 6)) & (ONES * 0xf0) != 0 {
        return None;
    }
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    Some(((fours * 10_000 + (fours >> 32)) & 0xffff_ffff) as i64)
}

/// The value of the last `count` bytes of `text`, if they are up to 16 digits and it has a few bytes before them.
#[inline(always)]
pub(super) fn parse_last_digits(text: &[u8], count: usize) -> Option<i64> {
    let (before, &last) = text.split_last_chunk()?;
    match count {
        1..=8 => last_digits(last, count),
        9..=16 => Some(last_digits(*before.last_chunk()?, count - 8)? * 100_000_000 + last_digits(last, 8)?),
        _ => None,
    }
}

#[inline]
pub(super) fn parse_integer(cell: &[u8]) -> Option<i64> {
    parse_digits(cell).or_else(|| {
        let text = str::from_utf8(cell).ok()?;
        // Data-frame libraries write `3.0` in an integer column that has gaps. `3.000` may mean 3000.
        text.strip_suffix(".0").unwrap_or(text).parse().ok()
    })
}

pub(super) fn parse_float<T: FromStr>(cell: &[u8], decimal_comma: bool) -> Option<T> {
    let text = str::from_utf8(cell).ok()?;
    text.parse().ok().or_else(|| decimal_comma.then(|| text.replace(',', ".").parse().ok())?)
}

/// The number times 10^`scale`. Further digits round half away from zero, as in Flink.
pub(crate) fn parse_decimal(cell: &[u8], precision: u8, scale: i8, decimal_comma: bool) -> Option<i128> {
    let (sign, unsigned) = match cell {
        [b'-', rest @ ..] => (-1, rest),
        [b'+', rest @ ..] | rest => (1, rest),
    };
    let (mantissa, exponent) = match unsigned.iter().position(|byte| matches!(byte, b'e' | b'E')) {
        Some(at) => (&unsigned[..at], str::from_utf8(&unsigned[at + 1..]).ok()?.parse::<i16>().ok()?),
        None => (unsigned, 0),
    };
    let (whole, fraction) =
        match mantissa.iter().position(|&byte| byte == b'.' || (decimal_comma && byte == b',')) {
            Some(at) => (&mantissa[..at], &mantissa[at + 1..]),
            None => (mantissa, &[][..]),
        };
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    // The digits that are still to come before the point of the scaled number.
    let mut places = whole.len() as i64 + i64::from(exponent) + i64::from(scale);
    let mut value = 0i128;
    for byte in whole.iter().chain(fraction) {
        let digit = i128::from(char::from(*byte).to_digit(10)?);
        value = match places {
            1.. => value.checked_mul(10)?.checked_add(digit)?,
            0 => value.checked_add(i128::from(digit >= 5))?,
            _ => value,
        };
        places -= 1;
    }
    if value != 0 && places > 0 {
        value = value.checked_mul(10i128.checked_pow(places as u32)?)?;
    }
    (value < 10i128.pow(u32::from(precision))).then_some(sign * value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_of_digits_parse_as_single_ones_do() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let text = [(); 20].map(|()| if rng.u8(..20) == 0 { rng.u8(..) } else { rng.u8(b'0'..=b'9') });
            let count = rng.usize(..=16);
            assert_eq!(
                parse_last_digits(&text, count),
                parse_digits(&text[20 - count..]),
                "{text:?} {count}"
            );
        }
    }
}
