//! Grows a tree of stacks as frames and steps pass.

use std::ops::Range;
use std::sync::Arc;

use ptprof_decoder::{CodeAddress, Run, Step, Steps, ThreadId};
use rustc_hash::FxHashMap;

use super::tree::{Label, NodeId, Tree};
use crate::frames::{Frame, FrameObserver};
use crate::replay::Observer;
use crate::source::frames_at;
use crate::symbols::FunctionRef;
use crate::{Analysis, Cost, Profile};

/// A function, and those inlined at one of its instructions, outermost first.
type Chain = (FunctionRef, Vec<Arc<str>>);

/// The chain of every instruction that ran.
pub(super) struct Inlining {
    chains: Vec<Chain>,
    /// Where each stretch of instructions with one chain begins.
    stretches: Vec<(CodeAddress, u32)>,
}

impl Inlining {
    pub fn new(analysis: &Analysis<'_>, profile: &Profile) -> Self {
        let (mut chains, mut stretches) = (Vec::<Chain>::new(), Vec::<(_, u32)>::new());
        let mut ids = FxHashMap::default();
        let frames = frames_at(analysis.symbols, profile.instructions.iter().map(|it| it.at));
        for (instruction, frames) in profile.instructions.iter().zip(frames) {
            let inlined = frames.into_iter().skip(1).map(|frame| frame.function).collect();
            let chain = (profile.functions[instruction.function as usize].symbol, inlined);
            if stretches.last().is_none_or(|last| chains[last.1 as usize] != chain) {
                let id = *ids.entry(chain).or_insert_with_key(|chain| {
                    chains.push(chain.clone());
                    chains.len() as u32 - 1
                });
                stretches.push((instruction.at, id));
            }
        }
        Self { chains, stretches }
    }

    /// The chain at an address that ran, and the addresses that share it.
    fn at(&self, at: CodeAddress) -> Option<(u32, Range<CodeAddress>)> {
        let next = self.stretches.partition_point(|stretch| stretch.0 <= at);
        let (start, chain) = self.stretches[next.checked_sub(1)?];
        let end =
            self.stretches.get(next).map_or(CodeAddress { address: u64::MAX, ..at }, |it| it.0);
        Some((chain, start..end))
    }
}

/// A chain as labels: a part of [`Grower::labels`], with the function first.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Path {
    start: u32,
    end: u32,
}

/// A frame's place in the tree.
#[derive(Clone, Copy)]
struct Level {
    node: NodeId,
    /// Where a further recursive call attaches: before the first of the nested frames in a row.
    base: NodeId,
    function: Label,
    is_nested: bool,
}

impl Level {
    /// All that the level of a callee depends on, but for the edge.
    #[inline(always)]
    fn key_for(&self, is_nested: bool) -> (NodeId, [bool; 2]) {
        let node = if is_nested && self.is_nested { self.base } else { self.node };
        (node, [self.is_nested, is_nested])
    }
}

#[derive(Clone, Copy)]
struct EdgeMemo {
    site: Path,
    callee: Label,
    /// What the callee's level depended on last time, and what came of it.
    latest: (NodeId, [bool; 2]),
    level: Level,
}

/// What a step costs.
pub(super) struct StepMemo {
    /// If all of it is one function's own code, that function. Most steps are so.
    function: Label,
    instructions: u32,
    /// Otherwise it is counted here for as long as it comes in one stack.
    node: NodeId,
    count: u32,
    /// Its part of [`Grower::parts`].
    parts: Range<u32>,
}

const ROOT: Level =
    Level { node: NodeId::ROOT, base: NodeId::ROOT, function: Label::NONE, is_nested: false };

pub(super) struct Grower<'a, 'r> {
    pub tree: Tree,
    analysis: &'a Analysis<'r>,
    inlining: &'a Inlining,
    functions: FxHashMap<FunctionRef, Label>,
    labels: Vec<Label>,
    /// By chain; empty until it is needed.
    paths: Vec<Path>,
    /// Instructions, by where they lie.
    parts: Vec<(Path, u32)>,
    /// By run id, its part of `run_parts`.
    runs: Vec<Range<u32>>,
    run_parts: Vec<(Path, u32)>,
    /// By edge key.
    edges: Vec<Option<EdgeMemo>>,
    top: Level,
    /// The levels below the top, each with what it has cost that the tree has yet to be told.
    below: Vec<(Level, u64)>,
    unbilled: u64,
}

impl<'a, 'r> Grower<'a, 'r> {
    pub fn new(analysis: &'a Analysis<'r>, inlining: &'a Inlining) -> Self {
        Self {
            tree: Tree::default(),
            analysis,
            inlining,
            functions: FxHashMap::default(),
            labels: Vec::new(),
            paths: vec![Path::default(); inlining.chains.len()],
            parts: Vec::new(),
            runs: Vec::new(),
            run_parts: Vec::new(),
            edges: Vec::new(),
            top: ROOT,
            below: Vec::new(),
            unbilled: 0,
        }
    }

    fn label(&mut self, function: FunctionRef) -> Label {
        let label = || self.tree.label(self.analysis.symbols.name(function).name.into(), false);
        *self.functions.entry(function).or_insert_with(label)
    }

    fn path(&mut self, chain: u32) -> Path {
        if self.paths[chain as usize] == Path::default() {
            let (function, inlined) = &self.inlining.chains[chain as usize];
            let (start, function) = (self.labels.len() as u32, self.label(*function));
            self.labels.push(function);
            self.labels.extend(inlined.iter().map(|name| self.tree.label(name.clone(), true)));
            self.paths[chain as usize] = Path { start, end: self.labels.len() as u32 };
        }
        self.paths[chain as usize]
    }

    /// The node of code that runs in the frame of `node`. A stub is another function than that.
    fn locate(&mut self, node: NodeId, path: Path) -> NodeId {
        let labels = &self.labels[path.start as usize..path.end as usize];
        let inlined = labels.strip_prefix(&[self.tree.label_of(node)]);
        self.tree.descend(node, inlined.unwrap_or(labels))
    }

    fn learn_run(&mut self, run: &Run) {
        let first = self.run_parts.len();
        let mut stretch: Option<Range<CodeAddress>> = None;
        for instruction in run.block.instructions().take(run.instructions as usize) {
            if !stretch.as_ref().is_some_and(|stretch| stretch.contains(&instruction.at)) {
                // Only code outside the scope is unknown, and its steps are never made.
                let Some((chain, addresses)) = self.inlining.at(instruction.at) else { continue };
                let path = self.path(chain);
                self.run_parts.push((path, 0));
                stretch = Some(addresses);
            }
            self.run_parts.last_mut().expect("a stretch has begun").1 += 1;
        }
        self.runs.push(first as u32..self.run_parts.len() as u32);
    }

    /// Tells the tree of a step's count.
    fn bill(&mut self, memo: &mut StepMemo) {
        let count = u64::from(std::mem::take(&mut memo.count));
        for part in memo.parts.clone().filter(|_| count > 0) {
            let (path, instructions) = self.parts[part as usize];
            let node = self.locate(memo.node, path);
            self.tree.charge(node, count * u64::from(instructions));
        }
    }

    #[inline(never)]
    fn enter(&mut self, frame: &Frame) -> Level {
        let index = frame.edge.0 as usize;
        self.edges.resize(self.edges.len().max(index + 1), None);
        let (site, callee) = match self.edges[index] {
            Some(known) => (known.site, known.callee),
            None => {
                let site = self.analysis.edge(frame.edge).site;
                // The call that leads into `--within` lies outside it.
                let ran = site.and_then(|site| self.inlining.at(site));
                let site = ran.map_or(Path::default(), |(chain, _)| self.path(chain));
                (site, self.label(self.analysis.function(frame.function)))
            }
        };
        let (caller, is_nested) = (self.top, frame.is_nested());
        let base = match caller {
            Level { is_nested: true, base, .. } if is_nested => base,
            Level { node, function, .. } => {
                let labels = &self.labels[site.start as usize..site.end as usize];
                self.tree.descend(node, labels.strip_prefix(&[function]).unwrap_or_default())
            }
        };
        let is_direct_recursion = is_nested && self.tree.label_of(base) == callee;
        let node = if is_direct_recursion { base } else { self.tree.child(base, callee) };
        let level = Level { node, base, function: callee, is_nested };
        let latest = caller.key_for(is_nested);
        self.edges[index] = Some(EdgeMemo { site, callee, latest, level });
        level
    }

    #[inline(always)]
    fn pop(&mut self) {
        self.tree.charge(self.top.node, self.unbilled);
        (self.top, self.unbilled) = self.below.pop().unwrap_or((ROOT, 0));
    }
}

impl FrameObserver for Grower<'_, '_> {
    fn switch(&mut self, _: ThreadId, frames: &[Frame], _: &Cost) {
        frames.iter().filter(|frame| frame.is_visible()).for_each(|frame| self.open(frame));
    }

    #[inline(always)]
    fn open(&mut self, frame: &Frame) {
        let key = self.top.key_for(frame.is_nested());
        let level = match self.edges.get(frame.edge.0 as usize) {
            Some(Some(known)) if known.latest == key => known.level,
            _ => self.enter(frame),
        };
        self.below
            .push((std::mem::replace(&mut self.top, level), std::mem::take(&mut self.unbilled)));
    }

    #[inline(always)]
    fn close(&mut self, _: &Frame, _: &[Frame], _: &Cost, _: bool) {
        self.pop();
    }
}

impl Observer for Grower<'_, '_> {
    type Memo = StepMemo;

    fn learn(&mut self, step: &Step<'_>, steps: &Steps) -> StepMemo {
        steps.runs()[self.runs.len()..].iter().for_each(|run| self.learn_run(run));
        let first = self.parts.len();
        for part in step.runs.iter().flat_map(|run| self.runs[run.0 as usize].clone()) {
            let (path, instructions) = self.run_parts[part as usize];
            match self.parts[first..].iter_mut().rev().take(8).find(|known| known.0 == path) {
                Some(known) => known.1 += instructions,
                None => self.parts.push((path, instructions)),
            }
        }
        let (function, instructions) = match self.parts[first..] {
            [(path, instructions)] if path.end == path.start + 1 => {
                (self.labels[path.start as usize], instructions)
            }
            _ => (Label::NONE, 0),
        };
        let parts = first as u32..self.parts.len() as u32;
        StepMemo { function, instructions, node: NodeId::NONE, count: 0, parts }
    }

    #[inline(always)]
    fn step(&mut self, memo: &mut StepMemo, _: &Frame, _: &Cost) {
        if memo.function == self.top.function && memo.instructions != 0 {
            self.unbilled += u64::from(memo.instructions);
            return;
        }
        if memo.node != self.top.node || memo.count == u32::MAX {
            self.bill(memo);
            memo.node = self.top.node;
        }
        memo.count += 1;
    }

    fn end_piece(&mut self, _: &Cost, _: bool) {
        while !self.below.is_empty() {
            self.pop();
        }
    }

    fn retire(&mut self, memos: &mut dyn Iterator<Item = StepMemo>, _: &Steps) {
        memos.for_each(|mut memo| self.bill(&mut memo));
        self.parts.clear();
        self.runs.clear();
        self.run_parts.clear();
    }
}
