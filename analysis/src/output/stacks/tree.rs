//! A tree of named frames with costs.

use std::io::{self, Write};
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// Names a function, inlined or not, within one tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Label(u32);

/// Names a stack within one tree. A parent's is lower than its children's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct NodeId(u32);

impl Label {
    /// Of the root.
    pub const NONE: Self = Self(u32::MAX);
}

impl NodeId {
    pub const ROOT: Self = Self(0);
    pub const NONE: Self = Self(u32::MAX);
}

#[derive(Clone, Copy)]
struct Node {
    parent: NodeId,
    label: Label,
    own: u64,
}

pub(super) struct Tree {
    /// Each name, and whether it is of an inlined function.
    names: Vec<(Arc<str>, bool)>,
    labels: FxHashMap<(Arc<str>, bool), Label>,
    nodes: Vec<Node>,
    children: FxHashMap<(NodeId, Label), NodeId>,
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            names: Vec::new(),
            labels: FxHashMap::default(),
            nodes: vec![Node { parent: NodeId::ROOT, label: Label::NONE, own: 0 }],
            children: FxHashMap::default(),
        }
    }
}

impl Tree {
    pub fn label(&mut self, name: Arc<str>, is_inlined: bool) -> Label {
        *self.labels.entry((name, is_inlined)).or_insert_with_key(|name| {
            self.names.push(name.clone());
            Label(self.names.len() as u32 - 1)
        })
    }

    pub fn label_of(&self, node: NodeId) -> Label {
        self.nodes[node.0 as usize].label
    }

    #[inline]
    pub fn child(&mut self, parent: NodeId, label: Label) -> NodeId {
        *self.children.entry((parent, label)).or_insert_with(|| {
            self.nodes.push(Node { parent, label, own: 0 });
            NodeId(self.nodes.len() as u32 - 1)
        })
    }

    #[inline]
    pub fn descend(&mut self, node: NodeId, labels: &[Label]) -> NodeId {
        labels.iter().fold(node, |node, &label| self.child(node, label))
    }

    #[inline(always)]
    pub fn charge(&mut self, node: NodeId, instructions: u64) {
        self.nodes[node.0 as usize].own += instructions;
    }

    pub fn total(&self) -> u64 {
        self.nodes.iter().map(|node| node.own).sum()
    }

    pub fn merge(mut self, other: Self) -> Self {
        let labels: Vec<_> = other.names.into_iter().map(|it| self.label(it.0, it.1)).collect();
        let mut ids = vec![NodeId::ROOT];
        for node in &other.nodes[1..] {
            let id = self.child(ids[node.parent.0 as usize], labels[node.label.0 as usize]);
            self.charge(id, node.own);
            ids.push(id);
        }
        self
    }

    /// Writes the stacks in the order of their names. Those that cost less than `least_cost`,
    /// with all above them, are counted as part of their caller.
    pub fn fold(
        &self,
        root: Option<&str>,
        spell: impl Fn(&str, bool) -> String,
        least_cost: u64,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let mut own: Vec<_> = self.nodes.iter().map(|node| node.own).collect();
        let mut inclusive = own.clone();
        let mut kept = Vec::new();
        for (id, node) in self.nodes.iter().enumerate().skip(1).rev() {
            inclusive[node.parent.0 as usize] += inclusive[id];
            if inclusive[id] >= least_cost.max(1) || node.parent == NodeId::ROOT {
                kept.push(id as u32);
            } else {
                own[node.parent.0 as usize] += inclusive[id];
            }
        }

        let mut by_name: Vec<_> = (0..self.names.len()).collect();
        by_name.sort_unstable_by_key(|&label| &self.names[label]);
        let mut ranks = vec![0; by_name.len()];
        by_name.iter().zip(0u32..).for_each(|(&label, rank)| ranks[label] = rank);
        let node = |id: u32| self.nodes[id as usize];
        kept.sort_by_cached_key(|&id| (node(id).parent.0, ranks[node(id).label.0 as usize]));
        // A node's children are `kept[starts[node]..starts[node + 1]]`.
        let mut starts = vec![0; self.nodes.len() + 1];
        kept.iter().for_each(|&id| starts[node(id).parent.0 as usize + 1] += 1);
        (1..starts.len()).for_each(|id| starts[id] += starts[id - 1]);
        let children = |id: u32| kept[starts[id as usize]..starts[id as usize + 1]].iter();

        let names: Vec<_> = self.names.iter().map(|name| spell(&name.0, name.1)).collect();
        let mut line = root.map_or(Vec::new(), |root| format!("{root};").into_bytes());
        let mut path = vec![(children(0), line.len())];
        while let Some((rest, length)) = path.last_mut() {
            line.truncate(*length);
            let Some(&id) = rest.next() else {
                path.pop();
                continue;
            };
            line.extend_from_slice(names[node(id).label.0 as usize].as_bytes());
            if own[id as usize] > 0 {
                let end = line.len();
                line.push(b' ');
                line.extend_from_slice(itoa::Buffer::new().format(own[id as usize]).as_bytes());
                line.push(b'\n');
                out.write_all(&line)?;
                line.truncate(end);
            }
            line.push(b';');
            path.push((children(id), line.len()));
        }
        Ok(())
    }
}
