//! The tables of what compilers leave in a binary: `xray_sleds` and `stack_maps`.

use std::io;

use ptprof_decoder::{CodeAddress, ExitKind, ObjectId};
use rustc_hash::FxHashMap;

use super::Table;
use super::report::Report;
use crate::symbols::{LiveValue, StackMapRecord};

pub fn write(report: &Report<'_, '_>) -> io::Result<()> {
    let symbols = report.analysis.symbols;
    let function_id =
        |at| report.listed(report.profile.function_id(symbols.function_at(at).function));

    let sleds = || {
        let sleds =
            find(report, |object| symbols.xray_sleds(object), |sled| sled.address, |_| false);
        sleds.into_iter().filter(|marker| marker.is_in_scope)
    };
    report.write(Table::XraySleds, sleds, |group, rows| {
        group
            .add(rows)
            .column("object_id", |row| row.at.object)
            .column("address", |row| row.at.address)
            .column("function_id", |row| function_id(row.at))
            .column("xray_id", |row| row.item.xray_id)
            .column("kind", |row| row.item.kind.as_str())
            .column("location", |row| symbols.location(row.at))
            .column("executions", |row| row.executions);
    })?;

    let records = || {
        let records = find(
            report,
            |object| symbols.stack_maps(object),
            |record| record.address,
            may_be_statepoint,
        );
        (0u32..).zip(records).filter(|(_, marker)| marker.is_in_scope)
    };
    report.write(Table::StackMaps, records, |group, rows| {
        // A statepoint's address may be the first beyond its function.
        let entry =
            |row: &Marker<StackMapRecord>| CodeAddress { address: row.item.function, ..row.at };
        group
            .add(rows)
            .column("stack_map_id", |(id, _)| *id)
            .column("id", |(_, row)| row.item.id)
            .column("object_id", |(_, row)| row.at.object)
            .column("address", |(_, row)| row.at.address)
            .column("function_id", |(_, row)| function_id(entry(row)))
            .column("location", |(_, row)| symbols.location(row.at))
            .column("frame_size", |(_, row)| row.item.frame_size)
            .column("live_values", |(_, row)| {
                row.item.live_values.iter().map(LiveValue::to_string).collect::<Vec<_>>()
            })
            .column("executions", |(_, row)| row.executions);
    })
}

/// A record does not say what it is, but a statepoint's begins with three constants: the calling
/// convention, flags, and the number of deoptimisation values.
fn may_be_statepoint(record: &StackMapRecord) -> bool {
    use LiveValue::Constant;
    matches!(record.live_values[..], [Constant(_), Constant(0..=3), Constant(_), ..])
}

struct Marker<T> {
    item: T,
    at: CodeAddress,
    executions: u64,
    /// Whether any of its object's code ran in the scope.
    is_in_scope: bool,
}

/// What ran next to one address, in any version of the code.
#[derive(Default)]
struct Traffic {
    /// Executions of the instruction that starts there.
    starts: u64,
    /// Executions of a call that ends there.
    calls: u64,
    /// Whether an instruction that is no call ends there.
    follows_other: bool,
}

/// The markers of every object that ran, by object and address. One that `may_mark_call` and
/// follows a call counts that call, since its own address may also be reached by a jump.
fn find<T>(
    report: &Report<'_, '_>,
    read: impl Fn(ObjectId) -> Vec<T>,
    address: impl Fn(&T) -> u64,
    may_mark_call: impl Fn(&T) -> bool,
) -> Vec<Marker<T>> {
    let base_of = |at: CodeAddress| report.analysis.symbols.base_object(at.object);
    let mut versions: Vec<_> =
        report.profile.instructions.chunk_by(|a, b| a.at.object == b.at.object).collect();
    versions.sort_by_key(|version| base_of(version[0].at));

    let mut markers = Vec::new();
    for versions in versions.chunk_by(|a, b| base_of(a[0].at) == base_of(b[0].at)) {
        let object = base_of(versions[0][0].at);
        let mut items = read(object);
        if items.is_empty() {
            continue;
        }
        items.sort_by_key(&address);
        let mut traffic: FxHashMap<_, _> =
            items.iter().map(|item| (address(item), Traffic::default())).collect();
        let mut is_in_scope = false;
        for instruction in versions.iter().copied().flatten() {
            let executions = instruction.executions.total();
            is_in_scope |= executions > 0;
            if let Some(here) = traffic.get_mut(&instruction.at.address) {
                here.starts += executions;
            }
            if let Some(next) =
                traffic.get_mut(&instruction.at.address.wrapping_add(instruction.length.into()))
            {
                match instruction.branch {
                    Some(ExitKind::Call | ExitKind::IndirectCall) => next.calls += executions,
                    _ => next.follows_other = true,
                }
            }
        }
        markers.extend(items.into_iter().map(|item| {
            let at = CodeAddress { object, address: address(&item) };
            let Traffic { starts, calls, follows_other } = traffic[&at.address];
            let executions = if may_mark_call(&item) && !follows_other { calls } else { starts };
            Marker { item, at, executions, is_in_scope }
        }));
    }
    markers
}
