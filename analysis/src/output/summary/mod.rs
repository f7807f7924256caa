//! The summary: what ran, and where its instructions went.

mod text;

use std::cmp::Reverse;
use std::sync::Arc;

use ptprof_decoder::ExitKind;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{Overview, Place};
use crate::profile::{ControlFlow, FunctionGraph};
use crate::source::frames_at;
use crate::symbols::InlineFrame;
use crate::{Analysis, Profile};

/// How many loops and branches are listed.
const LISTED: usize = 100;

/// A summary. Each list but that of threads begins with what matters most.
#[derive(Debug, Serialize)]
pub struct Summary {
    /// What ran.
    #[serde(flatten)]
    pub overview: Overview,
    /// The threads in scope that ran.
    pub threads: Vec<ThreadCost>,
    /// All functions, by their own instructions.
    pub functions: Vec<FunctionCost>,
    /// All inlined functions, by their own instructions.
    pub inlined_functions: Vec<InlinedCost>,
    /// The loops with the most instructions of their own.
    pub loops: Vec<LoopCost>,
    /// The conditional branches that went their rarer way most often.
    pub branches: Vec<BranchSplit>,
}

/// One thread.
#[derive(Debug, Serialize)]
pub struct ThreadCost {
    /// Its process.
    pub pid: u32,
    /// Its id.
    pub tid: u32,
    /// Its last name.
    pub name: String,
    /// What it executed.
    pub instructions: u64,
}

/// One function.
#[derive(Debug, Serialize)]
pub struct FunctionCost {
    /// Demangled.
    pub name: String,
    /// The path of the file that holds it.
    pub object: String,
    /// How often it was called.
    pub calls: u64,
    /// Its own instructions, with those inlined into it.
    pub self_instructions: u64,
    /// Those, and the instructions of all that it called.
    pub inclusive_instructions: u64,
}

/// All the inlined copies of one function.
#[derive(Debug, Serialize)]
pub struct InlinedCost {
    /// Demangled.
    pub name: Arc<str>,
    /// Without what was inlined into it in turn.
    pub self_instructions: u64,
    /// How many inlined calls of it have instructions of its own that ran.
    pub call_sites: usize,
    /// The one of them that costs most.
    pub hottest_call: InlinedCall,
}

/// Where a function was inlined.
#[derive(Debug, Serialize)]
pub struct InlinedCall {
    /// The caller, which may be inlined itself.
    pub caller: Arc<str>,
    /// The file of the call.
    pub file: Option<Arc<str>>,
    /// Its line.
    pub line: Option<u32>,
}

/// One loop of the machine code, which may do several rounds of the source's in one.
#[derive(Debug, Serialize)]
pub struct LoopCost {
    /// Its head.
    #[serde(flatten)]
    pub place: Place,
    /// Without inner loops and callees.
    pub self_instructions: u64,
    /// How often it was entered.
    pub entries: u64,
    /// How often its head ran.
    pub iterations: u64,
}

/// One conditional branch.
#[derive(Debug, Serialize)]
pub struct BranchSplit {
    /// Where it is.
    #[serde(flatten)]
    pub place: Place,
    /// How often it ran.
    pub executions: u64,
    /// How often it jumped.
    pub taken: u64,
}

impl Summary {
    /// Sums up a profile that has frames.
    pub fn new(analysis: &Analysis<'_>, profile: &Profile) -> Self {
        let frames = frames_at(analysis.symbols, profile.instructions.iter().map(|it| it.at));
        let place =
            |id: usize| Place::new(analysis.symbols, profile.instructions[id].at, &frames[id]);
        Self {
            overview: Overview::new(analysis, profile),
            threads: threads(analysis, profile),
            functions: functions(analysis, profile),
            inlined_functions: inlined_functions(profile, &frames),
            loops: loops(profile, place),
            branches: branches(profile, place),
        }
    }
}

fn threads(analysis: &Analysis<'_>, profile: &Profile) -> Vec<ThreadCost> {
    let threads = analysis.recording.threads().iter().zip(&profile.thread_instructions);
    let threads = threads.filter(|(_, instructions)| **instructions > 0);
    threads
        .map(|(thread, &instructions)| ThreadCost {
            pid: thread.pid,
            tid: thread.tid,
            name: thread.name.clone(),
            instructions,
        })
        .collect()
}

fn functions(analysis: &Analysis<'_>, profile: &Profile) -> Vec<FunctionCost> {
    let functions = profile.functions.iter().filter(|function| function.inclusive.instructions > 0);
    let mut functions: Vec<_> = functions
        .map(|function| {
            let object = &analysis.recording.objects()[function.symbol.object.0 as usize];
            FunctionCost {
                name: analysis.symbols.name(function.symbol).name,
                object: object.path.to_string_lossy().into_owned(),
                calls: function.calls,
                self_instructions: function.own.instructions,
                inclusive_instructions: function.inclusive.instructions,
            }
        })
        .collect();
    functions.sort_by_key(|function| Reverse(function.self_instructions));
    functions
}

fn inlined_functions(profile: &Profile, frames: &[Vec<InlineFrame>]) -> Vec<InlinedCost> {
    let mut by_call: FxHashMap<_, u64> = FxHashMap::default();
    for (instruction, frames) in profile.instructions.iter().zip(frames) {
        if let [.., caller, callee] = &frames[..] {
            let call = (&callee.function, &caller.function, &caller.line);
            *by_call.entry(call).or_default() += instruction.executions.total();
        }
    }
    let mut calls: Vec<_> = by_call.into_iter().collect();
    calls.sort_unstable_by_key(|&(call, cost)| (call.0, Reverse(cost), call));
    let functions = calls.chunk_by(|a, b| a.0.0 == b.0.0).map(|calls| {
        let ((name, caller, line), _) = calls[0];
        let (file, line) = line.clone().map(|line| (line.file, line.line)).unzip();
        InlinedCost {
            name: name.clone(),
            self_instructions: calls.iter().map(|call| call.1).sum(),
            call_sites: calls.len(),
            hottest_call: InlinedCall { caller: caller.clone(), file, line },
        }
    });
    let mut functions: Vec<_> = functions.collect();
    functions.sort_by_key(|function| Reverse(function.self_instructions));
    functions
}

fn loops(profile: &Profile, place: impl Fn(usize) -> Place) -> Vec<LoopCost> {
    let flow = ControlFlow::new(profile);
    let graphs = FunctionGraph::of_all(profile, &flow);
    let mut loops: Vec<_> = graphs.iter().flat_map(|graph| graph.loops(&flow)).collect();
    loops.sort_unstable_by_key(|found| (Reverse(found.instructions), found.head));
    let listed = loops.iter().take(LISTED).map(|found| LoopCost {
        place: place(flow.basic_blocks[found.head as usize].instructions.start),
        self_instructions: found.instructions,
        entries: found.entries,
        iterations: found.iterations,
    });
    listed.collect()
}

fn branches(profile: &Profile, place: impl Fn(usize) -> Place) -> Vec<BranchSplit> {
    let mut branches: Vec<_> = (profile.instructions.iter().enumerate())
        .filter(|(_, instruction)| instruction.branch == Some(ExitKind::Conditional))
        .map(|(id, branch)| (id, branch.executions.total(), branch.taken.total()))
        .filter(|&(_, executions, taken)| 0 < taken && taken < executions)
        .collect();
    branches.sort_unstable_by_key(|&(id, all, taken)| (Reverse(taken.min(all - taken)), id));
    let listed = branches.into_iter().take(LISTED);
    listed
        .map(|(id, executions, taken)| BranchSplit { place: place(id), executions, taken })
        .collect()
}
