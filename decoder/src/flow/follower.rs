//! Follows one thread through one slice: applies transitions, and keeps track of where the
//! thread rests while nothing is traced.

use super::engine::Engine;
use super::graph::{Boundaries, Entry, Graph, StateId};
use super::hot::Track;
use super::piece::{Event, Gap, GapReason};
use super::returns::Returns;
use super::step::{Cause, StepId, Target};
use super::tokens::{Queue, Token};
use super::walker::{Bits, Cursor, Input, LONGEST_SILENT_WALK, Outcome, StackEffect};
use super::{Block, ExitKind, RunId};
use crate::SpaceId;

/// What the lanes of a worker share.
pub(super) struct Shared<'a, 'r> {
    pub engine: &'a mut Engine<'r>,
    pub boundaries: Boundaries<'a>,
}

/// How a thread was left when it was last followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rest<S = StateId> {
    /// It has not been followed yet.
    Unknown,
    /// In an open block, which goes on if the thread resumes right there.
    Open(S),
    /// Between runs, and will arrive somewhere for this cause.
    Closed(Cause),
    /// In a gap, which has been reported.
    Lost,
}

impl Rest {
    /// The step that ends whatever is open.
    pub fn close(self, graph: &mut Graph<'_>) -> StepId {
        match self {
            Self::Open(state) => graph.interrupt(state),
            _ => StepId::EMPTY,
        }
    }

    /// The steps that lead from here into a new block.
    pub fn leave_for(self, graph: &mut Graph<'_>, entered: StateId) -> [StepId; 2] {
        let cause = match self {
            Self::Open(state) => graph.diversion(state),
            Self::Closed(cause) => cause,
            Self::Unknown | Self::Lost => Cause::Start,
        };
        [self.close(graph), graph.arrive(cause, entered)]
    }
}

/// A piece before it is stitched to the thread's previous one.
///
/// It begins with two empty steps for the stitcher to fill, and as if a block had been entered at
/// `start`. Any other empty step stands where a block was cut short before its first instruction.
pub(super) struct Draft {
    /// Where the flow begins, unless a gap comes first.
    pub start: Option<StateId>,
    pub steps: Vec<StepId>,
    pub events: Vec<(usize, Event)>,
    pub times: Vec<u64>,
    pub end: Rest,
}

pub(super) const HEAD_STEPS: usize = 2;

pub(super) struct Follower {
    pub track: Track,
    /// The thread's own. The addresses that it is given must be translated for that.
    pub space: SpaceId,
    /// The time that picks versions of code.
    pub now_ns: u64,
    /// Whether `now_ns` came from the trace.
    pub has_time: bool,
    /// How long the draft may get.
    pub most_steps: usize,
    /// `None` while the thread is being followed, at the track's cursor.
    rest: Option<Rest>,
    /// Set while the next token waits for a deferred TIP that has not been read.
    is_stalled: bool,
    start: Option<StateId>,
    events: Vec<(usize, Event)>,
    times: Vec<u64>,
}

impl Follower {
    pub fn new(space: SpaceId) -> Self {
        let track = Track {
            cursor: Cursor::at(StateId::NONE),
            tokens: Queue::new(),
            returns: Returns::new(),
            steps: Vec::new(),
            log: Vec::new(),
            has_missed: false,
            silent_steps: 0,
        };
        let (rest, start) = (Some(Rest::Unknown), None);
        let (events, times) = (Vec::new(), Vec::new());
        Self {
            track,
            space,
            now_ns: 0,
            has_time: false,
            most_steps: usize::MAX,
            rest,
            is_stalled: false,
            start,
            events,
            times,
        }
    }

    pub fn is_following(&self) -> bool {
        self.rest.is_none()
    }

    /// Whether it is being followed, and has used all the packets so far.
    pub fn is_between_packets(&self) -> bool {
        self.is_following() && !self.is_stalled
    }

    pub fn is_lost(&self) -> bool {
        self.rest == Some(Rest::Lost)
    }

    /// Why the thread cannot be followed further, if it has made too many steps for its tokens.
    pub fn overrun(&self) -> Option<GapReason> {
        if self.track.silent_steps > LONGEST_SILENT_WALK {
            return Some(GapReason::EndlessLoop);
        }
        (self.track.steps.len() > self.most_steps).then_some(GapReason::TooMuchWork)
    }

    pub fn forget_returns(&mut self) {
        self.track.returns.clear();
    }

    /// Starts a draft, in `steps`' memory. Flow that is being followed goes on in it.
    pub fn begin(&mut self, graph: &mut Graph<'_>, space: SpaceId, mut steps: Vec<StepId>) {
        steps.clear();
        steps.extend([StepId::EMPTY; HEAD_STEPS]);
        self.track.steps = steps;
        if space != self.space {
            let views =
                [std::mem::replace(&mut self.space, space), space].map(|it| graph.view_of(it));
            // The processor compares bare addresses, so a return may match another process's call.
            let Track { returns, cursor, .. } = &mut self.track;
            let states =
                returns.newest().iter_mut().chain(self.rest.is_none().then_some(&mut cursor.state));
            for state in states.filter(|state| **state != StateId::NONE) {
                *state = graph.carry_over(*state, views, self.now_ns);
            }
        }
        if self.is_following() {
            self.track.cursor.state = graph.reenter(self.track.cursor.state, self.now_ns);
            self.start = Some(self.track.cursor.state);
        } else {
            self.rest = Some(Rest::Unknown);
        }
    }

    pub fn finish(&mut self, graph: &mut Graph<'_>) -> Draft {
        self.expect_no_tokens(graph);
        self.settle(graph);
        Draft {
            start: self.start.take(),
            steps: std::mem::take(&mut self.track.steps),
            events: std::mem::take(&mut self.events),
            times: std::mem::take(&mut self.times),
            end: self.rest.unwrap_or(Rest::Open(self.track.cursor.state)),
        }
    }

    /// The trace says that the thread is at this address, and was not followed there.
    pub fn resume(&mut self, graph: &mut Graph<'_>, address: u64, bitness: Option<u8>) {
        let Some(rest) = self.rest else { return };
        let entry = Entry { address, space: graph.view_of(self.space).space(), bitness };
        let state = match rest {
            Rest::Open(open) if graph.address(open) == address => open,
            _ => {
                let state = graph.enter(entry, self.now_ns);
                match rest {
                    Rest::Lost if graph.target(state).code.is_none() => return,
                    Rest::Unknown => self.start = Some(state),
                    _ => self.track.steps.extend(rest.leave_for(graph, state)),
                }
                state
            }
        };
        (self.rest, self.track.cursor) = (None, Cursor::at(state));
    }

    /// The thread was interrupted where it stands.
    pub fn suspend(&mut self, graph: &mut Graph<'_>) {
        self.settle(graph);
        self.rest.get_or_insert(Rest::Open(self.track.cursor.state));
    }

    /// The thread was interrupted where it stands, and what ran next is traced.
    pub fn divert(&mut self, graph: &mut Graph<'_>, address: u64, bitness: Option<u8>) {
        self.suspend(graph);
        if let Some(Rest::Open(state)) = self.rest {
            self.track.steps.push(graph.interrupt(state));
            self.rest = Some(Rest::Closed(graph.diversion(state)));
        }
        self.resume(graph, address, bitness);
    }

    /// Reports a gap, unless the thread is in one already.
    pub fn lose(&mut self, graph: &mut Graph<'_>, reason: GapReason) {
        self.is_stalled = false;
        self.forget_returns();
        self.suspend(graph);
        let at = self.position(graph);
        let rest = self.rest.replace(Rest::Lost).unwrap_or(Rest::Lost);
        if rest != Rest::Lost {
            self.track.steps.extend(matches!(rest, Rest::Open(_)).then(|| rest.close(graph)));
            let gap = Gap { reason, at, time_ns: self.has_time.then_some(self.now_ns) };
            self.events.push((self.track.steps.len(), Event::Gap(gap)));
        }
    }

    /// A packet has come that cannot follow outcomes whose deferred TIP is still due.
    pub fn expect_no_tokens(&mut self, graph: &mut Graph<'_>) {
        if self.is_stalled {
            self.lose(graph, GapReason::Mismatch);
            self.drain(graph);
        }
    }

    /// The queue, and the list that holds a time for each tick put into it.
    pub fn queues(&mut self) -> (&mut Queue, &mut Vec<u64>) {
        (&mut self.track.tokens, &mut self.times)
    }

    /// The thread ran its next PTWRITE.
    pub fn ptwrite(&mut self, shared: &mut Shared<'_, '_>, value: u64) {
        self.feed(shared, Input::PtWrite);
        if self.is_following() {
            let (graph, state) = (&shared.engine.graph, self.track.cursor.state);
            let ahead = graph.state(state).position - 1;
            let at = graph.block(state).instruction(ahead).at;
            self.events.push((self.track.steps.len(), Event::PtWrite { value, at, ahead }));
        }
    }

    /// Whether the thread can get to `address` without a packet. It stays where it is.
    pub fn can_reach(&mut self, shared: &mut Shared<'_, '_>, address: u64) -> bool {
        self.try_out(shared, Input::Reach(address)) == Some(Outcome::Done)
    }

    /// Whether the thread is in a loop of nothing but direct jumps. No packet counts its rounds.
    pub fn is_spinning(&mut self, shared: &mut Shared<'_, '_>) -> bool {
        let block =
            self.is_following().then(|| &shared.engine.graph.place(self.track.cursor.state).block);
        let only_jumps =
            |block: &Block| matches!(block.branches(), [only] if only.kind == ExitKind::Jump);
        block.is_some_and(|block| block.as_deref().is_some_and(only_jumps))
            && self.try_out(shared, Input::Tnt(Bits::TAKEN))
                == Some(Outcome::Failed(GapReason::EndlessLoop))
    }

    /// How an input would end, were it fed.
    fn try_out(&mut self, shared: &mut Shared<'_, '_>, input: Input) -> Option<Outcome> {
        self.settle(&mut shared.engine.graph);
        let mut cursor = self.track.cursor;
        for _ in (0..LONGEST_SILENT_WALK).take_while(|_| self.is_following()) {
            shared.engine.graph.spend(1);
            let transition =
                shared.engine.transition(cursor, input, None, self.now_ns, shared.boundaries);
            match transition.outcome {
                Outcome::Again(_) if shared.engine.graph.allowance > 0 => cursor = transition.next,
                outcome => return Some(outcome),
            }
        }
        None
    }

    /// Whether the next instruction is a VMLAUNCH or a VMRESUME.
    pub fn is_at_vm_entry(&self, graph: &Graph<'_>) -> bool {
        let next = self.position(graph).and_then(|target| target.code);
        let bytes =
            next.and_then(|at| graph.recording.objects()[at.object.0 as usize].code_at(at.address));
        matches!(bytes, Some([0x0f, 0x01, 0xc2 | 0xc3, ..]))
    }

    /// Walks until an input that did not come as a token is used up.
    pub fn feed(&mut self, shared: &mut Shared<'_, '_>, mut input: Input) {
        self.is_stalled = false;
        for _ in 0..LONGEST_SILENT_WALK {
            if self.track.steps.len() > self.most_steps {
                return self.lose(&mut shared.engine.graph, GapReason::TooMuchWork);
            }
            match self.step(shared, input, None) {
                Some(Outcome::Again(rest)) => input = rest,
                _ => return,
            }
        }
        self.lose(&mut shared.engine.graph, GapReason::EndlessLoop);
    }

    /// Does what the hot loop cannot with the queued tokens. Returns whether it has work then.
    pub fn prepare(&mut self, shared: &mut Shared<'_, '_>) -> bool {
        while let Some(&token) = self.track.tokens.pending().first() {
            if let Some(reason) = self.overrun() {
                self.track.silent_steps = 0;
                self.lose(&mut shared.engine.graph, reason);
            }
            if !self.is_following() {
                self.drain(&mut shared.engine.graph);
                continue;
            }
            if self.is_stalled && !self.advance_deferred_tip() {
                return false;
            }
            let has_missed = std::mem::take(&mut self.track.has_missed);
            if !has_missed && shared.engine.may_know(self.track.cursor.state) {
                return true;
            }
            match self.step(shared, shared.engine.graph.targets.input(token), Some(token)) {
                Some(Outcome::Done) => {
                    self.track.tokens.skip(1);
                    self.track.silent_steps = 0;
                }
                Some(Outcome::Again(rest)) => {
                    self.track.tokens.pending()[0] = token.rest(rest);
                    self.track.silent_steps += 1;
                }
                Some(Outcome::NeedsTip) => self.is_stalled = true,
                _ => {}
            }
        }
        self.track.has_missed = false;
        false
    }

    /// Moves the first queued TIP to the front, where the branch that waits for it finds it.
    fn advance_deferred_tip(&mut self) -> bool {
        let pending = self.track.tokens.pending();
        let tip = pending.iter().position(|token| token.is_tip());
        if let Some(tip) = tip {
            pending[..=tip].rotate_right(1);
            (self.is_stalled, self.track.has_missed) = (false, false);
        }
        tip.is_some()
    }

    /// Drops tokens until one gives an address to go on at.
    fn drain(&mut self, graph: &mut Graph<'_>) {
        while !self.is_following()
            && let [token, later @ ..] = self.track.tokens.pending()
        {
            let token = *token;
            if token == Token::TICK {
                let ticks = later.iter().filter(|&&token| token == Token::TICK).count();
                self.times.remove(self.times.len() - 1 - ticks);
            } else {
                self.lose(graph, GapReason::Mismatch);
            }
            self.track.tokens.skip(1);
            if let Input::Tip { address, .. } = graph.targets.input(token) {
                self.resume(graph, address, None);
            }
        }
        self.track.has_missed = false;
    }

    /// Makes one step. Returns its outcome if the thread is still being followed.
    fn step(
        &mut self,
        shared: &mut Shared<'_, '_>,
        input: Input,
        token: Option<Token>,
    ) -> Option<Outcome> {
        if self.track.cursor.state == StateId::NONE {
            self.settle(&mut shared.engine.graph);
        }
        if !self.is_following() {
            return None;
        }
        if self.refresh(&mut shared.engine.graph) && token.is_some() {
            // The table may know the new cursor.
            return Some(Outcome::Again(input));
        }
        let transition = shared.engine.transition(
            self.track.cursor,
            input,
            token,
            self.now_ns,
            shared.boundaries,
        );

        let track = &mut self.track;
        track.steps.extend(Some(transition.step).filter(|&step| step != StepId::EMPTY));
        track.cursor = transition.next;
        match transition.stack {
            StackEffect::None => {}
            StackEffect::Push(state) => track.returns.push(state),
            StackEffect::Pop => _ = track.returns.pop(),
            StackEffect::PopAndGo => track.cursor.state = track.returns.pop(),
        }
        match transition.outcome {
            Outcome::Failed(reason) => self.lose(&mut shared.engine.graph, reason),
            Outcome::Disabled(run) => self.disable(&mut shared.engine.graph, run),
            outcome => return Some(outcome),
        }
        None
    }

    fn disable(&mut self, graph: &mut Graph<'_>, last: Option<RunId>) {
        let cause = match last.map(|run| graph.steps.run(run)) {
            Some(run) if matches!(run.kind, ExitKind::Syscall | ExitKind::Far) => {
                let expected = Target { address: run.end(), code: None };
                Cause::Resume { from: Some((run.last().at, run.kind)), expected }
            }
            Some(run) => Cause::Unfiltered { left_by: run.kind },
            None => {
                self.track.steps.push(graph.interrupt(self.track.cursor.state));
                Cause::Unfiltered { left_by: ExitKind::Interrupted }
            }
        };
        self.rest = Some(Rest::Closed(cause));
    }

    /// Moves to the current version of the code, if the open block's is outdated.
    fn refresh(&mut self, graph: &mut Graph<'_>) -> bool {
        let Cursor { state, returned } = self.track.cursor;
        if graph.place(state).validity.contains(self.now_ns) {
            return false;
        }
        let current = graph.reenter(state, self.now_ns);
        if returned == 0 {
            self.track.steps.extend(Rest::Open(state).leave_for(graph, current));
        }
        self.track.cursor.state = current;
        true
    }

    /// Reports the arrival of a return that no step has reported yet.
    fn settle(&mut self, graph: &mut Graph<'_>) {
        let cursor = &mut self.track.cursor;
        let Some(cause) = graph.returned(std::mem::take(&mut cursor.returned)) else { return };
        if cursor.state == StateId::NONE {
            self.rest = Some(Rest::Closed(Cause::Start));
            self.lose(graph, GapReason::ReturnWithoutCall);
        } else {
            cursor.state = graph.reenter(cursor.state, self.now_ns);
            self.track.steps.push(graph.arrive(cause, cursor.state));
        }
    }

    fn position(&self, graph: &Graph<'_>) -> Option<Target> {
        match self.rest.unwrap_or(Rest::Open(self.track.cursor.state)) {
            Rest::Open(state) if state != StateId::NONE => Some(graph.target(state)),
            _ => None,
        }
    }
}
