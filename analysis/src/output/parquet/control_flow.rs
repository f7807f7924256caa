//! The tables of counted control flow: `basic_blocks`, `edges`, `blocks`, `exits`, `exit_paths`
//! and `call_edges`. What the profile holds only to keep ids stable gets no row.

use std::io;

use ptprof_decoder::ExitKind;

use super::Table;
use super::report::{Report, with_ids};
use crate::profile::{BlockProfile, Exit};

pub fn write(report: &Report<'_, '_>) -> io::Result<()> {
    write_basic_blocks(report)?;
    write_blocks(report)?;
    write_call_edges(report)
}

fn write_basic_blocks(report: &Report<'_, '_>) -> io::Result<()> {
    let basic_blocks =
        || with_ids(&report.control_flow().basic_blocks).filter(|(_, basic)| basic.executions > 0);
    report.write(Table::BasicBlocks, basic_blocks, |group, rows| {
        group
            .add(rows)
            .column("basic_block_id", |(id, _)| *id)
            .column("function_id", |(_, basic)| basic.function)
            .column("address", |(_, basic)| basic.at.address)
            .column("location", |(_, basic)| report.analysis.symbols.location(basic.at))
            .column("instructions", |(_, basic)| basic.instructions.len() as u64)
            .column("executions", |(_, basic)| basic.executions)
            .column("object_id", |(_, basic)| basic.at.object);
    })?;

    let edges = || {
        let flow = report.control_flow();
        let has_run = |id: u32| flow.basic_blocks[id as usize].executions > 0;
        flow.edges
            .iter()
            .filter(move |edge| edge.count > 0 && has_run(edge.from) && has_run(edge.to))
    };
    report.write(Table::Edges, edges, |group, rows| {
        group
            .add(rows)
            .column("from_id", |edge| edge.from)
            .column("to_id", |edge| edge.to)
            .column("kind", |edge| edge.kind.map_or("fallthrough", ExitKind::name))
            .column("count", |edge| edge.count);
    })
}

fn write_blocks(report: &Report<'_, '_>) -> io::Result<()> {
    let (profile, symbols) = (report.profile, report.analysis.symbols);
    let blocks = || with_ids(&profile.blocks).filter(|(_, block)| block.executions > 0);
    report.write(Table::Blocks, blocks, |group, rows| {
        group
            .add(rows)
            .column("block_id", |(id, _)| *id)
            .column("function_id", |(_, row)| row.function)
            .column("address", |(_, row)| row.block.start().address)
            .column("location", |(_, row)| symbols.location(row.block.start()))
            .column("executions", |(_, row)| row.executions)
            .column("object_id", |(_, row)| row.block.start().object);
    })?;

    let exits = || profile.blocks.iter().flat_map(|block| reached_exits(block, &profile.exits));
    report.write(Table::Exits, exits, |group, rows| {
        group
            .add(rows)
            .column("block_id", |exit| exit.block)
            .column("exit", |exit| exit.number)
            .column("is_side_exit", |exit| exit.kind == ExitKind::Conditional)
            .column("kind", |exit| exit.kind.name())
            .column("address", |exit| exit.at.address)
            .column("location", |exit| symbols.location(exit.at))
            .column("instructions", |exit| u64::from(exit.instructions))
            .column("count", |exit| exit.count);
    })?;

    // Paths to exits that were never taken would grow with the square of a block's length.
    let taken = || profile.exits.iter().filter(|exit| exit.count > 0);
    report.write(Table::ExitPaths, taken, |group, exits| {
        let paths = exits.iter().flat_map(|exit| {
            let path = report.control_flow().path(exit.block, exit.instructions);
            path.iter().map(move |step| (exit, step))
        });
        group
            .add(&paths.collect::<Vec<_>>())
            .column("block_id", |(exit, _)| exit.block)
            .column("exit", |(exit, _)| exit.number)
            .column("basic_block_id", |(_, step)| step.basic_block)
            .column("clock_offset", |(_, step)| u64::from(step.clock_offset));
    })
}

/// The exits that a run in the scope took, and the side exits that one passed.
fn reached_exits<'p>(
    block: &BlockProfile,
    exits: &'p [Exit],
) -> impl Iterator<Item = &'p Exit> + use<'p> {
    let exits = &exits[block.exits.clone()];
    let furthest = exits.iter().filter(|exit| exit.count > 0).map(|exit| exit.instructions).max();
    let is_passed = move |exit: &Exit| {
        exit.kind == ExitKind::Conditional && Some(exit.instructions) <= furthest
    };
    exits.iter().filter(move |exit| exit.count > 0 || is_passed(exit))
}

fn write_call_edges(report: &Report<'_, '_>) -> io::Result<()> {
    let edges = || with_ids(&report.profile.call_edges).filter(|(_, edge)| edge.total().count > 0);
    report.write(Table::CallEdges, edges, |group, rows| {
        group
            .add(rows)
            .column("call_edge_id", |(id, _)| *id)
            .column("caller_id", |(_, edge)| edge.caller)
            .column("callee_id", |(_, edge)| edge.callee)
            .column("kind", |(_, edge)| edge.kind.name())
            .column("call_site", |(_, edge)| report.analysis.symbols.location(edge.site))
            .column("call_address", |(_, edge)| edge.site.address)
            .column("return_address", |(_, edge)| edge.return_address.map(|at| at.address))
            .column("count", |(_, edge)| edge.total().count)
            .column("inclusive_instructions", |(_, edge)| edge.total().inclusive.instructions)
            .column("object_id", |(_, edge)| edge.site.object);
    })
}
