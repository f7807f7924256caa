//! The packets themselves, stream by stream.

use std::io::{self, Write};
use std::iter::Peekable;

use ptprof_decoder::{
    Buffer, Gap, GapReason, ItemBlock, Packet, PacketError, Stream, ThreadId, Turn, find_psb,
};

use super::{thread_line, write_incompleteness};
use crate::{Analysis, ThreadGap};

/// How much of a stream is copied and read at a time.
const WINDOW_BYTES: usize = 1 << 20;
/// A PSB, which is the longest packet, and the two bytes that show where it begins.
const LOOKAHEAD_BYTES: usize = 18;

/// Prints each packet of the threads in scope, after its position in its stream. Returns the
/// losses and bad packets, with clocks of zero: no flow is decoded.
pub fn write_packets(analysis: &Analysis<'_>, out: &mut dyn Write) -> io::Result<Vec<ThreadGap>> {
    writeln!(out, "# columns: position packet")?;
    let mut gaps = Vec::new();
    for (index, stream) in analysis.recording.streams().iter().enumerate() {
        let Some(first) = stream.turns.first() else { continue };
        let mut printer = Printer {
            analysis,
            out,
            gaps: &mut gaps,
            turns: stream.turns.iter().peekable(),
            heading: Some(match stream.cpu {
                Some(cpu) => format!("# stream {index}, of cpu {cpu}\n"),
                None => format!("# stream {index}\n"),
            }),
            thread: first.thread,
            is_in_scope: false,
            shown_thread: None,
            block: None,
        };
        printer.stream(index, stream)?;
    }
    write_incompleteness(analysis, out)?;
    Ok(gaps)
}

struct Printer<'a, 'r> {
    analysis: &'a Analysis<'r>,
    out: &'a mut dyn Write,
    gaps: &'a mut Vec<ThreadGap>,
    turns: Peekable<std::slice::Iter<'a, Turn>>,
    /// Until the stream's first line.
    heading: Option<String>,
    thread: ThreadId,
    is_in_scope: bool,
    shown_thread: Option<ThreadId>,
    /// `None` while a PSB is awaited.
    block: Option<ItemBlock>,
}

impl Printer<'_, '_> {
    fn stream(&mut self, index: usize, stream: &Stream) -> io::Result<()> {
        let recording = self.analysis.recording;
        for buffers in stream.buffers.chunk_by(|_, next| next.loss_before.is_none()) {
            let Buffer { mut position, loss_before, .. } = buffers[0];
            self.block = None;
            if let Some(loss) = loss_before {
                self.gap(position, GapReason::Lost(loss))?;
            }
            // Packets straddle buffers.
            let mut window = Vec::new();
            for bytes in buffers.iter().flat_map(|it| recording.bytes(it).chunks(WINDOW_BYTES)) {
                window.extend_from_slice(bytes);
                let limit = window.len().saturating_sub(LOOKAHEAD_BYTES);
                let read = self.packets(&window, limit, position)?;
                window.drain(..read);
                recording.release(index, position..position + read as u64);
                position += read as u64;
            }
            self.packets(&window, window.len(), position)?;
        }
        Ok(())
    }

    /// Prints the packets that begin before `limit`, and returns where the next one may.
    fn packets(&mut self, bytes: &[u8], limit: usize, start: u64) -> io::Result<usize> {
        let mut offset = 0;
        while offset < limit {
            let Some(block) = self.block else {
                let psb = find_psb(&bytes[offset..]).map(|skipped| offset + skipped);
                let psb = psb.filter(|&psb| psb < limit);
                (offset, self.block) = (psb.unwrap_or(limit), psb.map(|_| ItemBlock::default()));
                continue;
            };
            let position = start + offset as u64;
            match self.analysis.recording.config().errata.parse(&bytes[offset..], block) {
                Ok((packet, length)) => {
                    if packet == Packet::Overflow {
                        self.gap(position, GapReason::Overflow)?;
                    }
                    if self.begin_line(position)? {
                        writeln!(self.out, "{position:08x}  {packet}")?;
                    }
                    (offset, self.block) = (offset + length, Some(packet.block_open_after(block)));
                }
                Err(PacketError::Truncated) if limit == bytes.len() => return Ok(limit),
                Err(_) => {
                    self.gap(position, GapReason::BadPacket(position))?;
                    (offset, self.block) = (offset + 1, None);
                }
            }
        }
        Ok(offset)
    }

    fn gap(&mut self, position: u64, reason: GapReason) -> io::Result<()> {
        if self.begin_line(position)? {
            writeln!(self.out, "# gap: {reason}")?;
            let gap = Gap { reason, at: None, time_ns: None };
            self.gaps.push(ThreadGap { thread: self.thread, clock: 0, gap });
        }
        Ok(())
    }

    /// Returns whether this position is in scope, after any heading that it needs.
    fn begin_line(&mut self, position: u64) -> io::Result<bool> {
        while let Some(turn) = self.turns.next_if(|turn| turn.position <= position) {
            let only = self.analysis.scope.threads.as_ref();
            self.thread = turn.thread;
            self.is_in_scope = only.is_none_or(|only| only.contains(&turn.thread));
        }
        if self.is_in_scope && self.shown_thread.replace(self.thread) != Some(self.thread) {
            let heading = self.heading.take().unwrap_or_default();
            write!(self.out, "{heading}{}", thread_line(self.analysis, self.thread))?;
        }
        Ok(self.is_in_scope)
    }
}
