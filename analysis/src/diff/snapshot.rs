//! What a comparison needs of one run, in terms that outlive a rebuild.

use std::collections::BTreeMap;
use std::sync::Arc;

use iced_x86::{ConditionCode, FlowControl};
use ptprof_decoder::{CodeAddress, ExitKind};

use super::chain::Chain;
use crate::disassembly::{Disassembler, direct_target};
use crate::listing::Lister;
use crate::output::{Overview, Place};
use crate::profile::{ControlFlow, FunctionGraph, Instruction};
use crate::source::{frames_at, innermost_inlined, short_line};
use crate::symbols::InlineFrame;
use crate::{Analysis, Profile};

/// How many instructions after a branch are searched for another source line.
const LOOKAHEAD: usize = 4;

/// One run, ready to be compared. It does not need its recording.
pub struct Snapshot {
    pub(super) overview: Overview,
    /// By key.
    pub(super) functions: BTreeMap<Arc<str>, Function>,
    pub(super) branches: Vec<Branch>,
    /// By function id.
    pub(super) chains: Vec<Chain>,
}

#[derive(Default)]
pub(super) struct Function {
    pub name: String,
    pub calls: u64,
    pub own: u64,
    pub inclusive: u64,
    /// How many instructions and conditional branches its code has, whether they ran or not.
    pub shape: (usize, usize),
}

/// A conditional branch that ran.
pub(super) struct Branch {
    pub place: Place,
    /// The key of its function, then the names of those inlined there.
    pub context: Vec<Arc<str>>,
    /// The line in each of those. Empty without DWARF.
    pub lines: Vec<u32>,
    /// From the function's entry.
    pub offset: u64,
    pub condition: ConditionCode,
    /// The number of instructions in its basic block.
    pub block_length: u64,
    /// Falling through, and jumping.
    pub sides: [Side; 2],
    pub chain: usize,
    pub node: usize,
}

pub(super) struct Side {
    pub count: u64,
    /// In the chain, if it ran and lies in the same function.
    pub node: Option<usize>,
    /// The inlined function that it leads to, and how many lines away from the branch. `None`
    /// if it does not leave the branch's line soon.
    pub destination: Option<(Option<Arc<str>>, i64)>,
    pub description: String,
}

impl Branch {
    pub fn executions(&self) -> u64 {
        self.sides[0].count + self.sides[1].count
    }
}

impl Snapshot {
    /// Takes what it needs from a profile with frames.
    pub fn new(analysis: &Analysis<'_>, profile: &Profile) -> Self {
        let mut functions: BTreeMap<Arc<str>, Function> = BTreeMap::new();
        let (lister, mut keys) = (Lister::new(analysis, profile), Vec::new());
        for function in &profile.functions {
            let name = analysis.symbols.name(function.symbol);
            let key: Arc<str> = name.key.into();
            let sum = functions.entry(key.clone()).or_default();
            sum.name = name.name;
            sum.calls += function.calls;
            sum.own += function.own.instructions;
            sum.inclusive += function.inclusive.instructions;
            for listed in lister.list(function.symbol).iter().filter(|it| !it.is_padding) {
                sum.shape = (sum.shape.0 + 1, sum.shape.1 + usize::from(listed.taken.is_some()));
            }
            keys.push(key);
        }
        let flow = ControlFlow::new(profile);
        let graphs = FunctionGraph::of_all(profile, &flow);
        let branches = branches(analysis, profile, &flow, &graphs, &keys);
        let chains =
            graphs.into_iter().map(|graph| Chain::new(graph, profile, &flow, &keys)).collect();
        Self { overview: Overview::new(analysis, profile), functions, branches, chains }
    }
}

/// A branch, with the first few instructions of each side.
struct Fork<'a> {
    basic_block: u32,
    instruction: &'a Instruction,
    condition: ConditionCode,
    sides: [Vec<CodeAddress>; 2],
}

fn forks<'a>(analysis: &Analysis<'_>, profile: &'a Profile, flow: &ControlFlow) -> Vec<Fork<'a>> {
    let disassembler = Disassembler::new(analysis);
    let fork = |basic_block: u32| {
        let last = flow.basic_blocks[basic_block as usize].instructions.end - 1;
        let instruction = &profile.instructions[last];
        instruction.branch.filter(|&kind| kind == ExitKind::Conditional)?;
        let decoded = disassembler.decode(instruction.at, instruction.bitness)?;
        let side = |address| {
            let next = |at: &CodeAddress| {
                let decoded = disassembler.decode(*at, instruction.bitness)?;
                let address = decoded.next_ip();
                (decoded.flow_control() == FlowControl::Next)
                    .then_some(CodeAddress { address, ..*at })
            };
            let first = CodeAddress { address, ..instruction.at };
            std::iter::successors(Some(first), next).take(LOOKAHEAD).collect()
        };
        let sides = [decoded.next_ip(), direct_target(&decoded)?].map(side);
        Some(Fork { basic_block, instruction, condition: decoded.condition_code(), sides })
    };
    (0..flow.basic_blocks.len() as u32).filter_map(fork).collect()
}

fn branches(
    analysis: &Analysis<'_>,
    profile: &Profile,
    flow: &ControlFlow,
    graphs: &[FunctionGraph],
    keys: &[Arc<str>],
) -> Vec<Branch> {
    let (symbols, forks) = (analysis.symbols, forks(analysis, profile, flow));
    let addresses = forks.iter().flat_map(|fork| {
        [&fork.instruction.at].into_iter().chain(fork.sides.iter().flatten()).copied()
    });
    let frames = frames_at(symbols, addresses);
    let mut frames = &frames[..];
    let mut take = |count: usize| frames.split_off(..count).expect("each address has an answer");

    let mut branches = Vec::with_capacity(forks.len());
    for Fork { basic_block, instruction, condition, sides } in &forks {
        let (own, function) = (&take(1)[0], instruction.function as usize);
        let node_of = |id: u32| graphs[function].basic_blocks.binary_search(&id).ok();
        let taken = instruction.taken.total();
        let counts = [instruction.executions.total() - taken, taken];
        let sides = [0, 1].map(|side| {
            let (first, count) = (sides[side][0], counts[side]);
            let lead = take(sides[side].len()).iter().find(|it| !it.is_empty() && *it != own);
            let line = lead.and_then(|frames| frames.last()?.line.as_ref());
            Side {
                count,
                node: flow.starting_at(first).and_then(node_of).filter(|_| count > 0),
                destination: lead.map(|lead| destination(own, lead)),
                description: line.map_or_else(|| symbols.location(first), short_line),
            }
        });
        let inlined = own.iter().skip(1).map(|frame| &frame.function);
        branches.push(Branch {
            place: Place::new(symbols, instruction.at, own),
            context: [&keys[function]].into_iter().chain(inlined).cloned().collect(),
            lines: own.iter().map(line_number).collect(),
            offset: instruction.at.address.wrapping_sub(profile.functions[function].symbol.entry),
            condition: *condition,
            block_length: flow.basic_blocks[*basic_block as usize].instructions.len() as u64,
            sides,
            chain: function,
            node: node_of(*basic_block).expect("a function's graph has all its basic blocks"),
        });
    }
    branches
}

fn line_number(frame: &InlineFrame) -> u32 {
    frame.line.as_ref().map_or(0, |line| line.line)
}

/// Where `to` lies as seen from `from`, at the outermost level at which they differ.
fn destination(from: &[InlineFrame], to: &[InlineFrame]) -> (Option<Arc<str>>, i64) {
    let levels = from.iter().zip(to);
    let mut distances =
        levels.map(|(from, to)| i64::from(line_number(to)) - i64::from(line_number(from)));
    let distance = distances.find(|&distance| distance != 0).unwrap_or(0);
    (innermost_inlined(to), distance)
}
