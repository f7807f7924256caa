//! Gives each instruction its function, and the functions inlined there.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use ptprof_decoder::{CodeAddress, ObjectId};
use rustc_hash::FxHashMap;

use super::tree::{Label, Tree};
use crate::source::frames_at;
use crate::symbols::{FunctionRef, InlineFrame};
use crate::{Analysis, Profile, ProfileOptions};

/// Code is looked up as it turns up, which reads its compilation units again and again. Once that
/// has taken this long, a pass finds all the code that runs, to look it up at once. This changes
/// only the speed.
const PATIENCE: Duration = Duration::from_millis(250);

/// The frames of every instruction that ran and has debug information.
pub(super) struct AllFrames(Vec<(CodeAddress, Vec<InlineFrame>)>);

impl AllFrames {
    pub fn new(analysis: &Analysis<'_>, profile: &Profile) -> Self {
        let addresses = profile.instructions.iter().map(|instruction| instruction.at);
        let addresses = addresses.filter(|at| analysis.symbols.has_debug_info(at.object));
        Self(addresses.clone().zip(frames_at(analysis.symbols, addresses)).collect())
    }

    fn by_another_pass(analysis: &Analysis<'_>) -> Self {
        let mut other = Analysis::new(analysis.recording, analysis.symbols);
        other.shares_code = true;
        (other.jobs, other.scope.threads) = (analysis.jobs, analysis.scope.threads.clone());
        Self::new(analysis, &other.profile(&ProfileOptions { frames: false, ..Default::default() }))
    }
}

/// A function and those inlined at some instruction of it, outermost first.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Path {
    start: u32,
    end: u32,
}

pub(super) struct Locator<'a, 'r> {
    analysis: &'a Analysis<'r>,
    /// Shared by the workers.
    all: &'a OnceLock<AllFrames>,
    has_all: bool,
    /// On all look-ups but the first.
    spent: Option<Duration>,
    functions: FxHashMap<FunctionRef, Label>,
    labels: Vec<Label>,
    paths: FxHashMap<Vec<Label>, Path>,
    /// Of the instructions with debug information.
    known: FxHashMap<CodeAddress, Path>,
    /// The stretch of a function without any that was asked about last.
    latest: Option<(ObjectId, Range<u64>, Path)>,
}

impl<'a, 'r> Locator<'a, 'r> {
    pub fn new(analysis: &'a Analysis<'r>, all: &'a OnceLock<AllFrames>) -> Self {
        Self {
            analysis,
            all,
            has_all: false,
            spent: None,
            functions: FxHashMap::default(),
            labels: Vec::new(),
            paths: FxHashMap::default(),
            known: FxHashMap::default(),
            latest: None,
        }
    }

    pub fn labels(&self, path: Path) -> &[Label] {
        &self.labels[path.start as usize..path.end as usize]
    }

    pub fn label(&mut self, function: FunctionRef, tree: &mut Tree) -> Label {
        let label = || tree.label(self.analysis.symbols.name(function).name.into(), false);
        *self.functions.entry(function).or_insert_with(label)
    }

    /// Makes [`Self::path_at`] quick for these addresses.
    pub fn look_up(&mut self, addresses: impl Iterator<Item = CodeAddress>, tree: &mut Tree) {
        let (analysis, all) = (self.analysis, self.all);
        if !self.has_all && (all.get().is_some() || self.spent > Some(PATIENCE)) {
            self.has_all = true;
            for (at, frames) in &all.get_or_init(|| AllFrames::by_another_pass(analysis)).0 {
                self.note(*at, frames, tree);
            }
        }
        let addresses = addresses.filter(|at| analysis.symbols.has_debug_info(at.object));
        let mut new: Vec<_> = addresses.filter(|at| !self.known.contains_key(at)).collect();
        if new.is_empty() {
            return;
        }
        new.sort_unstable();
        new.dedup();
        let start = Instant::now();
        for (&at, frames) in new.iter().zip(frames_at(analysis.symbols, new.iter().copied())) {
            self.note(at, &frames, tree);
        }
        self.spent = Some(self.spent.map_or(Duration::ZERO, |spent| spent + start.elapsed()));
    }

    pub fn path_at(&mut self, at: CodeAddress, tree: &mut Tree) -> Path {
        match &self.latest {
            Some((object, range, path)) if *object == at.object && range.contains(&at.address) => {
                *path
            }
            _ if self.analysis.symbols.has_debug_info(at.object) => {
                if !self.known.contains_key(&at) {
                    self.look_up([at].into_iter(), tree);
                }
                self.known[&at]
            }
            _ => {
                let extent = self.analysis.symbols.function_at(at);
                let path = self.path(extent.function, &[], tree);
                self.latest = Some((at.object, extent.range, path));
                path
            }
        }
    }

    fn note(&mut self, at: CodeAddress, frames: &[InlineFrame], tree: &mut Tree) {
        let function = self.analysis.symbols.function_at(at).function;
        let path = self.path(function, frames.get(1..).unwrap_or_default(), tree);
        self.known.insert(at, path);
    }

    fn path(&mut self, function: FunctionRef, inlined: &[InlineFrame], tree: &mut Tree) -> Path {
        let mut labels = vec![self.label(function, tree)];
        labels.extend(inlined.iter().map(|frame| tree.label(frame.function.clone(), true)));
        *self.paths.entry(labels).or_insert_with_key(|labels| {
            let start = self.labels.len() as u32;
            self.labels.extend(labels);
            Path { start, end: self.labels.len() as u32 }
        })
    }
}
