//! Pieces: the decoded flow of one thread over one slice of the trace.

use std::fmt;

use super::step::{StepId, Target};
use crate::{CodeAddress, Loss, ThreadId};

/// Why a stretch could not be decoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GapReason {
    /// The processor's own buffer overflowed.
    Overflow,
    /// The trace is not in the recording.
    Lost(Loss),
    /// Trace that no synchronisation point precedes, as at the start of a wrapped ring.
    NoSynchronisation,
    /// The bytes at this position in the stream are no packet.
    BadPacket(u64),
    /// The code that ran is not available, for the reason given.
    MissingCode(String),
    /// The code is no instruction.
    BadInstruction,
    /// The packets do not fit the code.
    Mismatch,
    /// A compressed return whose call is not in the trace.
    ReturnWithoutCall,
    /// The code loops without a branch that the trace would show.
    EndlessLoop,
    /// A stretch of trace leads through far more code than any real program's.
    TooMuchWork,
}

impl fmt::Display for GapReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overflow => write!(formatter, "the processor's trace buffer overflowed"),
            Self::Lost(loss) => write!(formatter, "{loss}"),
            Self::NoSynchronisation => write!(formatter, "trace without a synchronisation point"),
            Self::BadPacket(position) => write!(formatter, "bad packet at byte {position}"),
            Self::MissingCode(reason) => write!(formatter, "{reason}"),
            Self::BadInstruction => write!(formatter, "the code is no instruction"),
            Self::Mismatch => write!(formatter, "the trace does not match the code"),
            Self::ReturnWithoutCall => write!(formatter, "compressed return without its call"),
            Self::EndlessLoop => write!(formatter, "endless loop of direct branches"),
            Self::TooMuchWork => write!(formatter, "too much code for so little trace"),
        }
    }
}

/// A stretch that could not be decoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    /// Why.
    pub reason: GapReason,
    /// Where the thread was last known to be.
    pub at: Option<Target>,
    /// When, if the trace has time.
    pub time_ns: Option<u64>,
}

/// Something rare that happened between two steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Flow is missing here.
    Gap(Gap),
    /// The thread replaced its program.
    Exec,
    /// The thread ran a PTWRITE.
    PtWrite {
        /// What it wrote.
        value: u64,
        /// The instruction.
        at: CodeAddress,
        /// How many instructions before it belong to a run that has not ended yet.
        ahead: u32,
    },
}

/// A stretch of one thread's flow. A thread's pieces, in order, are its whole flow.
#[derive(Clone, Debug)]
pub struct Piece {
    /// The thread.
    pub thread: ThreadId,
    /// Whether the thread's flow ends with this piece.
    pub is_last: bool,
    /// The flow.
    pub steps: Vec<StepId>,
    /// Events in order, each with the number of steps that come before it.
    pub events: Vec<(usize, Event)>,
    /// A time in nanoseconds for each step that has a [`tick`](super::Step::tick).
    pub times: Vec<u64>,
}

impl Piece {
    /// The stretches of steps between events, each with the event that follows it.
    pub fn stretches(&self) -> impl Iterator<Item = (&[StepId], Option<&Event>)> {
        let ends = self.events.iter().map(|(end, event)| (*end, Some(event)));
        let mut start = 0;
        ends.chain([(self.steps.len(), None)])
            .map(move |(end, event)| (&self.steps[std::mem::replace(&mut start, end)..end], event))
    }
}
