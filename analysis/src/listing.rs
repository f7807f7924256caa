//! All the instructions of a function, whether they ran or not.

use ptprof_decoder::{CodeAddress, ExitKind, ObjectKind};
use rustc_hash::FxHashMap;

use crate::disassembly::Disassembler;
use crate::profile::Instruction;
use crate::symbols::{FunctionRef, InlineFrame};
use crate::{Analysis, Profile};

/// One instruction of a listing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Listed {
    pub at: CodeAddress,
    pub bitness: u8,
    pub executions: u64,
    /// For a conditional branch, how often it jumped.
    pub taken: Option<u64>,
    /// A no-op or trap that never ran, as compilers put between blocks.
    pub is_padding: bool,
}

/// Lists functions.
pub(crate) struct Lister<'a, 'r> {
    analysis: &'a Analysis<'r>,
    profile: &'a Profile,
    disassembler: Disassembler<'a, 'r>,
    /// By function id.
    executed: Vec<Vec<&'a Instruction>>,
}

impl<'a, 'r> Lister<'a, 'r> {
    pub fn new(analysis: &'a Analysis<'r>, profile: &'a Profile) -> Self {
        let mut executed = vec![Vec::new(); profile.functions.len()];
        for instruction in &profile.instructions {
            executed[instruction.function as usize].push(instruction);
        }
        Self { analysis, profile, disassembler: Disassembler::new(analysis), executed }
    }

    /// By address, with the part that holds the entry first. Code that ran is as the trace has
    /// it. The rest is disassembled from the file, in the stretches between.
    pub fn list(&self, function: FunctionRef) -> Vec<Listed> {
        let id = self.profile.function_id(function);
        let executed = id.map_or(&[][..], |id| &self.executed[id as usize]);
        let mut listing: Vec<_> =
            executed.iter().map(|&instruction| of_executed(instruction)).collect();
        let parts = self.analysis.symbols.parts(function);

        // Generated code has no bounds that can be relied on.
        if self.analysis.recording.objects()[function.object.0 as usize].kind == ObjectKind::Elf {
            let mut spans: Vec<_> = executed.iter().map(|it| (it.at.address, it.length)).collect();
            spans.sort_unstable();
            let bitness = self.bitness(function);
            for part in &parts {
                let mut at = CodeAddress { object: function.object, address: part.start };
                let inside = &spans[spans.partition_point(|span| span.0 < part.start)..];
                let inside = inside.iter().take_while(|span| span.0 < part.end);
                for &(next, length) in inside.chain([&(part.end, 0)]) {
                    self.sweep(at, next, bitness, &mut listing);
                    at.address = at.address.max(next.saturating_add(length.into()));
                }
            }
        }
        let part_of = |address| parts.iter().position(|part| part.contains(&address));
        listing.sort_by_cached_key(|it| {
            (part_of(it.at.address) != Some(0), it.at.address, it.at.object)
        });
        listing
    }

    /// That of the first instruction that ran in the function's object.
    fn bitness(&self, function: FunctionRef) -> u8 {
        let instructions = &self.profile.instructions;
        let first = instructions.partition_point(|it| it.at.object < function.object);
        instructions.get(first).map_or(64, |instruction| instruction.bitness)
    }

    fn sweep(&self, mut at: CodeAddress, end: u64, bitness: u8, listing: &mut Vec<Listed>) {
        use iced_x86::{FlowControl, Mnemonic};
        while at.address < end
            && let Some(decoded) = self.disassembler.decode(at, bitness)
            && (at.address + 1..=end).contains(&decoded.next_ip())
        {
            listing.push(Listed {
                at,
                bitness,
                executions: 0,
                taken: (decoded.flow_control() == FlowControl::ConditionalBranch).then_some(0),
                is_padding: matches!(decoded.mnemonic(), Mnemonic::Nop | Mnemonic::Int3),
            });
            at.address = decoded.next_ip();
        }
    }
}

/// How often each line of a listing ran, by the frames that lead to it, so apart for each inlined
/// copy. That is as often as its busiest instruction. The line of a call that was inlined ran as
/// often as control first came to the callee's code.
pub(crate) fn line_counts<'f>(
    code: impl Iterator<Item = (&'f Listed, &'f Vec<InlineFrame>)>,
) -> FxHashMap<&'f [InlineFrame], u64> {
    let mut counts: FxHashMap<&[InlineFrame], u64> = FxHashMap::default();
    for (listed, frames) in code {
        for levels in 1..=frames.len() {
            let count = counts.entry(&frames[..levels]).or_default();
            if levels == frames.len() || *count == 0 {
                *count = listed.executions.max(*count);
            }
        }
    }
    counts
}

fn of_executed(instruction: &Instruction) -> Listed {
    let is_conditional = instruction.branch == Some(ExitKind::Conditional);
    Listed {
        at: instruction.at,
        bitness: instruction.bitness,
        executions: instruction.executions.total(),
        taken: is_conditional.then(|| instruction.taken.total()),
        is_padding: false,
    }
}
