//! Finds places in a stream by time, without decoding the flow and without reading all of it.

use std::ops::Range;

use crate::bytes::{Bytes, Trail};
use crate::config::TraceConfig;
use crate::packet::{PSB, Packet, Packets, find_psb};
use crate::stream::{Loss, Stream};
use crate::time::Timer;

/// A PSB and the time of its PSB+.
#[derive(Clone, Copy)]
pub(crate) struct SyncPoint {
    pub position: u64,
    pub time_ns: Option<u64>,
}

/// The first PSB that begins in `range`.
pub(crate) fn first_sync_point(
    file: &[u8],
    config: &TraceConfig,
    stream: &Stream,
    range: Range<u64>,
) -> Option<SyncPoint> {
    /// More than any PSB+ has, with its padding.
    const MOST_PACKETS: usize = 256;
    stream.buffers_in(&range).iter().find_map(|buffer| {
        let (bytes, window) = (buffer.bytes(file), buffer.file_range(&range));
        let (start, end) = (window.start - buffer.file_offset, window.end - buffer.file_offset);
        let found = start + find_psb(&bytes[start..bytes.len().min(end + PSB.len())])?;
        // The window may have ended inside a longer run of the pattern.
        let offset = Some(found + find_psb(&bytes[found..])?).filter(|&offset| offset < end)?;
        let mut timer = Timer::new(config, buffer.reference_tsc);
        let packets = Packets::at(bytes, offset)
            .with_errata(config.errata)
            .take(MOST_PACKETS)
            .map_while(|(_, packet)| packet.ok());
        packets.take_while(|packet| *packet != Packet::PsbEnd).find(|packet| timer.observe(packet));
        Some(SyncPoint { position: buffer.position + offset as u64, time_ns: timer.now_ns() })
    })
}

/// A place at which another thread's trace can begin.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub position: u64,
    pub time_ns: u64,
    /// The last PSB at or before it.
    pub sync: u64,
    /// It is in the midst of traced kernel code, which runs on across a switch.
    pub is_in_kernel: bool,
    /// Where tracing resumes, if a system call had turned it off.
    pub after_system_call: Option<u64>,
    /// The time that the first TSC since the entry before gave.
    pub first_tsc_ns: Option<u64>,
    /// Trace was lost since the entry before.
    pub loss: Option<Loss>,
}

/// Moves forward through a stream, from one [`Entry`] to the next.
pub(crate) struct Scanner<'r> {
    file: &'r [u8],
    trail: Trail<'r>,
    config: &'r TraceConfig,
    stream: &'r Stream,
    /// The buffer after the one that `packets` reads.
    next_buffer: usize,
    /// The position of that one.
    base: u64,
    packets: Packets<'r>,
    timer: Timer,
    /// `None` until the first PSB after a loss.
    sync: Option<u64>,
    /// The first PSB after `sync`, once it has been looked for.
    ahead: Option<Option<SyncPoint>>,
    state: State,
    last_ip: u64,
    /// Tracing last went off at an instruction, not at an interrupt.
    is_in_system_call: bool,
    /// The time of the first TSC since the last entry.
    pub first_tsc_ns: Option<u64>,
    /// What has been lost since the last entry.
    pub loss: Option<Loss>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// With the position of a MODE.Exec, which belongs to the coming TIP.PGE.
    Disabled(Option<u64>),
    Enabled,
    Interrupted,
    Status {
        has_fup: bool,
    },
    Overflowed,
}

impl<'r> Scanner<'r> {
    pub fn new(file: &'r Bytes, config: &'r TraceConfig, stream: &'r Stream) -> Self {
        let first = stream.buffers.first();
        Scanner {
            file,
            trail: Trail::new(file, first.map_or(0, |buffer| buffer.file_offset)),
            config,
            stream,
            next_buffer: 0,
            base: 0,
            packets: Packets::at(&[], 0),
            timer: Timer::new(config, first.map_or(0, |buffer| buffer.reference_tsc)),
            sync: None,
            ahead: None,
            state: State::Disabled(None),
            last_ip: 0,
            is_in_system_call: true,
            first_tsc_ns: None,
            loss: None,
        }
    }

    /// The next entry that `is_due` accepts, leaving out the PSB periods before `earliest_ns`.
    pub fn seek(&mut self, earliest_ns: u64, is_due: impl FnMut(&Entry) -> bool) -> Option<Entry> {
        self.skip_towards(earliest_ns);
        std::iter::from_fn(|| self.next_entry()).find(is_due)
    }

    /// Gallops to the last PSB before `time_ns`, if that lies ahead.
    fn skip_towards(&mut self, time_ns: u64) {
        const FIRST_STRIDE: u64 = 64 << 10;
        let (file, config, stream) = (self.file, self.config, self.stream);
        let probe = |range| first_sync_point(file, config, stream, range);
        let is_before = |point: &SyncPoint| point.time_ns.is_some_and(|time| time < time_ns);
        let after = self.sync.map_or(self.base, |sync| sync + 1);
        let mut ahead = *self.ahead.get_or_insert_with(|| probe(after..u64::MAX));
        let mut target = None;
        while let Some(mut reached) = ahead.filter(is_before) {
            let mut stride = FIRST_STRIDE;
            while let Some(point) =
                probe(reached.position + stride..reached.position + 2 * stride).filter(is_before)
            {
                (reached, stride) = (point, 2 * stride);
            }
            target = Some(reached.position);
            ahead = probe(reached.position + 1..u64::MAX);
        }
        if let Some(position) = target {
            let index = stream.buffers.partition_point(|buffer| buffer.end() <= position);
            let buffer = &stream.buffers[index];
            self.packets = Packets::at(buffer.bytes(file), (position - buffer.position) as usize)
                .with_errata(config.errata);
            (self.next_buffer, self.base, self.loss) = (index + 1, buffer.position, None);
            self.trail.reach(buffer.file_offset + (position - buffer.position) as usize);
        }
    }

    fn next_packet(&mut self) -> Option<(u64, Packet)> {
        loop {
            match self.packets.next() {
                Some((offset, Ok(packet))) => return Some((self.base + offset as u64, packet)),
                Some((_, Err(_))) => {}
                None => self.open_next_buffer()?,
            }
        }
    }

    #[cold]
    fn open_next_buffer(&mut self) -> Option<()> {
        let buffer = self.stream.buffers.get(self.next_buffer)?;
        (self.next_buffer, self.base) = (self.next_buffer + 1, buffer.position);
        self.trail.reach(buffer.file_offset);
        self.loss = self.loss.or(buffer.loss_before);
        self.sync = self.sync.filter(|_| buffer.loss_before.is_none());
        let bytes = buffer.bytes(self.file);
        self.packets = self
            .sync
            .map_or_else(|| Packets::from_first_psb(bytes), |_| Packets::at(bytes, 0))
            .with_errata(self.config.errata);
        Some(())
    }

    fn next_entry(&mut self) -> Option<Entry> {
        use State::*;
        let traces_kernel = self.config.traces_kernel;
        loop {
            let (position, packet) = self.next_packet()?;
            if let Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) =
                packet
            {
                self.last_ip = ip.resolve(self.last_ip).unwrap_or(self.last_ip);
            }
            let (mut found, mut after_system_call) = (None, None);
            self.state = match (packet, self.state) {
                (Packet::Tnt { .. } | Packet::Tip(_), Interrupted | Overflowed) => Enabled,
                (Packet::Tnt { .. } | Packet::Tip(_) | Packet::Pad, _) => continue,
                (Packet::Psb, _) => {
                    (self.sync, self.ahead, self.last_ip) = (Some(position), None, 0);
                    Status { has_fup: false }
                }
                (Packet::Fup(_), Status { .. }) => Status { has_fup: true },
                (Packet::PsbEnd, Status { has_fup: true }) => {
                    found = self.sync.map(|sync| (sync, traces_kernel));
                    Enabled
                }
                (Packet::PsbEnd, _) => Disabled(None),
                (Packet::Fup(_), Enabled) => Interrupted,
                (Packet::TipPgd(_), state) => {
                    self.is_in_system_call = state != Interrupted;
                    Disabled(None)
                }
                (Packet::ModeExec { .. }, Disabled(_)) => Disabled(Some(position)),
                (Packet::TipPge(_), state) => {
                    let mode = if let Disabled(mode) = state { mode } else { None };
                    found = Some((mode.unwrap_or(position), false));
                    after_system_call = self.is_in_system_call.then_some(self.last_ip);
                    Enabled
                }
                (Packet::Overflow, _) => {
                    self.loss = self.loss.or(Some(Loss::Overflow));
                    Overflowed
                }
                (Packet::Fup(_), Overflowed) => {
                    found = Some((position, traces_kernel));
                    Enabled
                }
                (_, state) => state,
            };
            if self.timer.observe(&packet) && traces_kernel && self.state == Enabled {
                found = Some((position, true));
            }
            if matches!(packet, Packet::Tsc(_)) {
                self.first_tsc_ns = self.first_tsc_ns.or(self.timer.now_ns());
            }
            if let Some((position, is_in_kernel)) = found {
                let (time_ns, sync) = (self.timer.now_ns().unwrap_or(0), self.sync.unwrap_or(0));
                return Some(Entry {
                    position,
                    time_ns,
                    sync,
                    is_in_kernel,
                    after_system_call,
                    first_tsc_ns: self.first_tsc_ns.take(),
                    loss: self.loss.take(),
                });
            }
        }
    }
}
