//! Samples the moves of the hot loop, and finds where frequent keys usually lead.

use std::ops::RangeInclusive;

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::build::{Builder, Joiner};
use super::{Phrase, Phrasing};
use crate::flow::cache::{Key, Table};
use crate::flow::graph::Boundaries;
use crate::flow::hot::{Taken, Track};
use crate::flow::step::Steps;

/// The most keys in a phrase. Steps that use no token could go on for ever.
const LONGEST_PATH: usize = 64;
/// How many occurrences of a key are looked at.
const WITNESSES: usize = 64;

pub(crate) struct Trainer {
    /// Whether phrases save more moves than looking for them costs.
    pub do_phrases_pay: bool,
    /// Stretches of consecutive moves, each ended by [`Key::NONE`].
    sample: Vec<Taken>,
    /// One window of moves in this many is sampled.
    interval: usize,
    /// Since the latest sampled window began.
    moves: usize,
    /// By the index of the phrase.
    lessons: Vec<Lesson>,
    joiner: Joiner,
}

/// What a phrase was made from.
#[derive(Default)]
struct Lesson {
    path: Vec<Key>,
    /// How many keys each cut covers, after a 1 for the move without the phrase.
    lengths: ArrayVec<u8, { Phrase::CUTS + 1 }>,
    /// How many keys it covered in the sample, on average.
    reach: f32,
    /// In how many occurrences.
    evidence: usize,
}

impl Trainer {
    /// How many moves are sampled in a row, over all lanes.
    const WINDOW: usize = 2048;
    /// How many it takes to learn. A fuzzer's inputs are short.
    const SAMPLE: usize = if cfg!(fuzzing) { 32 } else { 1 << 14 };
    /// Sampling thins out while there is little to learn.
    const INTERVALS: RangeInclusive<usize> = 8..=64;
    /// A phrase repays its making after about this many uses.
    const BREAK_EVEN: usize = if cfg!(fuzzing) { 0 } else { 200 };
    /// Fewer occurrences than this say too little about a key.
    const LEAST_EVIDENCE: usize = 8;

    pub fn new(phrasing: Phrasing) -> Option<Self> {
        (phrasing != Phrasing::None).then(|| Self {
            do_phrases_pay: false,
            sample: Vec::new(),
            interval: *Self::INTERVALS.start(),
            moves: 0,
            lessons: vec![Lesson { lengths: [1].into_iter().collect(), ..Lesson::default() }],
            joiner: Joiner::new(phrasing),
        })
    }

    /// Whether the hot loop is to log its moves.
    pub fn is_sampling(&self) -> bool {
        self.moves < Self::WINDOW
    }

    /// The hot loop has made this many more moves, on these tracks.
    pub fn count(&mut self, moves: usize, tracks: &mut [&mut Track]) {
        let was_sampling = self.is_sampling();
        self.moves += moves;
        if was_sampling && !self.is_sampling() {
            tracks.iter_mut().for_each(|track| self.keep(track));
        }
        if self.moves >= self.interval * Self::WINDOW {
            self.moves = 0;
        }
    }

    /// Takes a track's log.
    pub fn keep(&mut self, track: &mut Track) {
        if !track.log.is_empty() {
            self.sample.append(&mut track.log);
            self.sample.push(Taken { key: Key::NONE, phrase: 0, cut: 0 });
        }
    }

    /// Makes and mends phrases, if there is enough to go by. No log may be waiting.
    pub fn learn(&mut self, table: &mut Table, steps: &mut Steps, boundaries: Boundaries<'_>) {
        if self.sample.len() < Self::SAMPLE {
            return;
        }
        // The sample is read through the old lessons, so the new ones wait until the end.
        let (mut learnt, mut saved_moves) = (Vec::new(), 0.0);
        for (starts, evidence) in self.candidates() {
            let Taken { key, phrase, .. } = self.sample[starts[0]];
            let (path, mut support) = self.likeliest_path(&starts);
            let achieved = self.reach(&starts);
            let mut builder = Builder::new(&mut self.joiner, steps, boundaries);
            let fits = builder.follow(&path, table);
            let goes_on = fits < path.len() || fits == LONGEST_PATH;
            support.truncate(if goes_on { builder.shallowest(fits * 2 / 5) } else { fits });
            let (lengths, covered) = choose_cuts(&support);
            let reach = covered as f32 / starts.len() as f32;
            if reach > 1.1 * achieved {
                let phrase = builder.finish(&lengths[1..]);
                saved_moves += evidence as f32 * (1.0 - achieved / reach);
                learnt.push((key, phrase, Lesson { path, lengths, reach, evidence }));
            } else if phrase != 0 {
                let lesson = &mut self.lessons[usize::from(phrase)];
                (lesson.reach, lesson.evidence) = (achieved, evidence);
            }
        }
        self.adapt(saved_moves);
        for (key, phrase, lesson) in learnt {
            if let Some(index) = table.set_phrase(key, phrase) {
                self.lessons.resize_with(self.lessons.len().max(index + 1), Lesson::default);
                self.lessons[index] = lesson;
            }
        }
        self.sample.clear();
    }

    /// Sets the course until the next sample, given what new phrases would have saved in this one.
    fn adapt(&mut self, saved_moves: f32) {
        let keys: usize = self.sample.iter().map(|taken| self.keys_of(taken).len()).sum();
        let moves = self.sample.len() as f32;
        self.do_phrases_pay = keys as f32 > 1.2 * (moves - saved_moves);
        self.interval = match saved_moves > 0.1 * moves {
            // The program has moved on to other work.
            true => *Self::INTERVALS.start(),
            false => (2 * self.interval).min(*Self::INTERVALS.end()),
        };
    }

    /// For each frequent key that could do better, some of its places and how many there are.
    fn candidates(&self) -> Vec<(Vec<usize>, usize)> {
        let least = Self::LEAST_EVIDENCE.max(Self::BREAK_EVEN / self.interval);
        // Each place is linked to the key's previous one.
        let mut latest: FxHashMap<Key, (u32, u32)> = FxHashMap::default();
        latest.reserve(self.sample.len() / 4);
        let link = |(taken, place): (&Taken, u32)| {
            let (last, count) = latest.entry(taken.key).or_default();
            *count += 1;
            std::mem::replace(last, place)
        };
        let previous: Vec<u32> = self.sample.iter().zip(0..).map(link).collect();
        latest.remove(&Key::NONE);

        let frequent = latest.into_values().filter(|&(_, count)| count as usize >= least);
        let candidates = frequent.filter_map(|(last, count)| {
            let (last, count) = (last as usize, count as usize);
            // A short way back is enough, and following the links is slow.
            let stride = count.div_ceil(WITNESSES).min(4);
            let places = std::iter::successors(Some(last), |&place| Some(previous[place] as usize));
            let starts: Vec<_> = places.take(count).step_by(stride).take(WITNESSES).collect();
            let lesson = &self.lessons[usize::from(self.sample[last].phrase)];
            let is_settled = self.reach(&starts) > 0.75 * lesson.reach
                && count.min(4 * WITNESSES) < 4 * lesson.evidence;
            (!is_settled).then_some((starts, count))
        });
        candidates.collect()
    }

    /// The keys that a move stands for.
    fn keys_of<'a>(&'a self, taken: &'a Taken) -> &'a [Key] {
        let lesson = &self.lessons[usize::from(taken.phrase)];
        match taken.cut {
            0 => std::slice::from_ref(&taken.key),
            cut => &lesson.path[..lesson.lengths[usize::from(cut)].into()],
        }
    }

    /// How many keys the moves at these places covered, on average.
    fn reach(&self, starts: &[usize]) -> f32 {
        let keys: usize = starts.iter().map(|&start| self.keys_of(&self.sample[start]).len()).sum();
        keys as f32 / starts.len() as f32
    }

    /// Follows the commonest way from `starts`. Each key comes with how many got as far as it.
    fn likeliest_path(&self, starts: &[usize]) -> (Vec<Key>, Vec<usize>) {
        let continuation =
            |&start: &usize| self.sample[start..].iter().flat_map(|it| self.keys_of(it));
        let mut witnesses: ArrayVec<_, WITNESSES> =
            starts.iter().map(|start| (Key::NONE, continuation(start))).collect();
        let (mut path, mut support) = (Vec::new(), Vec::new());
        while path.len() < LONGEST_PATH {
            for (key, later) in &mut witnesses {
                *key = later.next().copied().unwrap_or(Key::NONE);
            }
            let mut key = witnesses[0].0;
            if witnesses.iter().any(|witness| witness.0 != key) {
                key = commonest(witnesses.iter().map(|witness| witness.0));
                witnesses.retain(|witness| witness.0 == key);
            }
            if key == Key::NONE || witnesses.len() < (starts.len() / 16).max(3) {
                break;
            }
            path.push(key);
            support.push(witnesses.len());
        }
        (path, support)
    }
}

/// The lengths to cut at, from 1 on, and how many keys they would have covered in all.
fn choose_cuts(support: &[usize]) -> (ArrayVec<u8, { Phrase::CUTS + 1 }>, usize) {
    let left_at = |length: usize| support[length - 1] - support.get(length).unwrap_or(&0);
    let mut cuts = vec![(1, 0)];
    cuts.extend((2..=support.len()).map(|length| (length, left_at(length))).filter(|it| it.1 > 0));
    while cuts.len() > Phrase::CUTS + 1 {
        let loss = |&index: &usize| (cuts[index].0 - cuts[index - 1].0) * cuts[index].1;
        let least = (1..cuts.len()).min_by_key(loss).unwrap_or(1);
        cuts[least - 1].1 += cuts.remove(least).1;
    }
    let gain: usize = cuts.iter().map(|(length, count)| (length - 1) * count).sum();
    (cuts.iter().map(|cut| cut.0 as u8).collect(), gain + support.first().unwrap_or(&0))
}

/// The key that most are.
fn commonest(keys: impl Iterator<Item = Key>) -> Key {
    let mut counts: ArrayVec<(Key, u32), WITNESSES> = ArrayVec::new();
    for key in keys {
        match counts.iter_mut().find(|known| known.0 == key) {
            Some(known) => known.1 += 1,
            None => counts.push((key, 1)),
        }
    }
    counts.iter().max_by_key(|known| known.1).map_or(Key::NONE, |known| known.0)
}
