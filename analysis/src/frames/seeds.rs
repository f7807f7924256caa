//! Works out the stack on which each [stretch](super::stretches) begins.
//!
//! A stretch's own returns prove some of its outer frames. For a fiber that is resumed, the rest
//! come from the stacks that were parked, and only as far as those leave no doubt:
//!
//! - If just one thread of a process parks and resumes fibers at some place, the stacks that wait
//!   there are known at each moment. Where exactly one fits the returns, that is the fiber.
//! - Otherwise (goroutines move between threads, and many stop at the same place) each function
//!   gets the caller that it had in every parked stack, if there is such a one.

use std::sync::Arc;

use ptprof_decoder::{Thread, ThreadId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::catalog::FunctionKey;
use super::stack::UNKNOWN_ADDRESS;
use super::stretches::{Beginning, Note, Place, Seed, Stretch};

/// With more different stacks than this parked at once, matching them costs more than it tells.
const MAX_PARKED: usize = 64;
/// A fiber resumes below the frames that switched it out, such as those of Go's scheduler.
const MAX_ABANDONED: usize = 32;
/// How many tail calls are traced back to their call.
const MAX_TAIL_CALLS: usize = 8;

/// Stacks are resumed whole only up to this many frames for each instruction that the thread has
/// run, or a recursion that switches at every level would take quadratic time.
const MAX_FRAMES_PER_INSTRUCTION: u64 = 4;

/// Names a stack, as an index into [`Stacks::nodes`].
type StackId = u32;

/// Stacks that share their outer frames. Equal stacks have equal ids.
#[derive(Default)]
struct Stacks {
    nodes: Vec<(Option<StackId>, Seed)>,
    /// How many frames each has.
    heights: Vec<u32>,
    ids: FxHashMap<(Option<StackId>, Seed), StackId>,
}

impl Stacks {
    fn push_all(
        &mut self,
        below: Option<StackId>,
        seeds: impl Iterator<Item = Seed>,
    ) -> Option<StackId> {
        seeds.fold(below, |below, seed| {
            Some(*self.ids.entry((below, seed)).or_insert_with(|| {
                self.nodes.push((below, seed));
                self.heights.push(below.map_or(0, |below| self.heights[below as usize]) + 1);
                self.nodes.len() as StackId - 1
            }))
        })
    }

    /// Each frame from the top down, with the stack below it.
    fn frames(&self, top: Option<StackId>) -> impl Iterator<Item = (Option<StackId>, Seed)> {
        let node = |id: StackId| self.nodes[id as usize];
        std::iter::successors(top.map(node), move |&(below, _)| below.map(node))
    }

    /// Returns from the top frame: the stack that is left, and the frame of the call.
    fn pop(&self, top: StackId) -> Option<(Option<StackId>, Seed)> {
        self.frames(Some(top)).find(|(_, seed)| !seed.is_tail)
    }

    /// How a parked stack fits a stretch that goes along `path`.
    fn fit(&self, parked: StackId, path: &[Place]) -> Fit {
        let mut frames = self.frames(Some(parked)).take(MAX_ABANDONED);
        let Some((resumed, _)) = frames.find(|(_, seed)| seed.return_address == path[0].address)
        else {
            return Fit::No;
        };
        let Some(resumed) = resumed else { return Fit::Maybe };
        let mut top = resumed;
        for place in &path[1..] {
            match self.pop(top) {
                Some((Some(below), call)) if call.return_address == place.address => top = below,
                // The fiber's first function returns.
                Some((None, call))
                    if call.edge.is_some() && call.return_address == UNKNOWN_ADDRESS =>
                {
                    break;
                }
                Some((_, call)) if call.return_address != UNKNOWN_ADDRESS => return Fit::No,
                _ => return Fit::Maybe,
            }
        }
        Fit::Yes(resumed)
    }
}

enum Fit {
    No,
    /// The path leads beyond the frames that are known.
    Maybe,
    /// It would go on as this stack.
    Yes(StackId),
}

/// The stacks on which stretches begin.
#[derive(Default)]
pub(crate) struct Seeds {
    stacks: Stacks,
    /// For each thread, by the clock at the beginning.
    beginnings: FxHashMap<ThreadId, Vec<(u64, StackId)>>,
    /// The clock up to which each thread has been studied; `None` if nothing more is wanted.
    studied: Option<Vec<u64>>,
}

impl Seeds {
    /// For a pass that is to take notes on all that lies past these clocks, by thread.
    pub fn wanting_notes_from(self, studied: Vec<u64>) -> Self {
        Self { studied: Some(studied), ..self }
    }

    /// For passes that take no notes.
    pub fn settled(self) -> Self {
        Self { studied: None, ..self }
    }

    pub(super) fn is_open_question(&self, thread: ThreadId, clock: u64) -> bool {
        let studied = self.studied.as_ref();
        studied.is_some_and(|studied| studied.get(thread.0 as usize).is_none_or(|&it| clock >= it))
    }

    /// The frames at the beginning of a stretch, from the top down; empty if unknown.
    pub(super) fn stack_at(&self, thread: ThreadId, clock: u64) -> Vec<Seed> {
        let top = self.beginnings.get(&thread).and_then(|beginnings| {
            let index = beginnings.binary_search_by_key(&clock, |&(clock, _)| clock).ok()?;
            Some(beginnings[index].1)
        });
        self.stacks.frames(top).map(|(_, seed)| seed).collect()
    }

    /// Adds what the notes of a pass tell. Those of each thread must be in order.
    pub fn learn(&mut self, mut notes: Vec<Note>, threads: &[Thread]) {
        let pid = |note: &Note| threads[note.0.0 as usize].pid;
        notes.sort_by_key(|note| (pid(note), note.0));
        for process in notes.chunk_by(|a, b| pid(a) == pid(b)) {
            let callers = Callers::new(process.iter().map(|note| &note.2));
            let owners = Owners::new(process);
            let mut deduced = FxHashMap::default();
            for notes in process.chunk_by(|a, b| a.0 == b.0) {
                let (mut pool, mut reopened) = (Some(Vec::new()), 0);
                for &(thread, clock, ref stretch) in notes {
                    let is_own = |address| owners.of(address) == Some(thread);
                    let parked = self.take_parked(&mut pool, stretch, is_own);
                    let height = parked.map_or(0, |it| self.stacks.heights[it as usize].into());
                    let whole = parked
                        .filter(|_| reopened + height <= clock * MAX_FRAMES_PER_INSTRUCTION)
                        .inspect(|_| reopened += height);
                    let first = whole.or_else(|| {
                        *deduced.entry(Arc::as_ptr(stretch)).or_insert_with(|| {
                            self.stacks.push_all(None, callers.deduce(stretch).into_iter().rev())
                        })
                    });
                    self.beginnings.entry(thread).or_default().extend(first.map(|it| (clock, it)));
                    if pool.is_some() && ways_back(stretch).any(is_own) {
                        self.park(&mut pool, parked.or(first), stretch);
                    }
                }
            }
        }
    }

    /// The one parked stack that the stretch can have resumed. If several can, all stay parked.
    fn take_parked(
        &self,
        pool: &mut Pool,
        stretch: &Stretch,
        is_own: impl Fn(u64) -> bool,
    ) -> Option<StackId> {
        let parked = pool.as_mut()?;
        if stretch.beginning == Beginning::Unknown && !parked.is_empty() {
            // A gap has hidden switches.
            *pool = None;
            return None;
        }
        if stretch.beginning != Beginning::Resumed || !is_own(stretch.path[0].address) {
            return None;
        }
        let fits = parked.iter().map(|&(stack, _)| self.stacks.fit(stack, &stretch.path));
        let mut fits = fits.enumerate().filter(|(_, fit)| !matches!(fit, Fit::No));
        let (Some((index, fit)), None) = (fits.next(), fits.next()) else { return None };
        parked[index].1 -= 1;
        parked.retain(|&(_, count)| count != 0);
        if let Fit::Yes(resumed) = fit { Some(resumed) } else { None }
    }

    /// Adds the stack that a stretch leaves behind, which began on `first`.
    fn park(&mut self, pool: &mut Pool, first: Option<StackId>, stretch: &Stretch) {
        let Some(parked) = pool.as_mut() else { return };
        let base = stretch.path[1..].iter().fold(first, |top, _| self.stacks.pop(top?)?.0);
        let new_frames = stretch.parked.iter().copied().skip(usize::from(base.is_some()));
        let Some(stack) = self.stacks.push_all(base, new_frames) else { return };
        match parked.iter_mut().find(|(known, _)| *known == stack) {
            Some((_, count)) => *count += 1,
            None => parked.push((stack, 1)),
        }
        if parked.len() > MAX_PARKED {
            *pool = None;
        }
    }
}

/// The stacks that may be parked, and how many fibers have each. `None` once that is unknown.
type Pool = Option<Vec<(StackId, u64)>>;

/// The addresses at which the stack that a stretch leaves behind may be resumed.
fn ways_back(stretch: &Stretch) -> impl Iterator<Item = u64> {
    stretch.parked.iter().rev().take(MAX_ABANDONED).map(|seed| seed.return_address)
}

/// For each address at which one process resumes fibers, the thread that alone parks and resumes
/// them there, if there is such a one.
struct Owners(FxHashMap<u64, Option<ThreadId>>);

impl Owners {
    fn new(notes: &[Note]) -> Self {
        let mut seen = FxHashSet::default();
        let distinct = notes.iter().filter(|note| seen.insert((note.0, Arc::as_ptr(&note.2))));
        let distinct: Vec<_> = distinct.map(|(thread, _, stretch)| (*thread, stretch)).collect();
        let mut owners = FxHashMap::default();
        let keep = |owner: &mut Option<ThreadId>, thread| *owner = owner.filter(|&it| it == thread);
        for &(thread, stretch) in distinct.iter().filter(|it| it.1.beginning == Beginning::Resumed)
        {
            keep(owners.entry(stretch.path[0].address).or_insert(Some(thread)), thread);
        }
        for &(thread, stretch) in &distinct {
            for address in ways_back(stretch) {
                owners.entry(address).and_modify(|owner| keep(owner, thread));
            }
        }
        // In a gap, a thread that switches may have done so anywhere.
        let (mut switching, mut has_gap) = (FxHashSet::default(), false);
        for (thread, _, stretch) in notes {
            has_gap |= stretch.beginning == Beginning::Unknown && switching.contains(thread);
            switching.extend((!stretch.parked.is_empty()).then_some(*thread));
        }
        if has_gap && switching.len() > 1 {
            owners.clear();
        }
        Self(owners)
    }

    fn of(&self, address: u64) -> Option<ThreadId> {
        *self.0.get(&address)?
    }
}

/// A frame, and the function of the one below unless it is a fiber's first.
type Origin = (Seed, Option<FunctionKey>);

/// How the functions in one process's parked stacks were called.
#[derive(Default)]
struct Callers {
    by_return_address: FxHashMap<(FunctionKey, u64), Seed>,
    /// `None` if the function was jumped to from several places.
    jumpers: FxHashMap<FunctionKey, Option<Origin>>,
    /// `None` if the function had several callers, besides itself.
    sole: FxHashMap<FunctionKey, Option<Origin>>,
}

impl Callers {
    fn new<'s>(stretches: impl Iterator<Item = &'s Arc<Stretch>>) -> Self {
        let mut callers = Callers::default();
        let mut seen = FxHashSet::default();
        for stretch in stretches.filter(|stretch| seen.insert(Arc::as_ptr(stretch))) {
            let below = [None].into_iter().chain(stretch.parked.iter().map(|it| Some(it.function)));
            let origins = stretch.parked.iter().copied().zip(below);
            origins.filter(|(seed, _)| seed.edge.is_some()).for_each(|origin| callers.add(origin));
        }
        callers
    }

    fn add(&mut self, origin @ (seed, below): Origin) {
        if seed.is_tail {
            let known = self.jumpers.entry(seed.function).or_insert(Some(origin));
            *known = known.filter(|&known| known == origin);
        } else {
            self.by_return_address.entry((seed.function, seed.return_address)).or_insert(seed);
        }
        if below != Some(seed.function) {
            let known = self.sole.entry(seed.function).or_insert(Some(origin));
            *known = match *known {
                Some(known) if known == origin => Some(origin),
                // The caller is certain, but not the call site.
                Some((_, caller)) if caller == below => {
                    Some((Seed::outer(seed.function, UNKNOWN_ADDRESS), below))
                }
                _ => None,
            };
        }
    }

    /// The frames at the beginning of a stretch, from the top down.
    fn deduce(&self, stretch: &Stretch) -> Vec<Seed> {
        let mut frames = Vec::new();
        if stretch.beginning == Beginning::Entry {
            return frames;
        }
        let is_resumed = stretch.beginning == Beginning::Resumed;
        let sole = |function| self.sole.get(&function).copied().flatten().filter(|_| is_resumed);
        for pair in stretch.path.windows(2) {
            let (function, return_address) = (pair[0].function, pair[1].address);
            match (
                self.call_returning_to(function, return_address).filter(|_| is_resumed),
                sole(function),
            ) {
                (Some(call), _) => frames.extend(call),
                // What a fiber's first function returns to has not called it.
                (None, Some((first, None))) => return [frames, vec![first]].concat(),
                (None, _) => frames.push(Seed::outer(function, return_address)),
            }
        }
        let mut seen = FxHashSet::default();
        let mut next = stretch.path.last().map(|place| place.function);
        while let Some(function) = next {
            let origin = sole(function).filter(|_| seen.insert(function));
            frames.push(origin.map_or(Seed::outer(function, UNKNOWN_ADDRESS), |(seed, _)| seed));
            next = origin.and_then(|(_, below)| below);
        }
        frames
    }

    /// The frames that a return from `function` to `address` ends, from the top down.
    fn call_returning_to(&self, mut function: FunctionKey, address: u64) -> Option<Vec<Seed>> {
        let mut frames = Vec::new();
        for _ in 0..MAX_TAIL_CALLS {
            if let Some(&call) = self.by_return_address.get(&(function, address)) {
                frames.push(call);
                return Some(frames);
            }
            let (jump, jumper) = (*self.jumpers.get(&function)?)?;
            frames.push(jump);
            function = jumper?;
        }
        None
    }
}
