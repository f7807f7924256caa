//! Grows a tree of stacks as frames and steps pass.

use std::ops::Range;
use std::sync::OnceLock;

use ptprof_decoder::{CodeAddress, Event, Run, Step, Steps, ThreadId};

use super::locate::{AllFrames, Locator, Path};
use super::tree::{Label, NodeId, Tree};
use crate::frames::{Frame, FrameObserver};
use crate::replay::Observer;
use crate::{Analysis, Cost, ThreadGap};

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
    pub gaps: Vec<ThreadGap>,
    analysis: &'a Analysis<'r>,
    locator: Locator<'a, 'r>,
    thread: ThreadId,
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
    pub fn new(analysis: &'a Analysis<'r>, all: &'a OnceLock<AllFrames>) -> Self {
        Self {
            tree: Tree::default(),
            gaps: Vec::new(),
            analysis,
            locator: Locator::new(analysis, all),
            thread: ThreadId(0),
            parts: Vec::new(),
            runs: Vec::new(),
            run_parts: Vec::new(),
            edges: Vec::new(),
            top: ROOT,
            below: Vec::new(),
            unbilled: 0,
        }
    }

    /// The node of code that runs in the frame of `node`. A stub is another function than that.
    fn locate(&mut self, node: NodeId, path: Path) -> NodeId {
        let labels = self.locator.labels(path);
        let inlined = labels.strip_prefix(&[self.tree.label_of(node)]);
        self.tree.descend(node, inlined.unwrap_or(labels))
    }

    fn learn_runs(&mut self, runs: &[Run]) {
        self.locator.look_up(runs.iter().flat_map(addresses), &mut self.tree);
        for run in runs {
            let first = self.run_parts.len();
            for at in addresses(run) {
                let path = self.locator.path_at(at, &mut self.tree);
                match self.run_parts[first..].last_mut() {
                    Some(part) if part.0 == path => part.1 += 1,
                    _ => self.run_parts.push((path, 1)),
                }
            }
            self.runs.push(first as u32..self.run_parts.len() as u32);
        }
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
        if index >= self.edges.len() {
            self.edges.resize(index + 1, None);
        }
        let (site, callee) = match self.edges[index] {
            Some(known) => (known.site, known.callee),
            None => {
                let site = self.analysis.edge(frame.edge).site;
                let site = site.map(|site| self.locator.path_at(site, &mut self.tree));
                let callee = self.analysis.function(frame.function);
                (site.unwrap_or_default(), self.locator.label(callee, &mut self.tree))
            }
        };
        let (caller, is_nested) = (self.top, frame.is_nested());
        let base = match caller {
            Level { is_nested: true, base, .. } if is_nested => base,
            Level { node, function, .. } => {
                let labels = self.locator.labels(site);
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

fn addresses(run: &Run) -> impl Iterator<Item = CodeAddress> {
    run.block.instructions().take(run.instructions as usize).map(|instruction| instruction.at)
}

impl FrameObserver for Grower<'_, '_> {
    fn switch(&mut self, thread: ThreadId, frames: &[Frame], _: &Cost) {
        self.thread = thread;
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
        if self.runs.len() < steps.runs().len() {
            self.learn_runs(&steps.runs()[self.runs.len()..]);
        }
        let first = self.parts.len();
        for part in step.runs.iter().flat_map(|run| self.runs[run.0 as usize].clone()) {
            let (path, instructions) = self.run_parts[part as usize];
            match self.parts[first..].iter_mut().rev().take(8).find(|known| known.0 == path) {
                Some(known) => known.1 += instructions,
                None => self.parts.push((path, instructions)),
            }
        }
        let (function, instructions) = match self.parts[first..] {
            [(path, instructions)] if self.locator.labels(path).len() == 1 => {
                (self.locator.labels(path)[0], instructions)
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

    fn event(&mut self, event: &Event, clock: &Cost) {
        self.gaps.extend(ThreadGap::of(event, self.thread, clock));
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
