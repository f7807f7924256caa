//! Joins a file's pieces of trace into streams, and finds where trace was lost.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::bytes::Bytes;
use crate::code::SpaceId;
use crate::packet::{PSB, find_psb};
use crate::perf::Backend;
use crate::perf::index::{Index, TracePiece};
use crate::perf::layout::aux_flag;
use crate::perf::sideband::AuxNote;
use crate::recording::ThreadId;

/// Why trace is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Loss {
    /// The recorder did not empty the ring in time.
    #[error("trace buffer full")]
    BufferFull,
    /// The ring was overwritten, as it is between snapshots.
    #[error("before the snapshot")]
    Snapshot,
    /// The kernel paused tracing, as it does while a virtual machine runs.
    #[error("tracing paused by the kernel")]
    Paused,
    /// The file lacks part of the stream.
    #[error("trace missing from the file")]
    Missing,
    /// The records that tell whose trace it is were dropped.
    #[error("side-band records lost")]
    SideBand,
    /// Several threads shared the CPU, and there are no times to tell them apart.
    #[error("unknown thread: no timestamp marks the switch")]
    UnknownThread,
    /// The processor dropped packets. Only a [`Turn`] has this reason.
    #[error("overflow")]
    Overflow,
}

/// The trace of one CPU or one thread. A position in it counts the bytes of its buffers end to end.
#[derive(Clone, Debug)]
pub struct Stream {
    /// The CPU, unless the stream follows a thread.
    pub cpu: Option<u32>,
    /// Its bytes, split at each loss. A loss at the very end is an empty buffer.
    pub buffers: Vec<Buffer>,
    /// Whose trace it is, by rising position. The first is at 0.
    pub turns: Vec<Turn>,
    /// The thread that its AUXTRACE records name.
    pub(crate) tid: u32,
}

/// Contiguous bytes of a stream. No packet straddles two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// Where it begins in the stream.
    pub position: u64,
    /// How many bytes it has.
    pub length: u64,
    /// A TSC value near its time.
    pub reference_tsc: u64,
    /// After a loss, decoding resumes at the next PSB.
    pub loss_before: Option<Loss>,
    pub(crate) file_offset: usize,
    /// Where it begins in the offsets of AUX records.
    ring_offset: u64,
}

/// From a packet boundary on, normally just before a TIP.PGE, a stream is this thread's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// Where it begins in the stream.
    pub position: u64,
    /// The thread.
    pub thread: ThreadId,
    /// The thread's code.
    pub space: SpaceId,
    /// When it begins; 0 in a recording without times.
    pub time_ns: u64,
    /// The thread was switched in while trace was being lost, so it has a gap here although the
    /// loss itself lies in an earlier turn. If it was switched out again too, the turn is empty.
    pub loss_before: Option<Loss>,
    /// The last PSB at or before `position`, or 0.
    pub(crate) sync: u64,
}

impl Buffer {
    /// The position after its last byte.
    pub fn end(&self) -> u64 {
        self.position + self.length
    }

    /// Where its part of the stream's `range` lies in the file.
    pub(crate) fn file_range(&self, range: &Range<u64>) -> Range<usize> {
        let at = |position: u64| {
            self.file_offset + (position.clamp(self.position, self.end()) - self.position) as usize
        };
        at(range.start)..at(range.end.max(range.start))
    }

    pub(crate) fn bytes<'f>(&self, file: &'f [u8]) -> &'f [u8] {
        &file[self.file_offset..][..self.length as usize]
    }

    /// What is left after its first `count` bytes.
    fn skip(self, count: u64, loss_before: Option<Loss>) -> Buffer {
        Buffer {
            position: self.position + count,
            length: self.length - count,
            file_offset: self.file_offset + count as usize,
            ring_offset: self.ring_offset.saturating_add(count),
            loss_before,
            ..self
        }
    }
}

impl Stream {
    /// Takes all of its pages out of the resident set.
    pub(crate) fn release(&self, file: &Bytes) {
        if let (Some(first), Some(last)) = (self.buffers.first(), self.buffers.last()) {
            file.release_around(first.file_offset..last.file_offset + last.length as usize);
        }
    }

    /// The position after its last byte.
    pub fn length(&self) -> u64 {
        self.buffers.last().map_or(0, Buffer::end)
    }

    /// The buffers that hold bytes of `range`.
    pub fn buffers_in(&self, range: &Range<u64>) -> &[Buffer] {
        let rest = &self.buffers[self.buffers.partition_point(|b| b.end() <= range.start)..];
        &rest[..rest.partition_point(|buffer| buffer.position < range.end)]
    }

    /// The position of an offset that an AUX record gives.
    pub(crate) fn position_of(&self, ring_offset: u64) -> u64 {
        let after = self.buffers.partition_point(|buffer| buffer.ring_offset <= ring_offset);
        self.buffers[..after].last().map_or(0, |buffer| {
            buffer.position + ring_offset.saturating_sub(buffer.ring_offset).min(buffer.length)
        })
    }

    /// Takes rising ranges out of the stream, each for a reason. An empty one only marks a loss.
    pub(crate) fn lose(&mut self, ranges: impl IntoIterator<Item = (Range<u64>, Loss)>) {
        let mut ranges = ranges.into_iter().peekable();
        let mut kept = Vec::new();
        for mut rest in std::mem::take(&mut self.buffers) {
            while let Some((range, loss)) = ranges.peek().filter(|next| next.0.start <= rest.end())
            {
                let within =
                    |position: u64| position.clamp(rest.position, rest.end()) - rest.position;
                kept.push(Buffer { length: within(range.start), ..rest });
                rest = rest.skip(within(range.end), Some(*loss));
                if range.end > rest.end() {
                    break;
                }
                ranges.next();
            }
            kept.push(rest);
        }
        self.set_buffers(kept);
    }

    /// Numbers the positions, and hands the loss of each empty buffer on to the next.
    fn set_buffers(&mut self, buffers: Vec<Buffer>) {
        self.buffers.clear();
        for mut buffer in buffers {
            let empty = self.buffers.pop_if(|last| last.length == 0);
            buffer.loss_before = empty.and_then(|empty| empty.loss_before).or(buffer.loss_before);
            buffer.position = self.length();
            self.buffers.push(buffer);
        }
        self.buffers.pop_if(|last| last.length == 0 && last.loss_before.is_none());
    }
}

/// The streams of a file, without turns, each with its AUX records in order.
pub(crate) fn assemble<'i>(file: &Bytes, index: &'i Index) -> Vec<(Stream, Vec<&'i AuxNote>)> {
    let owner = |cpu: Option<u32>, tid| (cpu, if cpu.is_some() { 0 } else { tid });
    let mut rings: BTreeMap<_, Vec<&TracePiece>> = BTreeMap::new();
    for piece in &index.trace {
        rings.entry((piece.ring, owner(piece.cpu, piece.tid))).or_default().push(piece);
    }
    let is_per_cpu = index.trace.iter().any(|piece| piece.cpu.is_some());
    let mut notes: FxHashMap<_, Vec<&AuxNote>> = FxHashMap::default();
    for note in index.aux_notes.iter().filter(|_| !index.trace_info.is_snapshot()) {
        notes.entry(owner(note.cpu.filter(|_| is_per_cpu), note.tid)).or_default().push(note);
    }

    let stream_of = |((_, owner), pieces): ((u32, _), Vec<&TracePiece>)| {
        let TracePiece { cpu, tid, .. } = *pieces[0];
        let mut stream = Stream { cpu, tid, buffers: Vec::new(), turns: Vec::new() };
        stream.set_buffers(join(file, index, &pieces));
        stream.release(file);
        let mut notes = notes.remove(&owner).unwrap_or_default();
        notes.sort_by_key(|note| note.range.end);
        let losses = notes.iter().filter_map(|note| {
            let reasons =
                [(aux_flag::TRUNCATED, Loss::BufferFull), (aux_flag::PARTIAL, Loss::Paused)];
            let (_, loss) = reasons.into_iter().find(|(flag, _)| note.flags & flag != 0)?;
            let position = stream.position_of(note.range.end);
            Some((position..position, loss))
        });
        let losses: Vec<_> = losses.collect();
        stream.lose(losses);
        (stream, notes)
    };
    rings.into_iter().map(stream_of).filter(|(stream, _)| !stream.buffers.is_empty()).collect()
}

/// Turns the pieces of one ring into buffers, without padding and without what snapshots repeat.
fn join(file: &[u8], index: &Index, pieces: &[&TracePiece]) -> Vec<Buffer> {
    let is_snapshot = index.trace_info.is_snapshot();
    let mut buffers: Vec<Buffer> = Vec::new();
    for piece in pieces.iter().filter(|piece| piece.is_cut_short || !piece.bytes.is_empty()) {
        let mut new = Buffer {
            position: 0,
            length: piece.bytes.len() as u64,
            reference_tsc: piece.reference_tsc,
            loss_before: None,
            file_offset: piece.bytes.start,
            ring_offset: piece.offset,
        };
        match buffers.last_mut() {
            None => {
                let is_ring = is_snapshot || index.info.backend == Backend::Imported;
                let bytes = new.bytes(file);
                let start = bytes.iter().position(|&byte| byte != 0).unwrap_or(bytes.len());
                let is_whole = start == bytes.len() || bytes[start..].starts_with(&PSB);
                new.loss_before =
                    (!is_whole).then_some(if is_ring { Loss::Snapshot } else { Loss::Missing });
            }
            Some(old) if is_snapshot => match overlap(old.bytes(file), new.bytes(file)) {
                Some((old_end, new_start)) => {
                    old.length = old_end as u64;
                    new = new.skip(new_start as u64, None);
                }
                None => new.loss_before = Some(Loss::Snapshot),
            },
            Some(old) => match piece.offset.checked_sub(old.ring_offset) {
                Some(length) if old.length.wrapping_sub(length) < 8 => old.length = length,
                // A writer that leaves the offsets out.
                Some(0) if piece.offset == 0 => {}
                _ => new.loss_before = Some(Loss::Missing),
            },
        }
        buffers.push(new);
        if piece.is_cut_short {
            buffers.push(new.skip(new.length, Some(Loss::Missing)));
        }
    }
    buffers
}

/// Where the last PSB of a snapshot lies in it and in the next, if the two overlap from there on.
fn overlap(old: &[u8], new: &[u8]) -> Option<(usize, usize)> {
    let last_psb = memchr::memmem::rfind(old, &PSB)?;
    let padding = old.iter().rev().take(7).take_while(|&&byte| byte == 0).count();
    let again = memchr::memmem::find(new, &old[last_psb..old.len() - padding])?;
    // Without timestamps a loop can repeat a whole PSB period, so what precedes must agree too.
    // The oldest bytes of a ring may be overwritten while it is copied: begin at a PSB.
    let shared = (again - find_psb(new)?.min(again)).min(last_psb);
    (old[last_psb - shared..last_psb] == new[again - shared..again]).then_some((last_psb, again))
}
