//! The compiler's view of a profile: disjoint basic blocks, and the edges between them.

use std::ops::Range;

use ptprof_decoder::{CodeAddress, ExitKind};

use super::tally::merge_equal;
use super::{BlockProfile, Instruction, Profile};

/// Instructions with one way in and one way out.
#[derive(Clone, Debug)]
pub struct BasicBlock {
    /// Its first instruction.
    pub at: CodeAddress,
    /// The id of its function.
    pub function: u32,
    /// Its part of [`Profile::instructions`].
    pub instructions: Range<usize>,
    /// How often it ran.
    pub executions: u64,
}

/// A way from one basic block to another.
#[derive(Clone, Copy, Debug)]
pub struct BasicEdge {
    /// The id of the one that ran first.
    pub from: u32,
    /// The id of the one that ran next.
    pub to: u32,
    /// The exit taken, or `None` for falling through.
    pub kind: Option<ExitKind>,
    /// How often.
    pub count: u64,
}

/// A basic block on the way through a block.
#[derive(Clone, Copy, Debug)]
pub struct PathStep {
    /// Its id.
    pub basic_block: u32,
    /// How many instructions of the block come before it.
    pub clock_offset: u32,
}

/// The basic blocks of a profile. Ids are indices, in the order of objects and addresses.
#[derive(Debug, Default)]
pub struct ControlFlow {
    /// Basic blocks.
    pub basic_blocks: Vec<BasicBlock>,
    /// Edges, by source and target.
    pub edges: Vec<BasicEdge>,
    paths: Vec<PathStep>,
    /// By block id, where its path starts; then the end of all.
    path_starts: Vec<usize>,
}

impl ControlFlow {
    /// Cuts a profile's blocks at every branch, entered address, function boundary and interruption.
    pub fn new(profile: &Profile) -> Self {
        let mut flow = Self { basic_blocks: cut(profile), path_starts: vec![0], ..Self::default() };
        for block in &profile.blocks {
            flow.add_path(block, profile);
        }
        for transfer in &profile.transfers {
            if let (Some(from), Some(to)) =
                (flow.holding(transfer.from, profile), flow.starting_at(transfer.to))
            {
                flow.edges.push(BasicEdge {
                    from,
                    to,
                    kind: Some(transfer.kind),
                    count: transfer.count.total(),
                });
            }
        }
        let key = |edge: &BasicEdge| (edge.from, edge.to, edge.kind);
        merge_equal(
            &mut flow.edges,
            |a, b| key(a).cmp(&key(b)),
            |sum, edge| sum.count += edge.count,
        );
        flow
    }

    /// The basic blocks that the first `instructions` of a block pass through.
    pub fn path(&self, block: u32, instructions: u32) -> &[PathStep] {
        let path =
            &self.paths[self.path_starts[block as usize]..self.path_starts[block as usize + 1]];
        &path[..path.partition_point(|step| step.clock_offset < instructions)]
    }

    /// The id of the basic block that starts at this address.
    pub fn starting_at(&self, at: CodeAddress) -> Option<u32> {
        self.basic_blocks.binary_search_by_key(&at, |basic| basic.at).ok().map(|id| id as u32)
    }

    /// The id of the basic block that holds the instruction at this address, if that ran.
    pub fn holding(&self, at: CodeAddress, profile: &Profile) -> Option<u32> {
        let id = self.basic_blocks.partition_point(|basic| basic.at <= at).checked_sub(1)?;
        let instructions = &profile.instructions[self.basic_blocks[id].instructions.clone()];
        instructions.iter().rev().any(|instruction| instruction.at == at).then_some(id as u32)
    }

    /// Adds the way to the block's furthest exit, and the edges that fall through along it.
    fn add_path(&mut self, block: &BlockProfile, profile: &Profile) {
        let exits = &profile.exits[block.exits.clone()];
        let mut ends: Vec<_> = exits.iter().map(|exit| (exit.instructions, exit.count)).collect();
        ends.sort_unstable_by(|a, b| b.cmp(a));
        let (mut clock_offset, mut still_running) = (0, block.executions);
        let mut previous: Option<u32> = None;
        while !ends.is_empty() {
            let at = block.block.instruction(clock_offset).at;
            let next = previous.map(|id| id + 1);
            let next = next.filter(|&id| {
                self.basic_blocks.get(id as usize).is_some_and(|basic| basic.at == at)
            });
            let Some(id) = next.or_else(|| self.starting_at(at)) else { break };
            if let Some(from) = previous {
                self.edges.push(BasicEdge { from, to: id, kind: None, count: still_running });
            }
            self.paths.push(PathStep { basic_block: id, clock_offset });
            clock_offset += self.basic_blocks[id as usize].instructions.len() as u32;
            while let Some((_, count)) = ends.pop_if(|end| end.0 <= clock_offset) {
                still_running -= count;
            }
            previous = Some(id);
        }
        self.path_starts.push(self.paths.len());
    }
}

fn cut(profile: &Profile) -> Vec<BasicBlock> {
    let instructions = &profile.instructions;
    let end = |instruction: &Instruction| {
        let address = instruction.at.address.wrapping_add(instruction.length.into());
        CodeAddress { address, ..instruction.at }
    };
    let mut is_first = vec![false; instructions.len()];
    for (index, instruction) in instructions.iter().enumerate() {
        let Some(next) = instructions.get(index + 1) else { break };
        let is_adjacent = end(instruction) == next.at;
        is_first[index + 1] |= !is_adjacent
            || next.is_entered
            || instruction.is_left
            || instruction.branch.is_some()
            || instruction.function != next.function;
        // A jump over a prefix makes two instructions overlap, and flow into the same third.
        if next.at < end(instruction)
            && let Some(successor) = profile.instruction_id(end(instruction))
        {
            is_first[successor] = true;
        }
    }

    let mut basic_blocks: Vec<BasicBlock> = Vec::new();
    for (index, (instruction, is_first)) in instructions.iter().zip(is_first).enumerate() {
        match basic_blocks.last_mut() {
            Some(open) if !is_first => open.instructions.end += 1,
            _ => basic_blocks.push(BasicBlock {
                at: instruction.at,
                function: instruction.function,
                instructions: index..index + 1,
                executions: instruction.executions.total(),
            }),
        }
    }
    basic_blocks
}
