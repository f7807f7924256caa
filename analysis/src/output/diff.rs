//! A comparison on one screen.

use std::io::{self, Write};

use super::page::{BAD, BOLD, GOOD, Row, grouped, percent, signed, write_table};
use super::{Overview, Screen};
use crate::diff::{BranchChange, BranchStatus, Diff, Pair};
use crate::symbols::shorten;

/// Rows with less than this part of the greatest change are left to `--json`.
const LEAST_PART: u64 = 1000;

/// Writes as much as fits the screen. What pulls the same way as the total comes first.
pub fn write(diff: &Diff, screen: &Screen, out: &mut dyn Write) -> io::Result<()> {
    let percentage = diff.change_percent.map_or(String::new(), |it| format!(" ({it:+.2}%)"));
    let (old, new) = (grouped(diff.old.instructions), grouped(diff.new.instructions));
    let total = format!("{} instructions{percentage}: {old} -> {new}", signed(diff.change));
    let mut heading = vec![screen.paint(BOLD, &screen.clip(&total))];
    heading.extend(describe("Old", &diff.old, screen));
    heading.extend(describe("New", &diff.new, screen));
    heading.extend(diff.new.narrowing().map(|line| screen.clip(&line)));
    heading.iter().try_for_each(|line| writeln!(out, "{line}"))?;

    let changes = diff.functions.iter().map(|function| function.change);
    let least = changes.map(i64::unsigned_abs).max().unwrap_or(0) / LEAST_PART;
    let functions = diff.functions.partition_point(|it| it.change.unsigned_abs() > least);
    let branches = diff.branches.partition_point(|it| it.cost.unsigned_abs() > least);
    let [functions, branches] = screen.share(heading.len(), [(functions, 1), (branches, 1)]);
    let is_against = |change: i64| (change < 0) != (diff.change < 0);
    let styled = |change: i64, row: Row| Row { style: if change > 0 { BAD } else { GOOD }, ..row };

    let mut functions: Vec<_> = diff.functions[..functions].iter().collect();
    functions.sort_by_key(|function| is_against(function.change));
    let rows = functions.into_iter().map(|function| {
        let (change, own) = (function.change, function.self_instructions);
        let figures = [signed(change), relative(own), both(function.calls)];
        styled(change, Row::new(figures, &function.name))
    });
    write_table(&["Self", "%", "Calls", "Function"], rows, screen, out)?;

    let mut branches: Vec<_> = diff.branches[..branches].iter().collect();
    branches.sort_by_key(|branch| is_against(branch.cost));
    let rows = branches.into_iter().map(|branch| {
        let to = shorten(&branch.to, screen.width / 6);
        styled(branch.cost, branch.place.row([signed(branch.cost), shares(branch), to]))
    });
    write_table(&["Cost", "Goes", "To", "Branch that changed"], rows, screen, out)
}

fn describe(label: &str, run: &Overview, screen: &Screen) -> Vec<String> {
    let incomplete = run.incomplete.iter().map(|reason| format!("{label} is incomplete: {reason}"));
    let incomplete = incomplete.map(|line| screen.paint(BAD, &screen.clip(&line)));
    [screen.clip(&format!("{label}: {}", run.command))].into_iter().chain(incomplete).collect()
}

fn relative(pair: Pair) -> String {
    match pair {
        Pair { old: 0, .. } => "new".into(),
        Pair { new: 0, .. } => "gone".into(),
        _ => format!("{:+.1}%", 100.0 * pair.change() as f64 / pair.old as f64),
    }
}

fn both(pair: Pair) -> String {
    match pair.change() {
        0 => grouped(pair.new),
        _ => format!("{} -> {}", grouped(pair.old), grouped(pair.new)),
    }
}

/// The shares of the way that has become more common. Those of a loop are all close to 100%, so
/// they are given as rounds for each time that it is left.
fn shares(branch: &BranchChange) -> String {
    let BranchChange { went, executions, .. } = branch;
    let share = |went: u64, all: u64| match all - went {
        other if other > 0 && went / other >= 100 => format!("{}:1", grouped(went / other)),
        other if went > 0 && other / went >= 100 => format!("1:{}", grouped(other / went)),
        _ => percent(went, all),
    };
    match branch.status {
        BranchStatus::Changed => {
            format!("{} -> {}", share(went.old, executions.old), share(went.new, executions.new))
        }
        BranchStatus::New => "new".into(),
        BranchStatus::Gone => "gone".into(),
    }
}
