//! Puts a cost on each branch whose behaviour changed.
//!
//! The cost is the number of executions that would now go the other way, times how much more that
//! way costs until the function returns. Executions are counted in one run and the ways are priced
//! in the other: then, if nothing else changed, a function's costs add up to its change. A branch
//! that only runs more often, with the same split, costs nothing. Nor does one that both builds
//! have but only one run reached: whatever led there is the cause.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::align::{align, is_turned};
use super::chain::Call;
use super::snapshot::{Branch, Side, Snapshot};
use super::{BranchChange, BranchStatus, Pair};

pub(super) fn branches(old: &Snapshot, new: &Snapshot) -> Vec<BranchChange> {
    let pairs = align(&old.branches, &new.branches);
    let mut before = Pricer::new(old, new, pairs.iter().map(|pair| pair.0));
    let mut after = Pricer::new(new, old, pairs.iter().map(|pair| pair.1));
    let mut changes: Vec<_> = (pairs.iter())
        .filter_map(|&(i, j)| changed(&old.branches[i], &new.branches[j], &mut before, &mut after))
        .collect();
    changes.extend(before.unpaired(BranchStatus::Gone));
    changes.extend(after.unpaired(BranchStatus::New));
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
    let estimates = [
        after.surcharge(new, now).map(|price| rise.abs() * executions.old as f64 * price),
        before.surcharge(old, then).map(|price| rise.abs() * executions.new as f64 * price),
    ];
    let cost = match estimates {
        // These differ when something else changed too. The first stands as far as the second or
        // the function's own change bears it out.
        [Some(first), Some(second)] => {
            let growth = after.growth(new);
            first.clamp(second.min(growth).min(0.0), second.max(growth).max(0.0))
        }
        [Some(only), None] | [None, Some(only)] => only,
        [None, None] => {
            // Neither run has seen both ways, so compare each up to the next branch that both know.
            let price = after.local(new, &new.sides[now]) - before.local(old, &old.sides[then ^ 1]);
            rise.abs() * executions.old.min(executions.new) as f64 * price
        }
    };
    Some(BranchChange {
        place: new.place.clone(),
        status: BranchStatus::Changed,
        cost: cost.round() as i64,
        copies: 1,
        executions,
        went: Pair { old: old.sides[then].count, new: new.sides[now].count },
        to: new.sides[now].description.clone(),
    })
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
    other: &'a Snapshot,
    /// The chain and node of each branch that the other run has too.
    paired: FxHashSet<(usize, usize)>,
    /// By chain, and whether they count only as far as a paired branch.
    costs: FxHashMap<(usize, bool), Option<Vec<f64>>>,
}

impl<'a> Pricer<'a> {
    fn new(
        snapshot: &'a Snapshot,
        other: &'a Snapshot,
        paired: impl Iterator<Item = usize>,
    ) -> Self {
        let paired = paired.map(|index| &snapshot.branches[index]).map(|it| (it.chain, it.node));
        Self { snapshot, other, paired: paired.collect(), costs: FxHashMap::default() }
    }

    /// How much more a branch's function costs in this run.
    fn growth(&self, branch: &Branch) -> f64 {
        let cost =
            |run: &Snapshot| run.functions.get(&branch.context[0]).map_or(0, |it| it.inclusive);
        cost(self.snapshot) as f64 - cost(self.other) as f64
    }

    /// The branches that only this run has, in functions that were edited.
    fn unpaired(&self, status: BranchStatus) -> impl Iterator<Item = BranchChange> {
        let branches = self.snapshot.branches.iter();
        let branches = branches.filter(|it| !self.paired.contains(&(it.chain, it.node)));
        let pair = move |count| match status {
            BranchStatus::Gone => Pair { old: count, new: 0 },
            _ => Pair { old: 0, new: count },
        };
        // A function that the other build inlined or split is known only by its paired branches.
        let related: FxHashSet<_> = self.paired.iter().map(|&(chain, _)| chain).collect();
        let is_edited = move |branch: &&Branch| {
            let shape = |run: &Snapshot| run.functions.get(&branch.context[0]).map(|it| it.shape);
            match shape(self.other) {
                None => related.contains(&branch.chain),
                other => other != shape(self.snapshot),
            }
        };
        branches.filter(is_edited).map(move |branch| {
            let (side, cost) = self.added_cost(branch);
            BranchChange {
                place: branch.place.clone(),
                status,
                cost: pair(cost.min(self.growth(branch)).round() as u64).change(),
                copies: 1,
                executions: pair(branch.executions()),
                went: pair(side.count),
                to: side.description.clone(),
            }
        })
    }

    /// The dearer side of an unpaired branch, and what the branch adds: its own block, and that
    /// side's price over the other's. If only one side ran, it may just lead on to old code, so
    /// only calls beyond the number in the other run count.
    fn added_cost<'b>(&self, branch: &'b Branch) -> (&'b Side, f64) {
        let has_choice = branch.sides.iter().all(|side| side.count > 0);
        let share = |call: &Call| {
            let calls = |run: &Snapshot| run.functions.get(&call.callee).map_or(0, |it| it.calls);
            let added = calls(self.snapshot).saturating_sub(calls(self.other));
            if has_choice || added >= call.count { 1.0 } else { added as f64 / call.count as f64 }
        };
        let is_end = |node| node == branch.node || self.paired.contains(&(branch.chain, node));
        let chain = &self.snapshot.chains[branch.chain];
        let price =
            |side: &Side| side.node.map_or(0.0, |it| chain.straight_cost(it, is_end, share));
        let prices = branch.sides.each_ref().map(price);
        let side = &branch.sides[usize::from(prices[1] > prices[0] || branch.sides[0].count == 0)];
        let own = branch.executions() * branch.block_length;
        (side, own as f64 + side.count as f64 * (prices[1] - prices[0]).abs())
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
