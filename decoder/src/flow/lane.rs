//! A lane reads one stretch of one stream, from a PSB on, and turns its slices into drafts.

use std::collections::VecDeque;

use super::follower::{Follower, Shared};
use super::graph::Graph;
use super::leg::{Drafts, Leg};
use super::piece::GapReason;
use super::reader::{Item, Reader};
use super::rules::{Rules, Status};
use super::tokens::{Timing, Token};
use crate::{ItemBlock, Packet, Recording, Slice, Timer};

/// How much of the trace's time is needed.
#[derive(Clone, Copy)]
pub(super) struct TimeNeeds {
    /// The consumer wants ticks.
    pub ticks: bool,
    /// Some code changes, so the time picks its version.
    pub versions: bool,
}

pub(super) struct Lane<'r> {
    pub follower: Follower,
    recording: &'r Recording,
    reader: Reader<'r>,
    rules: Rules,
    timer: Timer,
    needs: TimeNeeds,
    last_tick_ns: Option<u64>,
    legs: VecDeque<Leg>,
    /// What the PSB+ that is being read says.
    status: Option<Status>,
    /// Set while packet boundaries are unknown, with what to tell each thread that is passed.
    unsynchronised: Option<GapReason>,
}

impl<'r> Lane<'r> {
    /// `slices` must follow each other in one stream. Each comes with its index in the batch.
    pub fn new(
        shared: &mut Shared<'_, 'r>,
        slices: &[(usize, &Slice)],
        needs: TimeNeeds,
        drafts: &mut Drafts,
    ) -> Self {
        let (recording, first) = (shared.engine.graph.recording, slices[0].1);
        let stream = &recording.streams()[first.stream];
        let legs = Leg::plan(stream, slices);
        let reader = Reader::new(recording, stream, first.sync);
        let mut lane = Self {
            follower: Follower::new(legs[0].turn.space),
            recording,
            timer: Timer::new(recording.config(), reader.reference_tsc()),
            reader,
            rules: Rules::default(),
            needs,
            last_tick_ns: None,
            legs,
            status: None,
            unsynchronised: Some(GapReason::NoSynchronisation),
        };
        lane.begin_leg(shared, drafts);
        lane
    }

    /// Reads on until the hot loop has work, and returns true, or until the lane is finished.
    pub fn prepare(&mut self, shared: &mut Shared<'_, 'r>, drafts: &mut Drafts) -> bool {
        while let Some(&Leg { end, .. }) = self.legs.front() {
            if self.follower.prepare(shared) {
                return true;
            }
            if !self.follower.track.tokens.make_room() {
                self.follower.expect_no_tokens(&mut shared.engine.graph);
            } else if let Some(loss) = self.reader.take_loss() {
                self.desynchronise(shared, GapReason::Lost(loss));
            } else if self.reader.bytes_before(end).is_empty() {
                self.finish_leg(shared, drafts);
            } else if self.unsynchronised.is_some() {
                self.synchronise(shared, end);
            } else if !self.read_tokens(&mut shared.engine.graph, end) {
                self.read_packet(shared);
            }
        }
        false
    }

    fn begin_leg(&mut self, shared: &mut Shared<'_, 'r>, drafts: &mut Drafts) {
        let Some(leg) = self.legs.front() else { return };
        self.last_tick_ns = None;
        leg.begin(&mut self.follower, shared.engine, self.timer.now_ns(), drafts);
    }

    fn finish_leg(&mut self, shared: &mut Shared<'_, 'r>, drafts: &mut Drafts) {
        if self.unsynchronised.is_none() {
            Rules::before_cut(&mut self.follower, shared, self.reader.clone());
        }
        if let Some(leg) = self.legs.pop_front() {
            leg.finish(&mut self.follower, shared.engine, drafts);
        }
        self.begin_leg(shared, drafts);
    }

    fn desynchronise(&mut self, shared: &mut Shared<'_, 'r>, reason: GapReason) {
        self.follower.lose(&mut shared.engine.graph, reason.clone());
        self.follower.expect_no_tokens(&mut shared.engine.graph);
        self.unsynchronised = Some(reason);
    }

    fn synchronise(&mut self, shared: &mut Shared<'_, 'r>, end: u64) {
        let (passed, has_psb) = self.reader.skip_to_psb(end);
        if let Some(reason) = &self.unsynchronised
            && passed.iter().any(|&byte| byte != 0)
        {
            self.follower.lose(&mut shared.engine.graph, reason.clone());
        }
        if has_psb {
            self.unsynchronised = None;
        }
    }

    /// Queues a stretch of common packets. Returns whether there were any.
    fn read_tokens(&mut self, graph: &mut Graph<'_>, end: u64) -> bool {
        if !self.follower.is_following()
            || !self.rules.is_plain()
            || self.reader.block != ItemBlock::Closed
        {
            return false;
        }
        let has_versions =
            self.needs.versions && self.recording.space(self.follower.space).has_versions();
        let view = graph.view_of(self.follower.space);
        let Self { follower, reader, rules, timer, needs, last_tick_ns, .. } = self;
        let (tokens, times) = follower.queues();
        let timing = (needs.ticks || needs.versions).then_some(|packet: &Packet| {
            if has_versions {
                // The tokens before this packet must be walked at the earlier time.
                return Timing::Stop;
            }
            let has_moved = timer.observe(packet);
            match (has_moved && needs.ticks).then(|| timer.now_ns()).flatten() {
                Some(now_ns) if last_tick_ns.replace(now_ns) != Some(now_ns) => {
                    times.push(now_ns);
                    Timing::Tick
                }
                _ => Timing::Skip,
            }
        });
        let targets = &mut graph.targets.numbering(view);
        let read = tokens.fill(reader.bytes_before(end), &mut rules.last_ip, targets, timing);
        reader.skip(read);
        read > 0
    }

    /// Tells the follower the time, which may have moved among the tokens that it has walked.
    fn catch_up(&mut self) {
        if let Some(now_ns) = self.timer.now_ns() {
            let turn_ns = self.legs.front().map_or(0, |leg| leg.turn.time_ns);
            (self.follower.now_ns, self.follower.has_time) = (now_ns.max(turn_ns), true);
        }
    }

    fn read_packet(&mut self, shared: &mut Shared<'_, 'r>) {
        self.catch_up();
        let position = self.reader.position();
        let packet = match self.reader.next() {
            Item::Packet(packet) => packet,
            Item::Loss(loss) => return self.desynchronise(shared, GapReason::Lost(loss)),
            Item::Bad | Item::End => {
                return self.desynchronise(shared, GapReason::BadPacket(position));
            }
        };
        match packet {
            Packet::Pad => return,
            Packet::Mtc(_) | Packet::Cyc(_) if !self.needs.ticks && !self.needs.versions => return,
            Packet::Psb => {
                self.status = Status::peek(self.reader.clone());
                Rules::before_psb(&mut self.follower, shared, self.status.as_ref());
                self.rules.after_psb(&mut self.follower, self.status.as_ref());
                self.timer = Timer::new(self.recording.config(), self.reader.reference_tsc());
            }
            _ => {}
        }
        if self.timer.observe(&packet) {
            self.catch_up();
        }
        if matches!(packet, Packet::PsbEnd | Packet::Overflow)
            && let Some(status) = self.status.take()
        {
            self.rules.start(&mut self.follower, shared, &status);
        }
        if !matches!(packet, Packet::Psb) {
            self.rules.apply(&packet, &self.reader, &mut self.follower, shared);
        }

        if self.needs.ticks
            && self.follower.is_following()
            && self.status.is_none()
            && let Some(now_ns) = self.timer.now_ns()
            && self.last_tick_ns.replace(now_ns) != Some(now_ns)
        {
            let (tokens, times) = self.follower.queues();
            tokens.push(Token::TICK);
            times.push(now_ns);
        }
    }
}
