//! Small numbers for functions and call edges, the same in every worker and every pass.

use std::sync::Mutex;

use ptprof_decoder::CodeAddress;
use rustc_hash::FxHashMap;

use crate::symbols::{Extent, FunctionRef, Role, Symbols, is_named};

/// Names a function within one [`Analysis`](crate::Analysis). Keys are given out in the order in
/// which workers meet functions, so no output may depend on their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FunctionKey(pub u32);

/// Names an [`Edge`], as a [`FunctionKey`] names a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EdgeKey(pub u32);

/// How a frame was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CallKind {
    /// A direct call, perhaps through a PLT stub.
    Call,
    /// A call through a register or memory.
    IndirectCall,
    /// A jump to another function's entry.
    TailCall,
    /// The kernel entered a handler.
    Signal,
    /// The function was entered from code that is not traced.
    Untraced,
    /// A fiber or goroutine began with this function.
    Fiber,
    /// The frame was there when the trace began or went on. This is not counted as a call.
    Outer,
}

impl CallKind {
    /// The spelling that every output uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::IndirectCall => "indirect_call",
            Self::TailCall => "tail_call",
            Self::Signal => "signal",
            Self::Untraced => "untraced",
            Self::Fiber => "fiber",
            Self::Outer => "outer",
        }
    }
}

/// One way in which frames of a function are opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Edge {
    /// The call or jump, or the instruction that a signal struck at, if it was seen.
    pub site: Option<CodeAddress>,
    /// The address after the site, for a call instruction.
    pub return_address: Option<CodeAddress>,
    /// The function of the frame.
    pub callee: FunctionKey,
    /// How it is opened.
    pub kind: CallKind,
}

impl Edge {
    pub(super) fn without_site(callee: FunctionKey, kind: CallKind) -> Self {
        Self { site: None, return_address: None, callee, kind }
    }
}

#[derive(Default)]
struct Tables {
    functions: Vec<FunctionRef>,
    function_keys: FxHashMap<FunctionRef, FunctionKey>,
    edges: Vec<Edge>,
    edge_keys: FxHashMap<Edge, EdgeKey>,
}

#[derive(Default)]
pub(crate) struct Catalog(Mutex<Tables>);

impl Catalog {
    fn tables(&self) -> std::sync::MutexGuard<'_, Tables> {
        self.0.lock().expect("no worker has panicked")
    }

    pub fn function(&self, key: FunctionKey) -> FunctionRef {
        self.tables().functions[key.0 as usize]
    }

    pub fn edge(&self, key: EdgeKey) -> Edge {
        self.tables().edges[key.0 as usize]
    }

    /// Indexed by key.
    pub fn functions(&self) -> Vec<FunctionRef> {
        self.tables().functions.clone()
    }

    /// Indexed by key.
    pub fn edges(&self) -> Vec<Edge> {
        self.tables().edges.clone()
    }
}

/// Where an address lies among the functions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spot {
    pub function: FunctionKey,
    pub role: Role,
    pub is_entry: bool,
}

/// A worker's way to the catalog and the symbols.
pub(crate) struct Lookup<'a, 'r> {
    pub symbols: &'a Symbols<'r>,
    catalog: &'a Catalog,
    /// The name of the function that `--within` picks.
    within: Option<&'a str>,
    is_within: FxHashMap<FunctionKey, bool>,
    /// Earlier answers, by the address asked about.
    recent: Vec<Option<(CodeAddress, Extent, FunctionKey)>>,
    /// The one used last. Most branches stay within that function.
    latest: usize,
}

impl<'a, 'r> Lookup<'a, 'r> {
    const RECENT: usize = 1 << 12;

    pub fn new(symbols: &'a Symbols<'r>, catalog: &'a Catalog, within: Option<&'a str>) -> Self {
        let recent = vec![None; Self::RECENT];
        Self { symbols, catalog, within, is_within: FxHashMap::default(), recent, latest: 0 }
    }

    pub fn spot(&mut self, at: CodeAddress) -> Spot {
        let slot = (at.address >> 6) as usize % Self::RECENT;
        for slot in [self.latest, slot] {
            if let Some((asked, extent, function)) = &self.recent[slot]
                && asked.object == at.object
                && (asked.address == at.address
                    || extent.range.start < at.address && at.address < extent.range.end)
            {
                self.latest = slot;
                let is_entry = extent.is_entry && asked.address == at.address;
                return Spot { function: *function, role: extent.role, is_entry };
            }
        }
        let extent = self.symbols.function_at(at);
        let tables = &mut *self.catalog.tables();
        let function = *tables.function_keys.entry(extent.function).or_insert_with(|| {
            tables.functions.push(extent.function);
            FunctionKey(tables.functions.len() as u32 - 1)
        });
        let spot = Spot { function, role: extent.role, is_entry: extent.is_entry };
        (self.recent[slot], self.latest) = (Some((at, extent, function)), slot);
        spot
    }

    #[cold]
    pub fn edge(&self, key: EdgeKey) -> Edge {
        self.catalog.edge(key)
    }

    pub fn edge_key(&self, edge: Edge) -> EdgeKey {
        let tables = &mut *self.catalog.tables();
        *tables.edge_keys.entry(edge).or_insert_with(|| {
            tables.edges.push(edge);
            EdgeKey(tables.edges.len() as u32 - 1)
        })
    }

    /// How many function keys and edge keys there are.
    pub fn key_counts(&self) -> (usize, usize) {
        let tables = self.catalog.tables();
        (tables.functions.len(), tables.edges.len())
    }

    pub fn shows_everything(&self) -> bool {
        self.within.is_none()
    }

    /// Whether a frame of this function makes itself and all that it calls visible.
    #[cold]
    pub fn is_shown(&mut self, function: FunctionKey) -> bool {
        let Some(wanted) = self.within else { return true };
        *self.is_within.entry(function).or_insert_with(|| {
            let name = self.symbols.name(self.catalog.function(function));
            name.symbol == wanted || is_named(&name.name, wanted)
        })
    }
}
