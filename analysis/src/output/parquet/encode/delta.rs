//! Parquet's DELTA_BINARY_PACKED encoding, held to whole bytes.
//!
//! The format lets a writer choose each block's base and bit width. Here the width is a number of
//! bytes and the base follows from it, so a stretch of values that recurs gives the same bytes
//! wherever it falls, and zstd replaces it by a reference.

/// Values in a block, which has a single miniblock. The format asks for a multiple of 128.
const BLOCK: usize = 512;

/// Encodes the integers of one page.
pub struct DeltaEncoder {
    /// The deltas of a 32-bit column wrap at 32 bits.
    is_narrow: bool,
    /// The last value that was encoded, then those that wait for their block to fill.
    pending: Vec<i64>,
    blocks: Vec<u8>,
    encoded: usize,
    first: i64,
    bounds: (i64, i64),
}

impl DeltaEncoder {
    const NO_BOUNDS: (i64, i64) = (i64::MAX, i64::MIN);

    pub fn new(is_narrow: bool) -> Self {
        let (pending, blocks) = (Vec::new(), Vec::new());
        Self { is_narrow, pending, blocks, encoded: 0, first: 0, bounds: Self::NO_BOUNDS }
    }

    #[inline]
    pub fn extend(&mut self, values: impl Iterator<Item = i64>) {
        self.pending.extend(values);
        if self.pending.len() > BLOCK {
            self.encode_whole_blocks();
        }
    }

    /// Appends the encoding to `page` and starts afresh. Returns the least and greatest value.
    /// Without values it appends nothing.
    pub fn finish(&mut self, page: &mut Vec<u8>) -> Option<(i64, i64)> {
        let last = *self.pending.last()?;
        let count = self.encoded + self.pending.len();
        if self.pending.len() > 1 {
            self.pending.resize(BLOCK + 1, last);
            self.encode_whole_blocks();
        }
        let first = if self.encoded == 0 { last } else { self.first };
        for field in [BLOCK as u64, 1, count as u64, zigzag(first)] {
            write_varint(page, field);
        }
        page.append(&mut self.blocks);
        self.pending.clear();
        self.encoded = 0;
        let (least, greatest) = std::mem::replace(&mut self.bounds, Self::NO_BOUNDS);
        Some((least.min(first), greatest.max(first)))
    }

    fn encode_whole_blocks(&mut self) {
        if self.encoded == 0 {
            self.first = self.pending[0];
        }
        let mut done = 0;
        while let Some(values) = self.pending[done..].first_chunk() {
            encode_block(values, self.is_narrow, &mut self.bounds, &mut self.blocks);
            done += BLOCK;
        }
        self.pending.drain(..done);
        self.encoded += done;
    }
}

/// Encodes the steps between `values`, and widens `bounds` to hold them all.
fn encode_block(
    values: &[i64; BLOCK + 1],
    is_narrow: bool,
    bounds: &mut (i64, i64),
    out: &mut Vec<u8>,
) {
    let bits = deltas(values).fold(0, |bits, delta| bits | delta);
    let is_signed = bits < 0;
    // `delta ^ (delta << 1)` has its highest bit where the sign of `delta` must go.
    let signed_bits = || deltas(values).fold(0, |bits, delta| bits | (delta ^ (delta << 1)));
    let bits = if is_signed { signed_bits() } else { bits };
    let needed = (i64::BITS - bits.leading_zeros()).div_ceil(8);

    // Clocks and constants only rise, and steps this small cannot wrap round unnoticed.
    let ends = [values[0], values[BLOCK]];
    let is_rising = !is_signed && needed <= 4 && ends.is_sorted();
    for &value in if is_rising { &ends[..] } else { values } {
        *bounds = (bounds.0.min(value), bounds.1.max(value));
    }

    let width = match needed {
        0..=4 => needed,
        _ if is_narrow => 4,
        _ => 8,
    };
    let base = if is_signed { -1 << (width * 8 - 1) } else { 0 };
    write_varint(out, zigzag(base));
    out.push(width as u8 * 8);
    match width {
        0 => {}
        1 => pack::<1>(values, base, out),
        2 => pack::<2>(values, base, out),
        3 => pack::<3>(values, base, out),
        4 => pack::<4>(values, base, out),
        _ => pack::<8>(values, base, out),
    }
}

#[inline(always)]
fn deltas(values: &[i64; BLOCK + 1]) -> impl Iterator<Item = i64> {
    values[1..].iter().zip(values).map(|(value, before)| value.wrapping_sub(*before))
}

#[inline(always)]
fn pack<const WIDTH: usize>(values: &[i64; BLOCK + 1], base: i64, out: &mut Vec<u8>) {
    let mut packed = [[0; WIDTH]; BLOCK];
    for (bytes, delta) in packed.iter_mut().zip(deltas(values)) {
        bytes.copy_from_slice(&delta.wrapping_sub(base).to_le_bytes()[..WIDTH]);
    }
    out.extend_from_slice(packed.as_flattened());
}

#[inline(always)]
fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

/// ULEB128.
pub fn write_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
