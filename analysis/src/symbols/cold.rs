//! Recognises the parts that compilers and BOLT split off functions.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl};

use super::elf::Elf;
use super::table::{Evidence, Origin, PartId, Suspicion, Table, Verdict};
use super::{Role, roles};

/// For the symbol of a split part, the parent's symbol and whether the suffix is `.cold.N`.
pub fn split_name(symbol: &[u8]) -> Option<(&[u8], bool)> {
    let digits = symbol.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    let rest = &symbol[..symbol.len() - digits];
    let strip = |suffix: &str| rest.strip_suffix(suffix.as_bytes()).filter(|it| !it.is_empty());
    if digits == 0 {
        Some((strip(".cold").or_else(|| strip(".warm")).or_else(|| strip(".eh"))?, false))
    } else {
        strip(".cold.").map(|parent| (parent, true)).or_else(|| Some((strip(".__part.")?, false)))
    }
}

/// Settles a suspicion by reading the code of the part and of its likely parent.
pub fn judge(elf: &Elf, table: &Table, suspicion: &Suspicion) -> Verdict {
    let Suspicion { range, parent, evidence } = suspicion;
    if let Some(role) = roles::of_code(elf.bytes_in(range)) {
        return Verdict::Function(role);
    }
    let parent_range = parent.map_or(0..0, |parent| table.piece_at(table.parts[parent].entry).0);
    let arrivals: Vec<_> =
        branches(elf, &parent_range).filter(|(_, target)| range.contains(target)).collect();
    let arrives_by = |flow| arrivals.iter().any(|&(it, _)| it == flow);
    let is_cold = match evidence {
        Evidence::MidFrame => true,
        _ if arrives_by(FlowControl::Call) => false,
        Evidence::NumberedName => true,
        // A plain jump to the first byte may be a tail call. GCC makes no conditional ones.
        Evidence::OutOfOrder => {
            arrives_by(FlowControl::ConditionalBranch)
                || arrivals.iter().any(|&(_, target)| target != range.start)
        }
    };
    if !is_cold {
        Verdict::Function(Role::Plain)
    } else if *evidence == Evidence::MidFrame && arrivals.is_empty() {
        Verdict::Cold { parent: rejoined_function(elf, table, range) }
    } else {
        Verdict::Cold { parent: *parent }
    }
}

/// The function into whose middle the code in `range` jumps.
fn rejoined_function(elf: &Elf, table: &Table, range: &Range<u64>) -> Option<PartId> {
    branches(elf, range).find_map(|(flow, target)| {
        let (_, id) = table.piece_at(target);
        let part = &table.parts[id];
        let leaves = flow != FlowControl::Call && !range.contains(&target);
        (leaves && target != part.entry && !matches!(part.origin, Origin::Unsure)).then_some(id)
    })
}

/// The kinds and targets of the direct branches in `range`.
fn branches<'a>(
    elf: &Elf<'a>,
    range: &Range<u64>,
) -> impl Iterator<Item = (FlowControl, u64)> + 'a {
    let bitness = u32::from(elf.address_size()) * 8;
    Decoder::with_ip(bitness, elf.bytes_in(range), range.start, DecoderOptions::NONE)
        .into_iter()
        .map(|instruction| (instruction.flow_control(), instruction.near_branch_target()))
        .filter(|&(_, target)| target != 0)
}
