//! Moves one CPU's packets from its ring to the backlog, and marks what was lost.

use std::io;

use super::backlog::Backlog;
use super::side_band::{self, Fact};
use super::tracer::Cpu;
use crate::clock::TscClock;
use crate::os::cpu::now_tsc;

/// The reader of one trace ring.
pub(super) struct Stream {
    /// Its number in the recording.
    index: u32,
    pid: u32,
    clock: TscClock,
    /// How far the ring has been read.
    tail: u64,
    /// The ring has filled, so some of its events are disabled.
    is_stalled: bool,
    /// The position of the latest loss that the recording knows of.
    last_loss: Option<u64>,
    /// A ring that overwrites, as it was at the last snapshot.
    previous: Vec<u8>,
    /// How often trace or its records were lost.
    pub losses: u64,
}

impl Stream {
    pub fn new(index: u32, pid: u32, clock: TscClock) -> Self {
        let previous = Vec::new();
        Stream {
            index,
            pid,
            clock,
            tail: 0,
            is_stalled: false,
            last_loss: None,
            previous,
            losses: 0,
        }
    }

    /// Takes the switch and loss records.
    pub fn drain_records(&mut self, cpu: &Cpu, backlog: &Backlog) {
        let (mut all, mut kept) = (Vec::new(), Vec::new());
        cpu.trace.records.drain_into(&mut all);
        for record in side_band::records(&all) {
            match record.fact() {
                Fact::Packets => continue,
                Fact::Truncated { position } => {
                    self.is_stalled = true;
                    self.note_loss(position);
                }
                Fact::Partial | Fact::Lost => self.losses += 1,
                _ => {}
            }
            record.encode(&mut kept);
        }
        backlog.push_records(kept);
    }

    /// Whether the recording did not know of it yet.
    fn note_loss(&mut self, position: u64) -> bool {
        let is_new = self.last_loss.replace(position) != Some(position);
        self.losses += u64::from(is_new);
        is_new
    }

    /// Bytes that wait in the ring.
    pub fn waiting(&self, head: u64) -> u64 {
        head.saturating_sub(self.tail)
    }

    /// Takes the packets up to `head`, and restarts tracing if the ring had filled. `is_last`
    /// says that tracing is over.
    pub fn drain(
        &mut self,
        cpu: &Cpu,
        head: u64,
        is_last: bool,
        backlog: &Backlog,
    ) -> io::Result<()> {
        self.drain_records(cpu, backlog);
        // The kernel can disable an event without a record when it finds no room at all.
        if !self.is_stalled && self.waiting(head) < cpu.trace.size() - 1 {
            self.take(cpu, head, backlog);
            return Ok(());
        }
        // Other threads may have traced on since the ring filled, while one stayed disabled. So
        // the loss lasts until all start again. Linux 6.1 also ignores an enable on CPU 0 unless
        // a disable came first.
        cpu.set_enabled(false)?;
        self.drain_records(cpu, backlog);
        self.take(cpu, cpu.trace.head(), backlog);
        if self.note_loss(self.tail) {
            let (pid, number, position, time_ns) =
                (self.pid, cpu.number, self.tail, self.clock.now_ns());
            backlog.push(0, move |writer| writer.loss(pid, number, position, time_ns));
        }
        self.is_stalled = false;
        if is_last { Ok(()) } else { cpu.set_enabled(true) }
    }

    fn take(&mut self, cpu: &Cpu, head: u64, backlog: &Backlog) {
        let packets = cpu.trace.copy(self.tail, self.waiting(head));
        self.tail = self.tail.max(head);
        cpu.trace.free(self.tail);
        self.write(cpu, packets, backlog);
    }

    /// Takes what is new in a ring that overwrites. Its events must be disabled.
    pub fn snapshot(&mut self, cpu: &Cpu, backlog: &Backlog) {
        self.drain_records(cpu, backlog);
        let ring = cpu.trace.copy(0, cpu.trace.size());
        let head = cpu.trace.head() % cpu.trace.size();
        let previous = std::mem::replace(&mut self.previous, ring);
        let (packets, has_lapped) =
            new_packets(&self.previous, &previous, self.tail as usize, head as usize);
        self.losses += u64::from(has_lapped);
        self.tail = head;
        self.write(cpu, packets, backlog);
    }

    fn write(&self, cpu: &Cpu, packets: Vec<u8>, backlog: &Backlog) {
        let (index, pid, number, tsc) = (self.index, self.pid, cpu.number, now_tsc());
        if !packets.is_empty() {
            backlog.push(packets.len(), move |writer| {
                writer.trace(index, pid, Some(number), tsc, &packets);
            });
        }
    }
}

/// The packets written since the head was at `tail` and the ring was `previous` (empty for all
/// zeros), and whether some were overwritten. The head counts no laps, but a lap shows in the
/// part of the ring that the head has not just passed.
fn new_packets(ring: &[u8], previous: &[u8], tail: usize, head: usize) -> (Vec<u8>, bool) {
    let new = (head + ring.len() - tail) % ring.len();
    let mut old = (head..head + ring.len() - new).map(|index| index % ring.len());
    let has_lapped = old.any(|index| ring[index] != previous.get(index).copied().unwrap_or(0));
    let mut packets = [&ring[head..], &ring[..head]].concat();
    if !has_lapped {
        packets.drain(..ring.len() - new);
    }
    (packets, has_lapped)
}

#[cfg(test)]
mod tests {
    use super::new_packets;

    #[test]
    fn a_snapshot_holds_only_what_is_new() {
        assert_eq!(new_packets(&[1, 2, 0, 0], &[], 0, 2), (vec![1, 2], false));
        assert_eq!(new_packets(&[5, 2, 3, 4], &[1, 2, 0, 0], 2, 1), (vec![3, 4, 5], false));
        assert_eq!(new_packets(&[1, 2, 0, 0], &[1, 2, 0, 0], 2, 2), (vec![], false));
    }

    #[test]
    fn a_lapped_ring_starts_at_its_head() {
        assert_eq!(new_packets(&[5, 2, 3, 4], &[], 0, 1), (vec![2, 3, 4, 5], true));
        assert_eq!(new_packets(&[5, 6, 3, 4], &[1, 2, 0, 0], 2, 2), (vec![3, 4, 5, 6], true));
    }
}
