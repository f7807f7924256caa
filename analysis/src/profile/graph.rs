//! One function's control-flow graph, and its loops.

use std::ops::Range;

use ptprof_decoder::ExitKind;

use super::{ControlFlow, Profile};

/// The basic blocks of one function that ran. A call leads to the block that it returns to.
#[derive(Clone, Debug, Default)]
pub struct FunctionGraph {
    /// The id of each node's basic block, rising.
    pub basic_blocks: Vec<u32>,
    /// For each node, the nodes that came next and how often.
    pub successors: Vec<Vec<(usize, u64)>>,
}

/// A cycle in a [`FunctionGraph`], with all the others that pass through the same head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loop {
    /// The id of the basic block at its head.
    pub head: u32,
    /// How often control came to the head from outside.
    pub entries: u64,
    /// How often the head ran.
    pub iterations: u64,
    /// The instructions run in it, without those of inner loops and of callees.
    pub instructions: u64,
}

impl FunctionGraph {
    /// The graph of every function, by id.
    pub fn of_all(profile: &Profile, flow: &ControlFlow) -> Vec<Self> {
        let mut graphs = vec![Self::default(); profile.functions.len()];
        let mut nodes = Vec::with_capacity(flow.basic_blocks.len());
        for (basic, id) in flow.basic_blocks.iter().zip(0..) {
            let graph = &mut graphs[basic.function as usize];
            nodes.push(graph.basic_blocks.len());
            graph.basic_blocks.push(id);
            graph.successors.push(Vec::new());
        }
        let call_before = |id: usize| {
            let before = id.checked_sub(1)?;
            let last = &profile.instructions[flow.basic_blocks[before].instructions.end - 1];
            let is_call = matches!(last.branch?, ExitKind::Call | ExitKind::IndirectCall);
            let end = last.at.address.wrapping_add(last.length.into());
            (is_call && end == flow.basic_blocks[id].at.address).then_some(before)
        };
        for edge in flow.edges.iter().filter(|edge| edge.count > 0) {
            let to = edge.to as usize;
            let from = match edge.kind {
                Some(ExitKind::Call | ExitKind::IndirectCall) => None,
                Some(ExitKind::Return) => call_before(to),
                _ => Some(edge.from as usize),
            };
            let function = flow.basic_blocks[to].function;
            if let Some(from) = from.filter(|&from| flow.basic_blocks[from].function == function) {
                let successors = &mut graphs[function as usize].successors[nodes[from]];
                match successors.last_mut().filter(|known| known.0 == nodes[to]) {
                    Some(known) => known.1 += edge.count,
                    None => successors.push((nodes[to], edge.count)),
                }
            }
        }
        graphs
    }

    /// Its loops, inner ones first. A jump backwards is not enough to make one: compilers put
    /// rare cases at the end of a function, from where they jump back.
    pub fn loops(&self, flow: &ControlFlow) -> Vec<Loop> {
        let basic = |node: usize| &flow.basic_blocks[self.basic_blocks[node] as usize];
        let mut predecessors = vec![Vec::new(); self.successors.len()];
        for (from, successors) in self.successors.iter().enumerate() {
            successors.iter().for_each(|&(to, count)| predecessors[to].push((from, count)));
        }
        let reached = |node: usize| predecessors[node].iter().map(|edge| edge.1).sum::<u64>();
        let is_entry = |node: &usize| basic(*node).executions > reached(*node);
        let nodes = 0..self.successors.len();
        let search = Search::new(self, nodes.clone().filter(is_entry).chain(nodes.clone()));

        // Each finished loop is collapsed into its head, as in Tarjan's and Havlak's method.
        let mut owners: Vec<_> = nodes.collect();
        let mut is_head = vec![false; owners.len()];
        let mut loops = Vec::new();
        for &head in search.order.iter().rev() {
            let back_edges = predecessors[head].iter().filter(|edge| search.is_below(edge.0, head));
            let repeats: u64 = back_edges.clone().map(|edge| edge.1).sum();
            if repeats == 0 {
                continue;
            }
            let cost = |node| basic(node).executions * basic(node).instructions.len() as u64;
            let mut instructions = cost(head);
            let mut pending: Vec<_> = back_edges.map(|edge| edge.0).collect();
            while let Some(node) = pending.pop() {
                let node = owner(&mut owners, node);
                if node != head && search.is_below(node, head) {
                    owners[node] = head;
                    instructions += if is_head[node] { 0 } else { cost(node) };
                    pending.extend(predecessors[node].iter().map(|edge| edge.0));
                }
            }
            is_head[head] = true;
            let iterations = basic(head).executions;
            let entries = iterations.saturating_sub(repeats);
            loops.push(Loop { head: self.basic_blocks[head], entries, iterations, instructions });
        }
        loops
    }
}

/// The head of the outermost loop so far that holds `node`, or `node` itself.
fn owner(owners: &mut [usize], mut node: usize) -> usize {
    while owners[node] != node {
        owners[node] = owners[owners[node]];
        node = owners[node];
    }
    node
}

/// A depth-first search.
struct Search {
    /// The nodes as they were first met.
    order: Vec<usize>,
    /// For each node, the part of `order` that it and its descendants take.
    spans: Vec<Range<usize>>,
}

impl Search {
    fn new(graph: &FunctionGraph, roots: impl Iterator<Item = usize>) -> Self {
        const UNSEEN: usize = usize::MAX;
        let (mut order, mut spans) = (Vec::new(), vec![UNSEEN..UNSEEN; graph.successors.len()]);
        let mut path = Vec::new();
        for root in roots {
            let mut next = Some(root);
            loop {
                if let Some(node) = next.filter(|&node| spans[node].start == UNSEEN) {
                    spans[node].start = order.len();
                    order.push(node);
                    path.push((node, graph.successors[node].iter()));
                }
                let Some((node, successors)) = path.last_mut() else { break };
                next = successors.next().map(|edge| edge.0);
                if next.is_none() {
                    spans[*node].end = order.len();
                    path.pop();
                }
            }
        }
        Self { order, spans }
    }

    fn is_below(&self, node: usize, ancestor: usize) -> bool {
        self.spans[ancestor].contains(&self.spans[node].start)
    }
}
