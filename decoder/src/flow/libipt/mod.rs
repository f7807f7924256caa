//! Decoding with Intel's libipt, as a check on ours.
//!
//! libipt reads the packets and decides every branch. Each decision is then handed to a follower,
//! which only names the blocks that were run, and reports a gap where its own disassembly differs.
//! One thing cannot be seen in libipt's output: a conditional branch to the next instruction
//! counts as not taken.

mod ffi;

use std::collections::VecDeque;

use ffi::{Class, Instruction, InstructionDecoder, Item, Memory};

use super::follower::{Follower, Shared};
use super::lane::TimeNeeds;
use super::leg::{Drafts, Leg};
use super::piece::GapReason;
use super::reader::Reader;
use super::rules::Rules;
use super::walker::{Bits, Input, LONGEST_SILENT_WALK};
use crate::{Packet, Recording, Slice, Timer};

/// libipt reads ahead, so its position does not tell whose trace an instruction came from. An MNT
/// packet with this payload, put in where a leg ends, comes out as an event at the right point.
const MARKER: u64 = u64::from_le_bytes(*b"leg ends");
const MNT: [u8; 3] = [0x02, 0xc3, 0x88];

/// Leaves a draft for each of `slices`, which follow each other in one stream.
pub(super) fn decode_stretch(
    shared: &mut Shared<'_, '_>,
    slices: &[(usize, &Slice)],
    needs: TimeNeeds,
    drafts: &mut Drafts,
) {
    let (recording, first) = (shared.engine.graph.recording, slices[0].1);
    let stream = &recording.streams()[first.stream];
    let legs = Leg::plan(stream, slices);
    let mut ends: VecDeque<u64> = legs.iter().map(|leg| leg.end).collect();
    let mut reader = Reader::new(recording, stream, first.sync);
    let space = legs[0].turn.space;
    let mut listener = Listener {
        shared,
        drafts,
        recording,
        needs,
        memory: &Memory::new((recording.space(space), 0)),
        follower: Follower::new(space),
        timer: Timer::new(recording.config(), reader.reference_tsc()),
        legs,
        markers: VecDeque::new(),
        undecided: None,
        due_legs: 0,
        last_tick_ns: None,
    };
    listener.begin_leg();

    // libipt wants its trace in one piece, and must not read across a loss.
    let mut trace = Vec::new();
    while let Some(&end) = ends.front() {
        if let Some(loss) = reader.take_loss() {
            listener.decode(&std::mem::take(&mut trace));
            listener.lose(GapReason::Lost(loss));
        } else if let bytes @ [_, ..] = reader.bytes_before(end) {
            trace.extend_from_slice(bytes);
            reader.skip(bytes.len());
        } else if ends.pop_front().is_some() && !ends.is_empty() {
            listener.markers.push_back(trace.len());
            trace.extend(MNT.into_iter().chain(MARKER.to_le_bytes()));
        }
    }
    listener.decode(&trace);
    Rules::before_cut(&mut listener.follower, listener.shared, reader);
    listener.finish_leg();
}

/// Turns what libipt reports into drafts.
struct Listener<'a, 's, 'r> {
    shared: &'a mut Shared<'s, 'r>,
    drafts: &'a mut Drafts,
    recording: &'r Recording,
    needs: TimeNeeds,
    memory: &'a Memory<'r>,
    follower: Follower,
    /// Only converts libipt's TSC values.
    timer: Timer,
    legs: VecDeque<Leg>,
    /// The offsets of the markers that are still to come.
    markers: VecDeque<usize>,
    /// The last instruction, until it is known what came after it.
    undecided: Option<Instruction>,
    /// Legs that end as soon as that is known.
    due_legs: usize,
    last_tick_ns: Option<u64>,
}

impl Listener<'_, '_, '_> {
    fn decode(&mut self, trace: &[u8]) {
        let mut decoder = InstructionDecoder::new(trace, self.recording.config(), self.memory);
        let (mut read, mut failure) = (0, GapReason::NoSynchronisation);
        loop {
            let psb = decoder.synchronise();
            let end = psb.unwrap_or(trace.len());
            while let Some(&marker) = self.markers.front().filter(|&&marker| marker < end) {
                self.markers.pop_front();
                self.pass(&trace[read.min(marker)..marker], &failure);
                read = marker + MNT.len() + size_of_val(&MARKER);
                self.finish_leg();
            }
            self.pass(&trace[read.min(end)..end], &failure);
            let Some(reason) = psb.and_then(|_| self.follow(&mut decoder)) else { break };
            (read, failure) = (end, reason);
        }
        while self.markers.pop_front().is_some() {
            self.finish_leg();
        }
    }

    /// Notes bytes that were skipped in search of a PSB.
    fn pass(&mut self, bytes: &[u8], reason: &GapReason) {
        if bytes.iter().any(|&byte| byte != 0) {
            self.lose(reason.clone());
        }
    }

    /// Listens to the end of the trace, or to an error, for which it gives the reason.
    fn follow(&mut self, decoder: &mut InstructionDecoder<'_, '_>) -> Option<GapReason> {
        let mut direct_branches = 0;
        loop {
            let item = decoder.next();
            if !matches!(item, Item::Instruction(Instruction { class: Class::Plain, .. })) {
                self.set_time(decoder.tsc());
            }
            match item {
                Item::Instruction(instruction) => {
                    self.arrive(instruction.address, instruction.bitness);
                    self.resume(instruction);
                    self.undecided = Some(instruction);
                    if instruction.class != Class::Plain {
                        direct_branches = if direct_target(&instruction).is_some() {
                            direct_branches + 1
                        } else {
                            0
                        };
                    }
                    if direct_branches > LONGEST_SILENT_WALK {
                        return Some(self.fail(None, GapReason::EndlessLoop));
                    }
                }
                Item::Enabled => {}
                Item::Disabled { target } => self.disable(target),
                Item::Interrupted { at, target } => {
                    self.arrive(at, None);
                    self.follower.resume(&mut self.shared.engine.graph, at, None);
                    self.follower.feed(self.shared, Input::Reach(at));
                    match target {
                        Some(target) => {
                            self.follower.divert(&mut self.shared.engine.graph, target, None)
                        }
                        None => self.follower.suspend(&mut self.shared.engine.graph),
                    }
                }
                Item::Overflow => self.lose(GapReason::Overflow),
                Item::PtWrite(value) => {
                    self.undecided = None;
                    self.follower.ptwrite(self.shared, value);
                }
                Item::Marker => {
                    self.markers.pop_front();
                    self.due_legs += 1;
                    if self.undecided.is_none() {
                        self.finish_due_legs();
                    }
                }
                Item::End(reached) => {
                    if let Some(instruction) = reached {
                        self.arrive(instruction.address, instruction.bitness);
                        self.resume(instruction);
                    }
                    self.undecided = None;
                    self.finish_due_legs();
                    return None;
                }
                Item::Error(reached) => return Some(self.fail(reached, GapReason::Mismatch)),
            }
        }
    }

    fn set_time(&mut self, tsc: Option<u64>) {
        self.timer.observe(&Packet::Psb);
        if tsc.is_some_and(|tsc| self.timer.observe(&Packet::Tsc(tsc))) {
            let turn = self.legs[0].turn;
            self.follower.now_ns = self.timer.now_ns().unwrap_or(0).max(turn.time_ns);
            self.follower.has_time = true;
            self.memory.set((self.recording.space(turn.space), self.follower.now_ns));
        }
    }

    /// The instruction after the undecided one is at `next`.
    fn arrive(&mut self, next: u64, bitness: Option<u8>) {
        if let Some(branch) = self.undecided.take().filter(|last| last.class != Class::Plain) {
            let is_taken = next != branch.address.wrapping_add(branch.bytes().len() as u64);
            let decision = match branch.class {
                Class::Conditional => Input::Tnt(Bits(0b10 | u8::from(is_taken))),
                _ if direct_target(&branch).is_some() => Input::Reach(next),
                _ => Input::Tip { address: next, bitness },
            };
            self.follower.feed(self.shared, Input::Reach(branch.address));
            self.follower.feed(self.shared, decision);
        }
        self.finish_due_legs();
    }

    fn resume(&mut self, at: Instruction) {
        self.follower.resume(&mut self.shared.engine.graph, at.address, at.bitness);
        if self.needs.ticks
            && self.follower.is_following()
            && let Some(now_ns) = self.timer.now_ns()
            && self.last_tick_ns.replace(now_ns) != Some(now_ns)
        {
            self.follower.queues().1.push(now_ns);
            self.follower.feed(self.shared, Input::Tick);
        }
    }

    /// The undecided instruction ran, and nothing traced came after it.
    fn disable(&mut self, target: Option<u64>) {
        if let Some(last) = self.undecided.take() {
            self.follower.feed(self.shared, Input::Reach(last.address));
            let after = last.address.wrapping_add(last.bytes().len() as u64);
            let input = match last.class {
                Class::Plain => Input::Reach(after),
                _ => Input::Disable(target.or(direct_target(&last))),
            };
            self.follower.feed(self.shared, input);
        }
        self.follower.suspend(&mut self.shared.engine.graph);
        self.finish_due_legs();
    }

    fn fail(&mut self, reached: Option<Instruction>, otherwise: GapReason) -> GapReason {
        let (space, time_ns) = self.memory.get();
        let missing = reached.and_then(|at| space.code_at(at.address, time_ns).0.err());
        if let Some(at) = reached {
            self.arrive(at.address, at.bitness);
            self.follower.feed(self.shared, Input::Reach(at.address));
        }
        let reason =
            missing.map_or(otherwise, |missing| GapReason::MissingCode(missing.to_string()));
        self.lose(reason.clone());
        reason
    }

    fn lose(&mut self, reason: GapReason) {
        self.disable(None);
        self.follower.lose(&mut self.shared.engine.graph, reason);
    }

    fn finish_due_legs(&mut self) {
        for _ in 0..std::mem::take(&mut self.due_legs) {
            self.finish_leg();
        }
    }

    fn finish_leg(&mut self) {
        if let Some(leg) = self.legs.pop_front() {
            leg.finish(&mut self.follower, self.shared.engine, self.drafts);
        }
        self.begin_leg();
    }

    fn begin_leg(&mut self) {
        let Some(leg) = self.legs.front() else { return };
        leg.begin(&mut self.follower, self.shared.engine, self.timer.now_ns(), self.drafts);
        self.memory.set((self.recording.space(leg.turn.space), self.follower.now_ns));
        self.last_tick_ns = None;
    }
}

/// Where a jump or call leads, if the instruction itself says so.
fn direct_target(branch: &Instruction) -> Option<u64> {
    let bitness = branch.bitness.unwrap_or(64).into();
    let decoded = iced_x86::Decoder::with_ip(bitness, branch.bytes(), branch.address, 0).decode();
    (decoded.is_call_near() || decoded.is_jmp_short_or_near()).then(|| decoded.near_branch_target())
}
