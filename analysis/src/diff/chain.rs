//! A function as a Markov chain, to learn what it costs on average to go on from each block.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;

use crate::Profile;
use crate::profile::{ControlFlow, FunctionGraph};

/// Solving is cubic where many blocks all lead to each other. An interpreter with 256 threaded
/// opcodes needs a third of this.
const MAX_WORK: usize = 20_000_000;

pub(super) struct Chain {
    successors: Vec<Vec<(usize, u64)>>,
    /// For each node, its executions and what they cost, with their callees.
    totals: Vec<(u64, u64)>,
    /// By rising node.
    calls: Vec<Call>,
}

/// The calls of one function from one node.
pub(super) struct Call {
    node: usize,
    /// The callee's key.
    pub callee: Arc<str>,
    pub count: u64,
    inclusive: u64,
}

/// `value × (leaving + Σ weights) = cost + Σ weight × the successor's value`
#[derive(Default)]
struct Equation {
    cost: f64,
    leaving: f64,
    weights: BTreeMap<usize, f64>,
}

impl Equation {
    fn flow(&self) -> f64 {
        (self.leaving + self.weights.values().sum::<f64>()).max(f64::MIN_POSITIVE)
    }
}

impl Chain {
    /// `keys` are those of the functions, by id.
    pub fn new(
        graph: FunctionGraph,
        profile: &Profile,
        flow: &ControlFlow,
        keys: &[Arc<str>],
    ) -> Self {
        let (mut totals, mut calls) = (Vec::new(), Vec::new());
        for (node, &id) in graph.basic_blocks.iter().enumerate() {
            let basic = &flow.basic_blocks[id as usize];
            let mut cost = basic.executions * basic.instructions.len() as u64;
            let (last, edges) =
                (profile.instructions[basic.instructions.end - 1].at, &profile.call_edges);
            let edges = edges[edges.partition_point(|edge| edge.site < last)..].iter();
            for edge in edges.take_while(|edge| edge.site == last) {
                let (count, inclusive) = (edge.total().count, edge.total().inclusive.instructions);
                calls.push(Call {
                    node,
                    callee: keys[edge.callee as usize].clone(),
                    count,
                    inclusive,
                });
                cost += inclusive;
            }
            totals.push((basic.executions, cost));
        }
        Self { successors: graph.successors, totals, calls }
    }

    /// The mean cost from a node's start up to the next choice of ways, or the end of a node that
    /// `is_end` picks. `share` says how much of a call counts.
    pub fn straight_cost(
        &self,
        start: usize,
        is_end: impl Fn(usize) -> bool,
        share: impl Fn(&Call) -> f64,
    ) -> f64 {
        const LONGEST: usize = 64;
        let next = |&node: &usize| match self.successors[node][..] {
            [(next, _)] if !is_end(node) && next != start => Some(next),
            _ => None,
        };
        let cost = |node: usize| {
            let calls = self.calls[self.calls.partition_point(|call| call.node < node)..].iter();
            let calls = calls.take_while(|call| call.node == node);
            let left_out: f64 = calls.map(|call| call.inclusive as f64 * (1.0 - share(call))).sum();
            let (executions, cost) = self.totals[node];
            (cost as f64 - left_out) / executions.max(1) as f64
        };
        std::iter::successors(Some(start), next).take(LONGEST).map(cost).sum()
    }

    /// For each node, the mean cost from its start until the function returns or a node has run
    /// that `is_end` picks. `None` if that takes too long to work out.
    ///
    /// Nodes are eliminated one by one, those with few neighbours first. Nothing is subtracted,
    /// so a loop that is left once in 10^9 rounds loses no precision.
    pub fn costs_to_go(&self, is_end: impl Fn(usize) -> bool) -> Option<Vec<f64>> {
        let mut predecessors = vec![BTreeSet::new(); self.totals.len()];
        let mut equations = Vec::with_capacity(self.totals.len());
        for (node, &(mut leaving, cost)) in self.totals.iter().enumerate() {
            let mut weights = BTreeMap::new();
            for &(next, count) in self.successors[node].iter().filter(|_| !is_end(node)) {
                leaving = leaving.saturating_sub(count);
                if next != node {
                    *weights.entry(next).or_default() += count as f64;
                    predecessors[next].insert(node);
                }
            }
            equations.push(Equation { cost: cost as f64, leaving: leaving as f64, weights });
        }

        let mut queue: BinaryHeap<_> =
            (0..equations.len()).map(|node| Reverse((0, node))).collect();
        let (mut solved, mut work) = (Vec::new(), 0);
        while let Some(Reverse((expected, node))) = queue.pop() {
            let needed = predecessors[node].len() * equations[node].weights.len();
            if needed > expected {
                queue.push(Reverse((needed, node)));
                continue;
            }
            work += needed;
            if work > MAX_WORK {
                return None;
            }
            let equation = std::mem::take(&mut equations[node]);
            let flow = equation.flow();
            equation.weights.keys().for_each(|&next| _ = predecessors[next].remove(&node));
            for before in std::mem::take(&mut predecessors[node]) {
                let sum = &mut equations[before];
                let share = sum.weights.remove(&node).unwrap_or_default() / flow;
                sum.cost += share * equation.cost;
                sum.leaving += share * equation.leaving;
                for (&next, weight) in equation.weights.iter().filter(|it| *it.0 != before) {
                    *sum.weights.entry(next).or_default() += share * weight;
                    predecessors[next].insert(before);
                }
            }
            solved.push((node, equation));
        }

        let mut values = vec![0.0; equations.len()];
        for (node, equation) in solved.iter().rev() {
            let onwards: f64 = equation.weights.iter().map(|(&next, it)| it * values[next]).sum();
            values[*node] = (equation.cost + onwards) / equation.flow();
        }
        Some(values)
    }
}

#[cfg(test)]
mod tests {
    use super::Chain;

    /// A loop of 10^9 rounds, of which one in four takes a detour of 40 instructions.
    fn long_loop() -> Chain {
        const N: u64 = 1_000_000_000;
        Chain {
            successors: vec![
                vec![(1, 1)],
                vec![(2, N / 4), (3, N - N / 4)],
                vec![(3, N / 4)],
                vec![(1, N - 1), (4, 1)],
                vec![],
            ],
            totals: vec![(1, 5), (N, 2 * N), (N / 4, 10 * N), (N, 3 * N), (1, 7)],
            calls: Vec::new(),
        }
    }

    #[test]
    fn the_entry_costs_the_whole_and_a_detour_its_own_length() {
        let costs = long_loop().costs_to_go(|_| false).unwrap();
        assert!((costs[0] - 15_000_000_012.0).abs() < 0.01, "{costs:?}");
        assert!((costs[2] - costs[3] - 40.0).abs() < 0.01, "{costs:?}");
    }

    #[test]
    fn counting_stops_after_an_end() {
        assert_eq!(
            long_loop().costs_to_go(|node| node == 3).unwrap(),
            [20.0, 15.0, 43.0, 3.0, 7.0]
        );
    }
}
