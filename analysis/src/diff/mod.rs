//! Compares two runs: the change in total, by function, and the branches behind it.
//!
//! Take a [`Snapshot`] of each, then make a [`Diff`]. Functions are matched by key, and branches
//! by `align`. `blame` tells the branch that changed its mind from the many that merely ran more
//! often because of it.

mod align;
mod blame;
mod chain;
mod snapshot;

use std::collections::BTreeSet;

use serde::Serialize;
pub use snapshot::Snapshot;

use crate::output::{Overview, Place};

/// A figure of both runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Pair {
    /// In the old run.
    pub old: u64,
    /// In the new one.
    pub new: u64,
}

impl Pair {
    /// New less old.
    pub fn change(self) -> i64 {
        self.new.wrapping_sub(self.old) as i64
    }
}

/// What changed.
#[derive(Debug, Serialize)]
pub struct Diff {
    /// The old run.
    pub old: Overview,
    /// The new run.
    pub new: Overview,
    /// In instructions.
    pub change: i64,
    /// As a percentage of the old total, unless that is zero.
    pub change_percent: Option<f64>,
    /// Every function whose figures differ, by the size of the change in its own instructions.
    pub functions: Vec<FunctionChange>,
    /// The branches whose behaviour differs, by the size of their cost.
    pub branches: Vec<BranchChange>,
}

/// One function in both runs.
#[derive(Debug, Serialize)]
pub struct FunctionChange {
    /// Demangled.
    pub name: String,
    /// The change in its own instructions. These add up to [`Diff::change`].
    pub change: i64,
    /// How often it was called.
    pub calls: Pair,
    /// Its own instructions.
    pub self_instructions: Pair,
    /// With those of all that it called.
    pub inclusive_instructions: Pair,
}

/// How a branch differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BranchStatus {
    /// It goes one way a greater share of the time.
    Changed,
    /// It ran only in the new run.
    New,
    /// It ran only in the old run.
    Gone,
}

/// The branches of one source line and inlined function that differ in one way.
#[derive(Debug, Serialize)]
pub struct BranchChange {
    /// The one with the greatest cost, in the new run if it ran there.
    #[serde(flatten)]
    pub place: Place,
    /// How they differ.
    pub status: BranchStatus,
    /// An estimate of the instructions that the difference adds.
    pub cost: i64,
    /// How many branch instructions these are.
    pub copies: usize,
    /// How often they ran.
    pub executions: Pair,
    /// How often they went the way that has become more common.
    pub went: Pair,
    /// Where that way leads: `file.c:12`, or a location.
    pub to: String,
}

impl Diff {
    /// Compares two runs, which may be of different builds.
    pub fn new(old: &Snapshot, new: &Snapshot) -> Self {
        let total = Pair { old: old.overview.instructions, new: new.overview.instructions };
        Self {
            old: old.overview.clone(),
            new: new.overview.clone(),
            change: total.change(),
            change_percent: (total.old > 0)
                .then(|| 100.0 * total.change() as f64 / total.old as f64),
            functions: functions(old, new),
            branches: blame::branches(old, new),
        }
    }
}

fn functions(old: &Snapshot, new: &Snapshot) -> Vec<FunctionChange> {
    let keys: BTreeSet<_> = old.functions.keys().chain(new.functions.keys()).collect();
    let change = |key| {
        let (old, new) = (old.functions.get(key), new.functions.get(key));
        let pair = |figure: fn(&snapshot::Function) -> u64| Pair {
            old: old.map_or(0, figure),
            new: new.map_or(0, figure),
        };
        let figures = [pair(|it| it.calls), pair(|it| it.own), pair(|it| it.inclusive)];
        let [calls, self_instructions, inclusive_instructions] = figures;
        let (name, change) = (new.or(old)?.name.clone(), self_instructions.change());
        (figures.iter().any(|figure| figure.change() != 0)).then_some(FunctionChange {
            name,
            change,
            calls,
            self_instructions,
            inclusive_instructions,
        })
    };
    let mut changes: Vec<_> = keys.into_iter().filter_map(change).collect();
    changes.sort_by_key(|function| std::cmp::Reverse(function.change.unsigned_abs()));
    changes
}
