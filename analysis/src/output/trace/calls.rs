//! The lines of the call tree.

use super::{Context, push_number, short};
use crate::frames::{CallKind, EdgeKey, Frame};
use crate::output::page::counted;
use crate::source::{lines_at, short_line};

/// Deeper calls give their depth as a number.
const MAX_INDENT: usize = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    /// A call begins: `f from main+0x1a {`.
    Open,
    /// It ends: `} f`.
    Close,
    /// Both, with nothing in between.
    Leaf,
    /// The trace ends or breaks off inside it.
    Unfinished,
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub shape: Shape,
    pub edge: EdgeKey,
    pub depth: u32,
    pub start: u64,
    pub end: u64,
    pub is_resumed: bool,
}

impl Call {
    #[inline(always)]
    pub fn new(shape: Shape, frame: &Frame, end: u64) -> Self {
        let (start, is_resumed) = (frame.start.instructions, frame.is_resumed());
        Self { shape, edge: frame.edge, depth: frame.depth(), start, end, is_resumed }
    }

    #[inline(always)]
    pub fn is_ended_by(&self, next: &Call) -> bool {
        (self.shape, next.shape) == (Shape::Open, Shape::Close)
            && (self.depth, self.start) == (next.depth, next.start)
    }
}

#[derive(Clone, Default)]
struct EdgeText {
    ids: Box<[u8]>,
    /// The callee's name, then where it was called from.
    words: Box<[u8]>,
    name_length: usize,
    is_requested: bool,
}

#[derive(Default)]
pub(super) struct CallTexts {
    /// By edge key.
    edges: Vec<EdgeText>,
    requested: Vec<EdgeKey>,
}

impl CallTexts {
    #[inline(always)]
    pub fn request(&mut self, call: &Call) {
        let index = call.edge.0 as usize;
        if !self.edges.get(index).is_some_and(|edge| edge.is_requested) {
            self.edges.resize(self.edges.len().max(index + 1), EdgeText::default());
            self.edges[index].is_requested = true;
            self.requested.push(call.edge);
        }
    }

    pub fn make_requested(&mut self, context: &Context<'_, '_>) {
        let Context { analysis, profile, options, .. } = context;
        let edges: Vec<_> = self.requested.drain(..).map(|key| (key, analysis.edge(key))).collect();
        let sites = edges.iter().filter_map(|(_, edge)| edge.site);
        let mut sources = lines_at(analysis.symbols, sites).into_iter();
        for (key, edge) in edges {
            let mut words = short(&analysis.symbols.name(analysis.function(edge.callee)).name);
            let name_length = words.len();
            words += match edge.kind {
                CallKind::Call | CallKind::IndirectCall => "",
                CallKind::TailCall => " (tail call)",
                CallKind::Signal => " (signal)",
                CallKind::Untraced => " (from untraced code)",
                CallKind::Fiber => " (new fiber)",
                CallKind::Outer => " (call not seen)",
            };
            if let Some(site) = edge.site {
                words += &format!(" from {}", short(&analysis.symbols.location(site)));
                if let Some(line) = sources.next().flatten() {
                    words += &format!(" {}", short_line(&line));
                }
            }
            let ids = [profile.function_of(edge.callee), profile.call_edge_of(key)];
            let ids = ids.map(|id| format!("{:6} ", id.map_or("-".into(), |id| id.to_string())));
            let ids = if options.ids { ids.concat() } else { String::new() };
            let (ids, words) = (ids.into_bytes().into(), words.into_bytes().into());
            self.edges[key.0 as usize] = EdgeText { ids, words, name_length, is_requested: true };
        }
    }

    #[inline(always)]
    pub fn render(&self, call: &Call, out: &mut Vec<u8>) {
        let edge = &self.edges[call.edge.0 as usize];
        let cost = call.end - call.start;
        if call.shape == Shape::Unfinished {
            let words = String::from_utf8_lossy(&edge.words);
            return out.extend(
                format!("# unfinished: {words}, {}\n", counted(cost, "instruction")).bytes(),
            );
        }
        if !edge.ids.is_empty() {
            out.extend_from_slice(&edge.ids);
        }
        push_number(out, if call.shape == Shape::Close { call.end } else { call.start });
        out.push(b' ');
        match call.shape {
            Shape::Open => out.extend_from_slice(b"          -"),
            _ => push_number(out, cost),
        }
        let depth = call.depth as usize;
        out.resize(out.len() + 2 + 2 * depth.min(MAX_INDENT), b' ');
        if depth > MAX_INDENT {
            out.push(b'[');
            out.extend_from_slice(itoa::Buffer::new().format(depth).as_bytes());
            out.extend_from_slice(b"] ");
        }
        match call.shape {
            Shape::Close => {
                out.extend_from_slice(b"} ");
                out.extend_from_slice(&edge.words[..edge.name_length]);
            }
            _ => out.extend_from_slice(&edge.words),
        }
        if call.is_resumed && call.shape != Shape::Close {
            out.extend_from_slice(b" (resumed)");
        }
        if call.shape == Shape::Open {
            out.extend_from_slice(b" {");
        }
        out.push(b'\n');
    }
}
