//! Expands counts of runs and frames into the lists of a profile.

use std::ops::Range;

use ptprof_decoder::{Block, CodeAddress, ExitKind};

use super::tally::{RunCount, Tally, merge_equal};
use super::{BlockProfile, ByNesting, CallEdge, Calls, Exit, Function, Instruction, Profile};
use crate::frames::{CallKind, Edge};
use crate::symbols::{FunctionRef, Symbols};
use crate::{Analysis, Cost};

pub(super) fn profile(mut tally: Tally, analysis: &Analysis<'_>) -> Profile {
    let by_block = || tally.runs.chunk_by(|a, b| a.cmp_blocks(b).is_eq());
    let (instructions, (mut profile, edges)) = rayon::join(
        || {
            let mut list = Vec::new();
            by_block().for_each(|runs| add_instructions(&mut list, runs));
            merge_equal(&mut list, |a, b| a.at.cmp(&b.at), Instruction::absorb);
            list
        },
        || {
            let mut profile = Profile::default();
            by_block().for_each(|runs| add_block(&mut profile, runs));
            (profile, used_edges(&tally, analysis))
        },
    );
    profile.instructions = instructions;
    for (&at, &time_ns) in &tally.time_ns {
        if let Some(id) = profile.instruction_id(at) {
            profile.instructions[id].time_ns = time_ns;
        }
    }
    profile.call_edge_ids = vec![None; tally.calls_by().count()];
    add_functions(&mut profile, edges, analysis);
    profile.total = profile.functions.iter().map(|function| function.own).sum();

    tally.gaps.sort_by_cached_key(super::ThreadGap::order);
    let Tally { transfers, gaps, thread_instructions, .. } = tally;
    Profile { transfers, gaps, thread_instructions, ..profile }
}

/// `runs` are all those of one block, by rising length.
fn add_block(profile: &mut Profile, runs: &[RunCount]) {
    let (block, id) = (&runs[0].block, profile.blocks.len() as u32);
    let furthest = runs[runs.len() - 1].instructions;
    let exit = |number, kind, instructions: u32, count| Exit {
        block: id,
        number,
        kind,
        at: block.instruction(instructions - 1).at,
        instructions,
        count,
    };
    let first = profile.exits.len();

    let mut completed = runs.iter().filter(|run| run.kind != ExitKind::Interrupted).peekable();
    for (branch, number) in
        block.branches().iter().take_while(|branch| branch.index < furthest).zip(0..)
    {
        let run = completed.next_if(|run| run.instructions == branch.index + 1);
        let count = run.map_or(0, |run| run.count.total());
        profile.exits.push(exit(number, branch.kind, branch.index + 1, count));
    }
    let interrupted = runs.iter().filter(|run| run.kind == ExitKind::Interrupted);
    for (run, number) in interrupted.zip(block.side_exits() + 1..) {
        profile.exits.push(exit(number, run.kind, run.instructions, run.count.total()));
    }

    let executions = runs.iter().map(|run| run.count.total()).sum();
    let exits = first..profile.exits.len();
    profile.blocks.push(BlockProfile { block: block.clone(), function: 0, executions, exits });
}

impl Instruction {
    fn absorb(&mut self, other: &Self) {
        self.executions += other.executions;
        self.taken += other.taken;
        self.is_entered |= other.is_entered;
        self.is_left |= other.is_left;
    }
}

/// Blocks come by rising start and overlap, so most instructions are already there, near the end
/// of the list. The list is sorted but for patched code and instructions that overlap.
fn add_instructions(list: &mut Vec<Instruction>, runs: &[RunCount]) {
    let block: &Block = &runs[0].block;
    let mut executions = ByNesting::default();
    runs.iter().for_each(|run| executions += run.count);
    let mut slot =
        list.iter().rposition(|known| known.at < block.start()).map_or(0, |before| before + 1);
    let (mut runs, mut branches) = (runs.iter().peekable(), block.branches().iter().peekable());
    let mut previous: Option<(usize, CodeAddress)> = None;

    for (instruction, index) in block.instructions().zip(0..) {
        if runs.peek().is_none() {
            break;
        }
        let at = instruction.at;
        let mut new = Instruction {
            at,
            executions,
            taken: ByNesting::default(),
            time_ns: ByNesting::default(),
            function: 0,
            length: instruction.length,
            bitness: block.bitness(),
            branch: branches.next_if(|branch| branch.index == index).map(|branch| branch.kind),
            is_entered: previous.is_none_or(|(_, follows)| follows != at),
            is_left: false,
        };
        if let Some((before, _)) = previous {
            list[before].is_left |= new.is_entered;
        }
        while let Some(run) = runs.next_if(|run| run.instructions == index + 1) {
            executions.0 = [0, 1].map(|nesting| executions.0[nesting] - run.count.0[nesting]);
            new.is_left = true;
            if run.kind != ExitKind::Interrupted {
                new.taken += run.count;
            }
        }
        match list.get_mut(slot) {
            Some(known) if known.at == at => known.absorb(&new),
            _ => {
                slot = list.len();
                list.push(new);
            }
        }
        let follows = CodeAddress { address: at.address.wrapping_add(new.length.into()), ..at };
        previous = Some((slot, follows));
        slot += 1;
    }
}

/// Splits the instructions into the stretches that lie in one part of one function.
fn stretches(
    instructions: &[Instruction],
    symbols: &Symbols<'_>,
) -> Vec<(FunctionRef, Range<usize>)> {
    let (mut stretches, mut start) = (Vec::new(), 0);
    while let Some(first) = instructions.get(start) {
        let extent = symbols.function_at(first.at);
        let is_inside = |next: &&Instruction| {
            next.at.object == first.at.object && next.at.address < extent.range.end
        };
        let end = start + 1 + instructions[start + 1..].iter().take_while(is_inside).count();
        stretches.push((extent.function, start..end));
        start = end;
    }
    stretches
}

/// An edge with its callee, its caller, its calls and its key.
type UsedEdge = (Edge, FunctionRef, Option<FunctionRef>, [ByNesting<Calls>; 2], usize);

/// The edges to list, in order.
fn used_edges(tally: &Tally, analysis: &Analysis<'_>) -> Vec<UsedEdge> {
    let (functions, edges) = (analysis.catalog.functions(), analysis.catalog.edges());
    let mut used: Vec<_> = (tally.calls_by().zip(edges).enumerate())
        .filter(|(key, (calls, _))| {
            calls.iter().any(|calls| calls.total().is_any())
                || tally.uncounted_edges.get(*key) == Some(&true)
        })
        .map(|(key, (calls, edge))| {
            let caller = edge.site.map(|site| analysis.symbols.function_at(site).function);
            (edge, functions[edge.callee.0 as usize], caller, calls, key)
        })
        .collect();
    used.sort_by_cached_key(|(edge, callee, ..)| (edge.site, *callee, edge.kind));
    used
}

fn add_functions(profile: &mut Profile, used: Vec<UsedEdge>, analysis: &Analysis<'_>) {
    let stretches = stretches(&profile.instructions, analysis.symbols);
    let of_edges = used.iter().flat_map(|(_, callee, caller, ..)| caller.iter().chain([callee]));
    let mut symbols: Vec<_> =
        stretches.iter().map(|stretch| &stretch.0).chain(of_edges).copied().collect();
    symbols.sort_unstable();
    symbols.dedup();
    let id_of = |function| symbols.partition_point(|known| *known < function) as u32;
    let (own, inclusive) = (Cost::default(), Cost::default());
    let function = |&symbol| Function { symbol, calls: 0, is_recursive: false, own, inclusive };
    profile.functions = symbols.iter().map(function).collect();
    let keyed = analysis.catalog.functions();
    profile.function_ids = keyed.iter().map(|&function| profile.function_id(function)).collect();

    for (function, range) in stretches {
        let id = id_of(function);
        for instruction in &mut profile.instructions[range] {
            instruction.function = id;
            profile.functions[id as usize].own += instruction.cost(false) + instruction.cost(true);
        }
    }
    let mut instructions = profile.instructions.iter().peekable();
    for block in &mut profile.blocks {
        while instructions.next_if(|instruction| instruction.at < block.block.start()).is_some() {}
        block.function = instructions.peek().map_or(0, |first| first.function);
    }

    for (Edge { site, return_address, kind, .. }, callee, caller, calls, key) in used {
        let callee = id_of(callee);
        let function = &mut profile.functions[callee as usize];
        for by_callee in calls {
            function.calls += if kind == CallKind::Outer { 0 } else { by_callee.total().count };
            function.inclusive += by_callee.get(false).inclusive;
            function.is_recursive |= by_callee.get(true).count > 0;
        }
        if let (Some(site), Some(caller)) = (site, caller) {
            profile.call_edge_ids[key] = Some(profile.call_edges.len() as u32);
            profile.call_edges.push(CallEdge {
                caller: id_of(caller),
                callee,
                kind,
                site,
                return_address,
                calls,
            });
        }
    }
    // Stubs, and code that other functions jump into, run without a frame of their own.
    for function in &mut profile.functions {
        if function.inclusive.instructions < function.own.instructions {
            function.inclusive = function.own;
        }
    }
}
