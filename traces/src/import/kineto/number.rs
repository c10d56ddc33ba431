//! Decimal numbers, read exactly: an `f64` rounds microseconds since the epoch to 250 ns.

/// Microseconds as nanoseconds, to the nearest.
pub(super) fn nanoseconds(microseconds: &[u8]) -> Option<i64> {
    thousandths(microseconds).map_or_else(|| scaled(microseconds, 3), |plain| plain.try_into().ok())
}

/// A whole number, also if it is written `7.0` or `7e0`.
pub(super) fn integer<T: TryFrom<i64>>(text: &[u8]) -> Option<T> {
    if text.is_empty() {
        return None;
    }
    T::try_from(digits(text).map_or_else(|| scaled(text, 0), |plain| plain.try_into().ok())?).ok()
}

/// The digits that end a label such as `stream 7` or `GPU 0`.
pub(super) fn trailing_integer<T: TryFrom<i64>>(text: &[u8]) -> Option<T> {
    let text = text.trim_ascii_end();
    let digits = text.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    integer(text).or_else(|| integer(&text[text.len() - digits..]))
}

/// The usual case: digits, with up to three decimals.
#[inline(always)]
fn thousandths(text: &[u8]) -> Option<u64> {
    let (whole, decimals) = match *text {
        [ref whole @ .., b'.', a, b, c] => (whole, [a, b, c]),
        [ref whole @ .., b'.', a, b] => (whole, [a, b, b'0']),
        [ref whole @ .., b'.', a] => (whole, [a, b'0', b'0']),
        _ => return Some(digits(text)? * 1000),
    };
    Some(digits(whole)? * 1000 + digits(&decimals)?)
}

/// One to sixteen digits, which leave room in 64 bits for three more.
#[inline(always)]
fn digits(text: &[u8]) -> Option<u64> {
    match text.len() {
        1..=8 => text
            .iter()
            .try_fold(0, |value, &byte| byte.is_ascii_digit().then(|| value * 10 + u64::from(byte - b'0'))),
        length @ 9..=16 => {
            // The first eight bytes overlap the last eight. Zeros push the shared ones out.
            let (first, shared_bits) = (u64::from_le_bytes(*text.first_chunk()?), 8 * (16 - length));
            let high = first << shared_bits | u64::from_le_bytes([b'0'; 8]) & ((1 << shared_bits) - 1);
            Some(eight_digits(high.to_le_bytes())? * 100_000_000 + eight_digits(*text.last_chunk()?)?)
        }
        _ => None,
    }
}

/// Joins neighbours three times over, where a loop would take eight multiplications in a row.
#[inline(always)]
fn eight_digits(text: [u8; 8]) -> Option<u64> {
    const EACH: u64 = u64::from_le_bytes([1; 8]);
    let digits = u64::from_le_bytes(text) ^ (EACH * u64::from(b'0'));
    if (digits | digits.wrapping_add(EACH * 6)) & (EACH * 0xf0) != 0 {
        return None;
    }
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100) + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    Some((fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff)
}

/// The number, however it is written, times ten to the power of `shift`.
#[cold]
fn scaled(text: &[u8], shift: i32) -> Option<i64> {
    let text = std::str::from_utf8(text.trim_ascii()).ok()?;
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |magnitude| (-1, magnitude));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    if digits().next().is_none() || !digits().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let point = whole.len() as i64 + i64::from(exponent.parse::<i8>().ok()?) + i64::from(shift);
    let Ok(point) = usize::try_from(point) else { return Some(0) };
    let mut digits = digits().map(|digit| i64::from(digit - b'0')).chain(std::iter::repeat(0));
    let value = digits
        .by_ref()
        .take(point)
        .try_fold(0_i64, |value, digit| value.checked_mul(10)?.checked_add(digit))?;
    Some(sign * value.checked_add(i64::from(digits.next() >= Some(5)))?)
}
