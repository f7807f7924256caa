//! Puts a cost on each branch whose behaviour changed.
//!
//! The cost is the number of executions that would now go the other way, times how much more that
//! way costs until the function returns. Executions are counted in one run and the ways are priced
//! in the other: then, if nothing else changed, a function's costs add up to its change. A branch
//! that only runs more often, with the same split, costs nothing.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::align::{align, is_turned};
use super::snapshot::{Branch, Side, Snapshot};
use super::{BranchChange, BranchStatus, Pair};

pub(super) fn branches(old: &Snapshot, new: &Snapshot) -> Vec<BranchChange> {
    let pairs = align(&old.branches, &new.branches);
    let mut before = Pricer::new(old, pairs.iter().map(|pair| pair.0));
    let mut after = Pricer::new(new, pairs.iter().map(|pair| pair.1));
    let mut changes: Vec<_> = (pairs.iter())
        .filter_map(|&(i, j)| changed(&old.branches[i], &new.branches[j], &mut before, &mut after))
        .collect();
    changes.extend(before.unpaired().map(|branch| unpaired(branch, BranchStatus::Gone)));
    changes.extend(after.unpaired().map(|branch| unpaired(branch, BranchStatus::New)));
    by_line(changes)
}

fn changed(
    old: &Branch,
    new: &Branch,
    before: &mut Pricer<'_>,
    after: &mut Pricer<'_>,
) -> Option<BranchChange> {
    let turn = usize::from(is_turned(old, new));
    let share =
        |branch: &Branch, side: usize| branch.sides[side].count as f64 / branch.executions() as f64;
    let rise = share(new, 1) - share(old, 1 ^ turn);
    if rise == 0.0 || rise.is_nan() {
        return None;
    }
    // The side that has become more common, as each run numbers it.
    let (now, then) = (usize::from(rise > 0.0), usize::from(rise > 0.0) ^ turn);
    let executions = Pair { old: old.executions(), new: new.executions() };
    let cost = (after.surcharge(new, now).map(|price| executions.old as f64 * price))
        .or_else(|| Some(executions.new as f64 * before.surcharge(old, then)?))
        .unwrap_or_else(|| {
            // Neither run has seen both ways, so compare each up to the next branch that both know.
            let price = after.local(new, &new.sides[now]) - before.local(old, &old.sides[then ^ 1]);
            executions.old.min(executions.new) as f64 * price
        });
    Some(BranchChange {
        place: new.place.clone(),
        status: BranchStatus::Changed,
        cost: (rise.abs() * cost).round() as i64,
        copies: 1,
        executions,
        went: Pair { old: old.sides[then].count, new: new.sides[now].count },
        to: new.sides[now].description.clone(),
    })
}

/// A branch that ran in one run only is charged with its own basic block.
fn unpaired(branch: &Branch, status: BranchStatus) -> BranchChange {
    let pair = |count| match status {
        BranchStatus::Gone => Pair { old: count, new: 0 },
        _ => Pair { old: 0, new: count },
    };
    let side = &branch.sides[usize::from(branch.sides[1].count > branch.sides[0].count)];
    BranchChange {
        place: branch.place.clone(),
        status,
        cost: pair(branch.executions() * branch.block_length).change(),
        copies: 1,
        executions: pair(branch.executions()),
        went: pair(side.count),
        to: side.description.clone(),
    }
}

/// Adds up the copies of a branch that inlining and unrolling make.
fn by_line(mut changes: Vec<BranchChange>) -> Vec<BranchChange> {
    let size = |change: &BranchChange| Reverse(change.cost.unsigned_abs());
    changes.retain(|change| change.cost != 0);
    changes.sort_by_key(size);
    let (mut lines, mut sums) = (BTreeMap::new(), Vec::<BranchChange>::new());
    for change in changes {
        let place = &change.place;
        let location = place.line.is_none().then(|| place.location.clone());
        let key = (place.file.clone(), place.line, location, change.status, change.cost > 0);
        let index = *lines.entry(key).or_insert(sums.len());
        let Some(sum) = sums.get_mut(index) else {
            sums.push(change);
            continue;
        };
        let add = |a: Pair, b: Pair| Pair { old: a.old + b.old, new: a.new + b.new };
        sum.cost = sum.cost.saturating_add(change.cost);
        sum.copies += 1;
        (sum.executions, sum.went) =
            (add(sum.executions, change.executions), add(sum.went, change.went));
    }
    sums.sort_by_key(size);
    sums
}

/// Prices the ways through one run's functions.
struct Pricer<'a> {
    snapshot: &'a Snapshot,
    /// The chain and node of each branch that the other run has too.
    paired: FxHashSet<(usize, usize)>,
    /// By chain, and whether they count only as far as a paired branch.
    costs: FxHashMap<(usize, bool), Option<Vec<f64>>>,
}

impl<'a> Pricer<'a> {
    fn new(snapshot: &'a Snapshot, paired: impl Iterator<Item = usize>) -> Self {
        let paired = paired.map(|index| &snapshot.branches[index]).map(|it| (it.chain, it.node));
        Self { snapshot, paired: paired.collect(), costs: FxHashMap::default() }
    }

    fn unpaired(&self) -> impl Iterator<Item = &'a Branch> {
        self.snapshot.branches.iter().filter(|it| !self.paired.contains(&(it.chain, it.node)))
    }

    fn cost_to_go(&mut self, chain: usize, side: &Side, is_local: bool) -> Option<f64> {
        let is_end = |node| is_local && self.paired.contains(&(chain, node));
        let solve = || self.snapshot.chains[chain].costs_to_go(is_end);
        let costs = self.costs.entry((chain, is_local)).or_insert_with(solve).as_ref()?;
        Some(side.node.map_or(0.0, |node| costs[node]))
    }

    /// How much more one side costs than the other, if both ran.
    fn surcharge(&mut self, branch: &Branch, side: usize) -> Option<f64> {
        let [this, other] = [side, side ^ 1].map(|side| &branch.sides[side]);
        (this.count > 0 && other.count > 0).then_some(())?;
        Some(
            self.cost_to_go(branch.chain, this, false)?
                - self.cost_to_go(branch.chain, other, false)?,
        )
    }

    fn local(&mut self, branch: &Branch, side: &Side) -> f64 {
        self.cost_to_go(branch.chain, side, true).unwrap_or(0.0)
    }
}
