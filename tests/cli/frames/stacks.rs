//! Checks a recording against the stacks and call counts that its program's source lists.
//! `testdata/programs/frames/mark.h` explains those comments.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use ptprof_analysis::symbols::{SymbolOptions, Symbols};
use ptprof_analysis::{
    Analysis, CallKind, Cost, Frame, FrameObserver, FunctionKey, Needs, Observer,
};
use ptprof_decoder::{OpenOptions, Recording, Step, Steps};

/// What the frames of a recording come to.
#[derive(Debug, Default, PartialEq)]
pub struct Frames {
    /// How often `mark` ran on each stack. Recursion is written `f*3`.
    pub stacks: BTreeMap<String, u64>,
    pub calls: BTreeMap<String, u64>,
    pub deepest: u32,
    /// A sum over every frame's name, depth, start and end.
    digest: u64,
}

/// Gives a function the name that the source lists, or leaves it out of stacks and calls.
type Rename<'a> = &'a (dyn Fn(&str) -> Option<String> + Sync);

struct Collector<'a, 'r> {
    analysis: &'a Analysis<'r>,
    rename: Rename<'a>,
    names: HashMap<FunctionKey, Option<String>>,
    frames: Frames,
}

impl Collector<'_, '_> {
    fn name(&mut self, frame: &Frame) -> &Option<String> {
        self.names.entry(frame.function).or_insert_with(|| {
            let name = self.analysis.symbols.name(self.analysis.function(frame.function)).key;
            Some((self.rename)(&name)?.split('(').next().unwrap().replace(' ', "_"))
        })
    }
}

impl FrameObserver for Collector<'_, '_> {
    fn close(&mut self, frame: &Frame, below: &[Frame], clock: &Cost, has_end: bool) {
        let name = self.name(frame).clone();
        let mut hasher = DefaultHasher::new();
        (&name, frame.depth(), frame.start.instructions, clock.instructions, has_end)
            .hash(&mut hasher);
        self.frames.digest = self.frames.digest.wrapping_add(hasher.finish());
        self.frames.deepest = self.frames.deepest.max(frame.depth());
        if frame.is_resumed() || self.analysis.edge(frame.edge).kind == CallKind::Outer {
            return;
        }
        let Some(name) = name else { return };
        if name == "mark" || name == "main.mark" {
            let visible = below.iter().filter(|frame| frame.is_visible());
            let named: Vec<_> = visible.filter_map(|frame| self.name(frame).clone()).collect();
            let runs = named.chunk_by(|a, b| a == b).map(|run| match run.len() {
                1 => run[0].clone(),
                count => format!("{}*{count}", run[0]),
            });
            let names: Vec<_> = runs.collect();
            let from_main = names.iter().position(|name| name == "main").unwrap_or(0);
            *self.frames.stacks.entry(names[from_main..].join(" ")).or_default() += 1;
        }
        *self.frames.calls.entry(name).or_default() += 1;
    }
}

impl Observer for Collector<'_, '_> {
    type Memo = ();

    fn learn(&mut self, _: &Step<'_>, _: &Steps) {}

    fn step(&mut self, (): &mut (), _: &Frame, _: &Cost) {}
}

/// The frames of a recording, which must be the same however the work is divided.
pub fn frames_of(recording: &Path) -> Frames {
    renamed_frames_of(recording, &|name| Some(name.to_owned()))
}

pub fn renamed_frames_of(recording: &Path, rename: Rename<'_>) -> Frames {
    let recording = Recording::open(recording, &OpenOptions::default()).unwrap();
    let symbols = Symbols::new(&recording, &SymbolOptions { symfs: None, debuginfod: None });
    let replay = |jobs: usize, needs: Needs| {
        let mut analysis = Analysis::new(&recording, &symbols);
        (analysis.jobs, analysis.shares_code) = (jobs.try_into().unwrap(), jobs > 1);
        let collect = || Collector {
            analysis: &analysis,
            rename,
            names: HashMap::new(),
            frames: Frames::default(),
        };
        let mut sum = Frames::default();
        for Collector { frames, .. } in analysis.replay_whole(&needs, collect) {
            frames
                .stacks
                .into_iter()
                .for_each(|(key, count)| *sum.stacks.entry(key).or_default() += count);
            frames
                .calls
                .into_iter()
                .for_each(|(key, count)| *sum.calls.entry(key).or_default() += count);
            sum.deepest = sum.deepest.max(frames.deepest);
            sum.digest = sum.digest.wrapping_add(frames.digest);
        }
        sum
    };
    let alone = replay(1, Needs::default());
    assert_eq!(alone, replay(3, Needs { batch_bytes: 0, time: true, ..Needs::default() }));
    alone
}

impl Frames {
    /// Asserts that the stacks and calls are those that `source` lists.
    pub fn check(&self, source: &Path, context: &str) {
        let text = std::fs::read_to_string(source).unwrap();
        let listed = |prefix: &'static str| {
            let lines =
                text.lines().filter_map(move |line| line.strip_prefix(prefix)?.split_once(' '));
            lines.map(|(count, rest)| (rest, count.parse::<u64>().unwrap()))
        };
        let mut found = BTreeMap::new();
        for (stack, count) in &self.stacks {
            let pattern = listed("// stack: ").find(|(pattern, _)| matches(pattern, stack));
            *found.entry(pattern.map_or(stack.as_str(), |listed| listed.0)).or_default() += count;
        }
        assert_eq!(found, listed("// stack: ").collect(), "{context}");
        for (function, count) in listed("// calls: ") {
            assert_eq!(self.calls.get(function), Some(&count), "{function} in {context}");
        }
    }
}

fn matches(pattern: &str, stack: &str) -> bool {
    fn rest_matches(pattern: &[&str], stack: &[&str]) -> bool {
        match pattern.split_first() {
            None => stack.is_empty(),
            Some((&"...", rest)) => {
                (0..=stack.len()).any(|skip| rest_matches(rest, &stack[skip..]))
            }
            Some((name, rest)) => stack.first() == Some(name) && rest_matches(rest, &stack[1..]),
        }
    }
    rest_matches(&Vec::from_iter(pattern.split(' ')), &Vec::from_iter(stack.split(' ')))
}
