//! The sequence as text: one block, basic block, instruction, call or packet on each line.
//!
//! ```text
//! replay --> items of a batch --> Joiner --> Renderer --> Sink
//!            (all cores)          (in order) (all cores)  (in order)
//! ```
//!
//! The text of each distinct run and call is made once. After that a line is a clock and a copy.

mod calls;
mod collect;
mod order;
mod packets;
mod render;
mod runs;

use std::io::{self, Write};
use std::num::NonZeroU64;
use std::ops::Range;

pub use packets::write_packets;
use ptprof_decoder::{InOrder, ThreadId};

use self::collect::Collector;
use self::order::{Joiner, Sink};
use super::one_line;
use crate::disassembly::Disassembler;
use crate::profile::ControlFlow;
use crate::replay::Needs;
use crate::symbols::shorten;
use crate::{Analysis, Profile, ProfileOptions, ThreadGap};

/// A byte of trace becomes hundreds of bytes of text, so batches that are printed are small.
const BATCH_BYTES: u64 = 32 << 10;
/// Longer names are shortened.
const NAME_WIDTH: usize = 100;

/// What each line is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// A run of a block, with the exit that it took.
    Blocks,
    /// A basic block.
    BasicBlocks,
    /// An instruction.
    Instructions,
    /// A call, or the end of one.
    Calls,
}

/// What to print.
#[derive(Clone, Debug)]
pub struct TraceOptions {
    /// What each line is.
    pub unit: Unit,
    /// Adds the ids that the tables use.
    pub ids: bool,
    /// Only the items at these clocks, in each thread.
    pub clocks: Range<u64>,
    /// Only the last so many of them in each thread, and then the frames that were left open.
    pub last: Option<NonZeroU64>,
}

impl TraceOptions {
    /// The first pass that [`write()`] needs, if any.
    pub fn first_pass(&self, analysis: &Analysis<'_>) -> Option<ProfileOptions> {
        // Only a whole pass finds the frames that were open before the trace began.
        let is_within = analysis.scope.within.is_some();
        let stable_ids = self.ids || self.unit == Unit::BasicBlocks;
        let frames = is_within || self.unit == Unit::Calls;
        (stable_ids || is_within).then_some(ProfileOptions { frames, time: false, stable_ids })
    }

    /// Whether it prints run-time addresses, for which [`Analysis::shares_code`] must be off.
    pub fn shows_addresses(&self) -> bool {
        self.unit == Unit::Instructions || self.last.is_some()
    }

    fn heading(&self) -> String {
        let (ids, columns) = match self.unit {
            Unit::Blocks => ("block_id exit ", "clock location exit kind source"),
            Unit::BasicBlocks => ("basic_block_id ", "clock location source"),
            Unit::Instructions => ("basic_block_id ", "clock location instruction source"),
            Unit::Calls => ("function_id call_edge_id ", "clock instructions call"),
        };
        let address = if self.unit == Unit::Instructions { "address " } else { "" };
        format!("# columns: {address}{}{columns}\n", if self.ids { ids } else { "" })
    }
}

/// What all workers read.
struct Context<'a, 'r> {
    analysis: &'a Analysis<'r>,
    options: &'a TraceOptions,
    /// Empty without a first pass, as is `flow`.
    profile: &'a Profile,
    flow: ControlFlow,
}

/// Prints the sequence, and returns the gaps that it came across. `profile` is the result of
/// [`TraceOptions::first_pass`].
pub fn write(
    analysis: &Analysis<'_>,
    options: &TraceOptions,
    profile: Option<&Profile>,
    out: &mut (dyn Write + Send),
) -> io::Result<Vec<ThreadGap>> {
    out.write_all(options.heading().as_bytes())?;
    let no_profile = Profile::default();
    let profile = profile.unwrap_or(&no_profile);
    let context = Context { analysis, options, profile, flow: ControlFlow::new(profile) };
    let joiner = InOrder::new(Joiner::new(&context));
    let sink = InOrder::new(Sink::new(options.last, out));
    let frames = options.unit == Unit::Calls || options.last.is_some();
    let batch_bytes = options.last.map_or(BATCH_BYTES, |_| Needs::default().batch_bytes);
    let needs = Needs { frames, time: false, batch_bytes };
    drop(analysis.replay(&needs, || Collector::new(&context, &joiner, &sink)));

    sink.into_inner().finish(analysis)?;
    write_incompleteness(analysis, out)?;
    Ok(joiner.into_inner().into_gaps())
}

fn write_incompleteness(analysis: &Analysis<'_>, out: &mut dyn Write) -> io::Result<()> {
    let reason = super::incompleteness(analysis.recording, &[]);
    reason.map_or(Ok(()), |reason| writeln!(out, "# incomplete: {reason}"))
}

fn thread_line(analysis: &Analysis<'_>, thread: ThreadId) -> String {
    let thread = &analysis.recording.threads()[thread.0 as usize];
    format!("# thread {} of process {} ({})\n", thread.tid, thread.pid, one_line(&thread.name))
}

fn disassembler<'a, 'r>(analysis: &'a Analysis<'r>) -> Disassembler<'a, 'r> {
    let mut disassembler = Disassembler::new(analysis);
    disassembler.name_width = NAME_WIDTH;
    disassembler
}

fn short(name: &str) -> String {
    shorten(name, NAME_WIDTH)
}

/// Appends a number, right-aligned in a column that holds any clock below 10^11.
#[inline(always)]
fn push_number(text: &mut Vec<u8>, number: u64) {
    const WIDTH: usize = 11;
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number).as_bytes();
    let start = text.len();
    text.extend_from_slice(&[b' '; WIDTH]);
    text.truncate(start + WIDTH.saturating_sub(digits.len()));
    text.extend_from_slice(digits);
}
