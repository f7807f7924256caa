//! Writes one CPU's packets, in the manner of a Skylake with perf's default configuration.

use std::collections::VecDeque;

use super::walk::Exit;

/// A 3 GHz core with a 24 MHz crystal.
pub const TICKS_PER_NS: u64 = 3;
pub const TICKS_PER_CRYSTAL_TICK: u64 = 125;
pub const CORE_BUS_RATIO: u8 = 30;
pub const MTC_PERIOD: u64 = 3;

const TICKS_PER_MTC: u64 = TICKS_PER_CRYSTAL_TICK << MTC_PERIOD;
const PSB_PERIOD: usize = 16 << 10;
const DRAIN_PERIOD: usize = 1 << 20;
const RETURN_STACK_DEPTH: usize = 64;

const TIP: u8 = 0x0d;
const TIP_PGE: u8 = 0x11;
const TIP_PGD: u8 = 0x01;
const FUP: u8 = 0x1d;
const MODE_64_BIT: [u8; 2] = [0x99, 0x01];

#[derive(Default)]
pub struct Processor {
    pub bytes: Vec<u8>,
    /// Where the recorder would have cut the stream, and the TSC then.
    pub drains: Vec<(usize, u64)>,
    has_cycles: bool,
    is_on: bool,
    /// Outcomes that are not written yet, below a sentinel bit. 0 if there are none.
    outcomes: u8,
    last_ip: u64,
    returns: VecDeque<u64>,
    next_psb: usize,
    next_mtc: u64,
    last_cyc: u64,
    /// The TSC at the latest packet.
    pub now: u64,
}

impl Processor {
    pub fn new(has_cycles: bool) -> Self {
        Processor { has_cycles, ..Processor::default() }
    }

    /// The event is scheduled in. No time packets were written while it was out.
    pub fn switch_in(&mut self, now: u64) {
        (self.now, self.last_cyc) = (now, now);
        self.next_mtc = (now + 1).next_multiple_of(TICKS_PER_MTC);
        self.returns.clear();
        if self.bytes.is_empty() {
            self.synchronise(None);
        } else {
            self.timestamp();
        }
        self.aligned(&MODE_64_BIT);
    }

    /// A run begins.
    pub fn enter(&mut self, address: u64, now: u64) {
        self.advance(now);
        if self.bytes.len() >= self.next_psb {
            self.synchronise(self.is_on.then_some(address));
        }
        if !std::mem::replace(&mut self.is_on, true) {
            self.timed_ip(TIP_PGE, address);
        }
    }

    /// A run ends. Tells whether the thread is still in user space.
    pub fn leave(&mut self, exit: Exit, now: u64) -> bool {
        self.advance(now);
        match exit {
            Exit::Conditional { is_taken } => self.outcome(is_taken),
            Exit::Direct { pushes } => self.push(pushes),
            Exit::Indirect { to, pushes } => {
                self.push(pushes);
                self.timed_ip(TIP, to);
            }
            Exit::Return { to } if self.returns.pop_back() == Some(to) => self.outcome(true),
            Exit::Return { to } => {
                // Decoders disagree on whether this pops, so no older call is relied on.
                self.returns.clear();
                self.timed_ip(TIP, to);
            }
            Exit::SystemCall => self.disable(),
            Exit::Cut { at } => self.interrupt(at, now),
        }
        self.is_on
    }

    pub fn interrupt(&mut self, address: u64, now: u64) {
        self.advance(now);
        self.flush_outcomes();
        self.ip(FUP, address);
        self.disable();
    }

    fn disable(&mut self) {
        self.flush_outcomes();
        self.cycles();
        self.bytes.push(TIP_PGD);
        self.is_on = false;
    }

    fn push(&mut self, address: Option<u64>) {
        self.returns.extend(address);
        if self.returns.len() > RETURN_STACK_DEPTH {
            self.returns.pop_front();
        }
    }

    fn advance(&mut self, now: u64) {
        while self.next_mtc <= now {
            self.flush_outcomes();
            self.now = self.next_mtc;
            self.cycles();
            self.aligned(&[0x59, (self.next_mtc / TICKS_PER_MTC) as u8]);
            self.next_mtc += TICKS_PER_MTC;
        }
        self.now = now;
    }

    fn synchronise(&mut self, address: Option<u64>) {
        self.flush_outcomes();
        if self.bytes.len() >= self.drains.last().map_or(0, |drain| drain.0) + DRAIN_PERIOD {
            self.drains.push((self.bytes.len(), self.now));
        }
        self.next_psb = self.bytes.len() + PSB_PERIOD;
        self.last_ip = 0;
        self.returns.clear();
        self.aligned(&[0x02, 0x82].repeat(8));
        if let Some(address) = address {
            self.aligned(&MODE_64_BIT);
            self.whole_ip(FUP, address);
        }
        self.timestamp();
        self.aligned(&[0x02, 0x23]);
    }

    /// TSC, TMA and CBR.
    fn timestamp(&mut self) {
        self.cycles();
        self.aligned(&(self.now << 8 | 0x19).to_le_bytes());
        let [low, high, ..] = (self.now / TICKS_PER_CRYSTAL_TICK).to_le_bytes();
        self.aligned(&[0x02, 0x73, low, high, 0, (self.now % TICKS_PER_CRYSTAL_TICK) as u8, 0]);
        self.aligned(&[0x02, 0x03, CORE_BUS_RATIO, 0]);
    }

    fn outcome(&mut self, is_taken: bool) {
        self.outcomes = self.outcomes.max(1) << 1 | u8::from(is_taken);
        if self.outcomes >= 1 << 6 {
            self.flush_outcomes();
        }
    }

    fn flush_outcomes(&mut self) {
        if self.outcomes != 0 {
            self.cycles();
            self.bytes.push(std::mem::take(&mut self.outcomes) << 1);
        }
    }

    fn cycles(&mut self) {
        let mut cycles = self.now - std::mem::replace(&mut self.last_cyc, self.now);
        if self.has_cycles && cycles > 0 {
            self.bytes.push((cycles as u8) << 3 | u8::from(cycles >> 5 > 0) << 2 | 3);
            cycles >>= 5;
            while cycles > 0 {
                self.bytes.push((cycles as u8) << 1 | u8::from(cycles >> 7 > 0));
                cycles >>= 7;
            }
        }
    }

    fn timed_ip(&mut self, kind: u8, address: u64) {
        self.flush_outcomes();
        self.cycles();
        self.ip(kind, address);
    }

    fn ip(&mut self, kind: u8, address: u64) {
        match address ^ self.last_ip {
            ..0x1_0000 => self.ip_in_form(kind, address, 1),
            0x1_0000..0x1_0000_0000 => self.ip_in_form(kind, address, 2),
            _ => self.whole_ip(kind, address),
        }
    }

    fn whole_ip(&mut self, kind: u8, address: u64) {
        self.ip_in_form(kind, address, 3);
    }

    /// Forms 1 to 3 hold the low 2, 4 and 6 bytes.
    fn ip_in_form(&mut self, kind: u8, address: u64, form: u8) {
        self.last_ip = address;
        let packet = (address << 8 | u64::from(form << 5 | kind)).to_le_bytes();
        self.aligned(&packet[..1 + 2 * usize::from(form)]);
    }

    /// Real processors pad so that these packets do not cross a multiple of 8 bytes.
    fn aligned(&mut self, packet: &[u8]) {
        if self.bytes.len() % 8 + packet.len() > 8 {
            self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        }
        self.bytes.extend_from_slice(packet);
    }
}
