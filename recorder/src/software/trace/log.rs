//! The log that translated code writes: cheaper to produce than packets, and packed elsewhere.
//!
//! A conditional branch writes one byte, 1 if it is taken and else 0. Everything else writes the
//! word `address * 8 + tag`, whose first byte is thus at least 2, and perhaps more words.

/// A return, to the address.
pub const RETURN: u8 = 2;
/// An indirect jump or call, to the address.
pub const INDIRECT: u8 = 3;
/// A call that will return to the address.
pub const CALL: u8 = 4;
/// The thread is about to run the address. The TSC follows.
pub const TICK: u8 = 5;
/// A system call that came back at the address. The TSC before it and the one after it follow.
pub const SYSTEM_CALL: u8 = 6;

/// Bytes of log between ticks.
pub const TICK_INTERVAL: u64 = 16 << 10;
/// A segment is handed over at the first tick past this size, at most.
pub const SEGMENT_SIZE: u64 = 128 << 10;
/// Leaves room for one more tick interval, and for what is logged between two checks.
pub const SEGMENT_STRIDE: u64 = 256 << 10;
/// Code checks the log's limit unless it moves forward within an aligned window of this size.
/// Such code logs at most 8 bytes for 5 of its own, in direct calls.
pub const UNCHECKED_WINDOW: u64 = 64 << 10;

const _: () =
    assert!(SEGMENT_SIZE + TICK_INTERVAL + UNCHECKED_WINDOW * 8 / 5 + 4096 < SEGMENT_STRIDE);

pub fn word(tag: u8, address: u64) -> u64 {
    address << 3 | u64::from(tag)
}

pub fn tag(word: u64) -> u8 {
    word as u8 & 7
}

/// Only a wild branch has a target that this does not restore.
pub fn address(word: u64) -> u64 {
    (word as i64 >> 3) as u64
}
