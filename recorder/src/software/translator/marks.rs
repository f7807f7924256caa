//! How to find the program's state from that of a thread stopped anywhere in translated code.

/// The bit of a register in [`Undo::spilled`], by its number in instructions.
pub const RCX: u16 = 1 << 1;
pub const R10: u16 = 1 << 10;
/// Not a spill: r11 holds the program's value, and the log pointer is in the thread's block.
pub const SWAPPED: u16 = 1 << 11;

/// Where the program is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// As far past the mark's address as the thread is past the mark.
    Copied,
    /// At the mark's address.
    Before,
    /// At the mark's address, an instruction that runs here with another memory operand.
    Relocated,
    /// At the mark's address, a return whose target has been popped.
    Popped,
    /// At the address in r10.
    Target,
    /// At the mark's address, after a trap that the log does not have.
    Trapped,
}

/// What translated code has done on the way that the program must not see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Undo {
    pub place: Place,
    /// Bytes of log for a branch that has not happened yet.
    pub logged: u8,
    /// Registers whose values lie at the log pointer, in order; in the block if [`SWAPPED`].
    pub spilled: u16,
}

/// Holds from its offset in the code cache up to the next mark.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub offset: u32,
    pub undo: Undo,
    pub address: u64,
}

/// The mark for exactly `offset`, from all marks in order.
pub fn find(marks: &[Mark], offset: u32) -> Option<Mark> {
    let mark = marks[..marks.partition_point(|mark| mark.offset <= offset)].last()?;
    let progress = if mark.undo.place == Place::Copied { offset - mark.offset } else { 0 };
    Some(Mark { offset, undo: mark.undo, address: mark.address + u64::from(progress) })
}
