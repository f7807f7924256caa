//! Lets processes share what the decoder learns about their code, wherever each has loaded it.
//!
//! The pieces that one process has loaded with one bias form a *module*: as a rule, an ELF file.
//! Each distinct module gets a place in one made-up address space, and the addresses in a process's
//! trace are translated into that. Direct branches stay within a module, so they need no help.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::history::{Content, FileView, Source};
use super::images::CodeImages;
use super::space::{Piece, Table};
use super::{ObjectId, SpaceId, Validity};

/// No processor has addresses here.
const STAND_INS: Range<u64> = 1 << 62..1 << 63;
/// A module's own addresses are below this. As much again is left free after each.
const MODULE_SIZE: u64 = 1 << 40;

/// Whether an address belongs to the shared space.
pub(crate) fn is_stand_in(address: u64) -> bool {
    STAND_INS.contains(&address)
}

/// Translates between one space's run-time addresses and their stand-ins.
pub(crate) struct Relocation {
    /// In order, each with what is added to it.
    ranges: Vec<(Range<u64>, u64)>,
}

impl Relocation {
    /// An address without code stays as it is, and has none in the shared space either.
    pub fn stand_in(&self, address: u64) -> u64 {
        let next = self.ranges.get(self.ranges.partition_point(|(it, _)| it.end <= address));
        match next {
            Some((range, shift)) if range.contains(&address) => address.wrapping_add(*shift),
            _ if is_stand_in(address) => address - STAND_INS.start / 2,
            _ => address,
        }
    }

    /// The run-time address of a stand-in, also of one that lies beside its module's code.
    pub fn actual(&self, address: u64) -> u64 {
        let nearest = self
            .ranges
            .iter()
            .filter(|_| is_stand_in(address))
            .min_by_key(|(range, shift)| range.start.wrapping_add(*shift).abs_diff(address));
        nearest.map_or(address, |(_, shift)| address.wrapping_sub(*shift))
    }
}

pub(crate) type Relocations = FxHashMap<SpaceId, Relocation>;

/// The shared space, and the way into it from those that gain by it.
pub(super) struct Sharing {
    pub table: Table,
    pub relocations: Relocations,
}

/// A piece at its module's own addresses: its range, and its file with the address of offset 0.
type Part = (Range<u64>, Option<(ObjectId, u64)>);
type Module = Vec<Part>;

impl Sharing {
    pub fn new(images: &CodeImages, spaces: impl Iterator<Item = SpaceId>) -> Self {
        let mut spaces: Vec<_> = spaces.collect();
        spaces.sort_unstable();
        spaces.dedup();
        if spaces.len() == 1 {
            // It has none to share with, and finding its modules would open every file.
            spaces.clear();
        }

        let mut numbers: FxHashMap<Module, usize> = FxHashMap::default();
        let mut users: Vec<u32> = Vec::new();
        let mut layouts = Vec::new();
        for (space, modules) in spaces.into_iter().filter_map(|it| Some((it, modules(images, it)?)))
        {
            let number = |(bias, module)| {
                let count = numbers.len();
                let number = *numbers.entry(module).or_insert(count);
                users.resize(numbers.len(), 0);
                users[number] += 1;
                (number, bias)
            };
            let mut layout: Vec<(usize, u64)> = modules.into_iter().map(number).collect();
            layout.sort_unstable();
            layouts.push((space, layout));
        }

        let mut modules: Vec<_> = numbers.into_iter().collect();
        modules.sort_unstable_by_key(|(_, number)| *number);
        modules.truncate(((STAND_INS.end - STAND_INS.start) / (2 * MODULE_SIZE)) as usize - 1);
        let base = |number: usize| STAND_INS.start + (number as u64 + 1) * 2 * MODULE_SIZE;
        // A module that is loaded twice could not be translated back.
        layouts.retain(|(_, layout)| {
            layout.is_sorted_by(|a, b| a.0 < b.0)
                && layout.iter().all(|&(number, _)| number < modules.len())
                && layout.iter().any(|&(number, _)| users[number] > 1)
        });

        let relocation = |layout: Vec<(usize, u64)>| {
            let mut ranges = Vec::new();
            for (number, bias) in layout {
                let shift = base(number).wrapping_sub(bias);
                ranges.extend(modules[number].0.iter().map(|(own, _)| (shifted(own, bias), shift)));
            }
            ranges.sort_unstable_by_key(|(range, _)| range.start);
            Relocation { ranges }
        };
        let pieces = modules.iter().flat_map(|(parts, number)| {
            parts.iter().map(|(own, file)| {
                let view = |(object, own): (_, u64)| FileView {
                    object,
                    base: own.wrapping_add(base(*number)),
                };
                let source = Source { file: file.map(view), content: Content::Mapped };
                Piece { range: shifted(own, base(*number)), validity: Validity::ALWAYS, source }
            })
        });
        Self {
            table: Table::new(pieces),
            relocations: layouts.into_iter().map(|(space, it)| (space, relocation(it))).collect(),
        }
    }
}

/// A space's modules, each with its bias, if all its code is mapped once and for all. Generated and
/// patched code may branch straight into other modules.
fn modules(images: &CodeImages, id: SpaceId) -> Option<Vec<(u64, Module)>> {
    let space = images.space(id);
    if space.has_versions() || space.frozen_at_ns.is_some() {
        return None;
    }
    let mut parts = Vec::new();
    for piece @ Piece { range, source, .. } in space.user.pieces() {
        let bias = images.bias_of(piece).map_or(range.start, |(_, bias)| bias);
        let own = shifted(range, bias.wrapping_neg());
        if source.content != Content::Mapped || own.is_empty() || own.end > MODULE_SIZE {
            return None;
        }
        parts.push((
            bias,
            (own, source.file.map(|view| (view.object, view.base.wrapping_sub(bias)))),
        ));
    }
    parts.sort_by_key(|(bias, _)| *bias);
    let modules = parts.chunk_by(|a, b| a.0 == b.0);
    Some(modules.map(|parts| (parts[0].0, parts.iter().map(|it| it.1.clone()).collect())).collect())
}

fn shifted(range: &Range<u64>, shift: u64) -> Range<u64> {
    range.start.wrapping_add(shift)..range.end.wrapping_add(shift)
}
