//! A function as a Markov chain, to learn what it costs on average to go on from each block.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use crate::Profile;
use crate::profile::{ControlFlow, FunctionGraph};

/// Solving is cubic where many blocks all lead to each other. An interpreter with 256 threaded
/// opcodes needs a third of this.
const MAX_WORK: usize = 20_000_000;

pub(super) struct Chain {
    successors: Vec<Vec<(usize, u64)>>,
    /// For each node, its executions and what they cost, with their callees.
    totals: Vec<(u64, u64)>,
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
    pub fn new(graph: FunctionGraph, profile: &Profile, flow: &ControlFlow) -> Self {
        let total = |&id: &u32| {
            let basic = &flow.basic_blocks[id as usize];
            let (last, edges) =
                (profile.instructions[basic.instructions.end - 1].at, &profile.call_edges);
            let edges = edges[edges.partition_point(|edge| edge.site < last)..].iter();
            let calls = edges.take_while(|edge| edge.site == last);
            let callees: u64 = calls.map(|edge| edge.total().inclusive.instructions).sum();
            (basic.executions, basic.executions * basic.instructions.len() as u64 + callees)
        };
        Self {
            totals: graph.basic_blocks.iter().map(total).collect(),
            successors: graph.successors,
        }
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
