//! Learns which steps usually follow each other, and joins them into phrases.
//!
//! Most of a trace is predictable: a program's uncertainty sits in a few branches. So now and then
//! a stretch of keys is sampled, and each frequent key is given its likeliest continuation. The hot
//! loop checks that against the tokens, so a bad guess costs only time.

use super::ExitKind;
use super::cache::{Key, Move, Phrase, Table};
use super::graph::EndsStep;
use super::hot::Track;
use super::step::{Run, StepId, Steps};
use super::tokens::Token;

pub(super) struct Trainer {
    /// Stretches of consecutive keys, each ended by [`Key::NONE`].
    sample: Vec<Key>,
    /// One full queue in this many is sampled.
    interval: u32,
    countdown: u32,
}

impl Trainer {
    const SAMPLE_KEYS: usize = 1 << 16;
    /// Sampling thins out to this, where its cost no longer shows.
    const LONGEST_INTERVAL: u32 = 64;
    /// A key gets a phrase from at least this many of its occurrences, and at most that many.
    const OCCURRENCES: std::ops::RangeInclusive<usize> = 5..=24;
    /// Steps that use no token could go on for ever.
    const MOST_STEPS: usize = 48;

    pub fn new() -> Self {
        Self { sample: Vec::new(), interval: 3, countdown: 0 }
    }

    /// Perhaps samples what a track is about to replay, and learns once it has seen enough.
    pub fn offer(
        &mut self,
        track: &mut Track,
        table: &mut Table,
        steps: &mut Steps,
        ends_step: EndsStep<'_>,
    ) {
        if !track.tokens.is_fresh() {
            return;
        }
        self.countdown = self.countdown.checked_sub(1).unwrap_or(self.interval - 1);
        if self.countdown > 0 {
            return;
        }
        self.look_ahead(track, table);
        if self.sample.len() >= Self::SAMPLE_KEYS {
            self.learn(table, steps, ends_step);
            self.sample.clear();
            self.interval = (2 * self.interval).min(Self::LONGEST_INTERVAL);
        }
    }

    fn look_ahead(&mut self, track: &mut Track, table: &Table) {
        let mut returns = track.returns.newest().to_vec();
        let mut tokens = &*track.tokens.padded();
        let mut key = Key::new(track.cursor, tokens[0]);
        while let Some(slot) = table.get(key)
            && let Some(&top) = returns.last()
            && self.sample.len() < Self::SAMPLE_KEYS
        {
            self.sample.push(key);
            tokens = &tokens[slot.single.advance.into()..];
            key = slot.single.next_key(tokens[0], top);
            returns.resize(
                returns.len().wrapping_add_signed(slot.single.depth.into()),
                slot.single.push,
            );
        }
        self.sample.push(Key::NONE);
    }

    fn learn(&self, table: &mut Table, steps: &mut Steps, ends_step: EndsStep<'_>) {
        let mut occurrences: Vec<(Key, u32)> = self.sample.iter().copied().zip(0..).collect();
        occurrences.sort_unstable_by_key(|occurrence| occurrence.0);
        for group in occurrences.chunk_by(|a, b| a.0 == b.0) {
            if group.len() < *Self::OCCURRENCES.start() {
                continue;
            }
            let chosen = group.iter().step_by(group.len().div_ceil(*Self::OCCURRENCES.end()));
            let starts = chosen.map(|occurrence| occurrence.1 as usize).collect();
            let Some((mut phrase, parts)) = self.best_phrase(starts, table, steps, ends_step)
            else {
                continue;
            };
            let old = table.get(group[0].0).map_or(0, |slot| slot.phrase as usize);
            let old = &table.phrases()[old];
            if steps.parts(old.whole.step) != parts || old.expected != phrase.expected {
                phrase.whole.step = steps.add_phrase(parts);
                table.set_phrase(group[0].0, phrase);
            }
        }
    }

    /// Follows the majority of the occurrences at `starts`, and cuts where that gains most.
    ///
    /// To the return stack and to frames, a phrase must look like one step: any call in it but
    /// the last returns in it, and nothing follows a return or tail call of its own level. The
    /// last call may take the jump of a PLT stub with it.
    fn best_phrase(
        &self,
        mut starts: Vec<usize>,
        table: &Table,
        steps: &Steps,
        ends_step: EndsStep<'_>,
    ) -> Option<(Phrase, Vec<StepId>)> {
        let all = starts.len();
        let (mut expected, mut parts) = ([Token::END; Phrase::TOKENS], Vec::new());
        let (mut advanced, mut depth) = (0, 0);
        let mut best: Option<(usize, Phrase, usize)> = None;
        let mut is_new_token = false;
        let mut just_pushed = None;
        for length in 0..Self::MOST_STEPS {
            let key = majority(starts.iter().map(|start| self.sample[start + length]));
            starts.retain(|start| self.sample[start + length] == key);
            let Some(slot) = table.get(key) else { break };
            if 3 * starts.len() < all || advanced > Phrase::TOKENS {
                break;
            }
            if is_new_token {
                expected[advanced - 1] = key.token();
            }
            let (last, needed) = (slot.single, (1 << advanced) - 1);
            is_new_token = last.advance > 0;
            advanced += usize::from(last.advance);
            parts.extend(Some(last.step).filter(|&step| step != StepId::IDLE));

            let runs = steps.step(last.step).runs;
            let run = runs.last().map(|&run| steps.run(run));
            let whole = Move { advance: advanced as u8, ..last };
            let whole = match just_pushed.take() {
                Some(push)
                    if runs.len() == 1 && run.is_some_and(|run| is_stub(run) && ends_step(run)) =>
                {
                    Some(Move { push, depth: 1, ..whole })
                }
                _ => (depth == 0).then_some(whole),
            };
            // A miss costs more than the steps that it fails to save, hence the square.
            let gain = starts.len().pow(2) * length;
            if let Some(whole) = whole
                && gain > best.map_or(0, |best| best.0)
                && !parts.is_empty()
            {
                best = Some((gain, Phrase { expected, whole, needed }, parts.len()));
            }
            match run.filter(|_| depth == 0).map(|run| (run.kind, run)) {
                None => {}
                Some((ExitKind::Call | ExitKind::IndirectCall, _)) => {
                    just_pushed = (last.depth == 1).then_some(last.push);
                }
                Some((ExitKind::Conditional | ExitKind::Jump | ExitKind::IndirectJump, run))
                    if !ends_step(run) => {}
                Some(_) => break,
            }
            depth += i32::from(last.depth);
        }
        let (_, phrase, count) = best?;
        parts.truncate(count);
        Some((phrase, parts))
    }
}

/// Whether a run is an indirect jump, after an `endbr64` at most.
fn is_stub(run: &Run) -> bool {
    run.kind == ExitKind::IndirectJump && run.instructions <= 2
}

/// The key that more than half are, if there is one (Boyer and Moore's vote). Otherwise any.
fn majority(keys: impl Iterator<Item = Key>) -> Key {
    let vote = |(leader, lead), key| match lead {
        0 => (key, 1),
        _ if key == leader => (leader, lead + 1),
        _ => (leader, lead - 1),
    };
    keys.fold((Key::NONE, 0_u32), vote).0
}
