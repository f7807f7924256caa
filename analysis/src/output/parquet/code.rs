//! The tables that need DWARF: `functions`, `instructions` and `inline_frames`.

use std::io;

use ptprof_decoder::{CodeAddress, ExitKind};

use super::Table;
use super::report::{Report, with_ids};
use crate::disassembly::Disassembler;
use crate::profile::{Function, Instruction};
use crate::source::frames_at;
use crate::symbols::{InlineFrame, SourceLine};

pub fn write(report: &Report<'_, '_>) -> io::Result<()> {
    let sources = Sources::read(report);
    write_functions(report, &sources)?;
    write_instructions(report, &sources)?;
    write_inline_frames(report, &sources)
}

/// The inline frames of every address that a wanted table asks about. Reading DWARF is slow, so
/// all tables share one reading.
struct Sources {
    addresses: Vec<CodeAddress>,
    frames: Vec<Vec<InlineFrame>>,
}

impl Sources {
    fn read(report: &Report<'_, '_>) -> Self {
        let mut addresses = Vec::new();
        if report.wants(Table::Instructions) || report.wants(Table::InlineFrames) {
            let instructions =
                report.profile.instructions.iter().filter(|instruction| has_run(instruction));
            addresses.extend(instructions.map(|instruction| instruction.at));
        }
        if report.wants(Table::Functions) {
            addresses.extend(functions(report).map(|(_, function)| entry(function)));
        }
        addresses.sort();
        addresses.dedup();
        Self { frames: frames_at(report.analysis.symbols, addresses.iter().copied()), addresses }
    }

    /// Looks up addresses that were asked about, in rising order.
    fn cursor<'s>(&'s self) -> impl FnMut(CodeAddress) -> &'s [InlineFrame] {
        let mut index = 0;
        move |at| {
            while self.addresses[index] < at {
                index += 1;
            }
            &self.frames[index]
        }
    }
}

fn has_run(instruction: &Instruction) -> bool {
    instruction.executions.total() > 0
}

fn functions<'a>(report: &'a Report<'_, '_>) -> impl Iterator<Item = (u32, &'a Function)> {
    with_ids(&report.profile.functions).filter(|(id, _)| report.listed(Some(*id)).is_some())
}

fn entry(function: &Function) -> CodeAddress {
    CodeAddress { object: function.symbol.object, address: function.symbol.entry }
}

fn line_of(frame: Option<&InlineFrame>) -> Option<&SourceLine> {
    frame?.line.as_ref()
}

fn write_functions(report: &Report<'_, '_>, sources: &Sources) -> io::Result<()> {
    let mut frames_at = sources.cursor();
    let items =
        || functions(report).map(move |(id, function)| (id, function, frames_at(entry(function))));
    report.write(Table::Functions, items, |group, items| {
        let rows = items.iter().map(|&(id, function, frames)| {
            (id, function, report.analysis.symbols.name(function.symbol), line_of(frames.first()))
        });
        group
            .add(&rows.collect::<Vec<_>>())
            .column("function_id", |(id, ..)| *id)
            .column("object_id", |(_, function, ..)| function.symbol.object)
            .column("name", |(.., name, _)| name.name.as_str())
            .column("symbol", |(.., name, _)| {
                Some(name.symbol.as_str()).filter(|symbol| !symbol.is_empty())
            })
            .column("key", |(.., name, _)| name.key.as_str())
            .column("address", |(_, function, ..)| function.symbol.entry)
            .column("file", |(.., source)| source.map(|source| &*source.file))
            .column("line", |(.., source)| source.map(|source| source.line))
            .column("calls", |(_, function, ..)| function.calls)
            .column("self_instructions", |(_, function, ..)| function.own.instructions)
            .column("inclusive_instructions", |(_, function, ..)| function.inclusive.instructions);
    })
}

fn write_instructions(report: &Report<'_, '_>, sources: &Sources) -> io::Result<()> {
    let mut frames_at = sources.cursor();
    let items = || {
        let instructions = with_ids(&report.control_flow().basic_blocks).flat_map(|(id, basic)| {
            report.profile.instructions[basic.instructions.clone()].iter().map(move |row| (row, id))
        });
        let instructions = instructions.filter(|(row, _)| has_run(row));
        instructions
            .map(move |(row, basic_block)| (row, basic_block, line_of(frames_at(row.at).last())))
    };
    report.write(Table::Instructions, items, |group, rows| {
        let mut disassembler = Disassembler::new(report.analysis);
        group
            .add(rows)
            .column("object_id", |(row, ..)| row.at.object)
            .column("address", |(row, ..)| row.at.address)
            .column("function_id", |(row, ..)| row.function)
            .column("basic_block_id", |(_, basic_block, _)| *basic_block)
            .column("text", |(row, ..)| disassembler.text(row.at, row.bitness))
            .column("file", |(.., source)| source.map(|source| &*source.file))
            .column("line", |(.., source)| source.map(|source| source.line))
            .column("executions", |(row, ..)| row.executions.total())
            .column("taken", |(row, ..)| {
                (row.branch == Some(ExitKind::Conditional)).then(|| row.taken.total())
            });
    })
}

fn write_inline_frames(report: &Report<'_, '_>, sources: &Sources) -> io::Result<()> {
    let mut frames_at = sources.cursor();
    let instructions =
        report.profile.instructions.iter().filter(|instruction| has_run(instruction));
    let items = || instructions.map(move |instruction| (instruction.at, frames_at(instruction.at)));
    report.write(Table::InlineFrames, items, |group, items| {
        let rows = items.iter().flat_map(|(at, frames)| {
            with_ids(frames).map(move |(depth, frame)| (at, depth, frame))
        });
        group
            .add(&rows.collect::<Vec<_>>())
            .column("object_id", |(at, ..)| at.object)
            .column("address", |(at, ..)| at.address)
            .column("depth", |(_, depth, _)| *depth)
            .column("function", |(.., frame)| &*frame.function)
            .column("file", |(.., frame)| frame.line.as_ref().map(|source| &*source.file))
            .column("line", |(.., frame)| frame.line.as_ref().map(|source| source.line));
    })
}
