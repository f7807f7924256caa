//! The list of tables, and what each needs.

/// One of the tables. `docs/tables.md` describes their columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// One row about the recording.
    Recording,
    /// Threads.
    Threads,
    /// ELF files, and versions of generated or patched code.
    Objects,
    /// Where objects were loaded.
    Mappings,
    /// Functions that ran.
    Functions,
    /// Instructions that ran.
    Instructions,
    /// The levels of each instruction's inlining.
    InlineFrames,
    /// Basic blocks.
    BasicBlocks,
    /// Ways from one basic block to another.
    Edges,
    /// Blocks.
    Blocks,
    /// Ways out of blocks.
    Exits,
    /// The basic blocks on the way to each exit.
    ExitPaths,
    /// Every run of a block.
    Flow,
    /// Call sites with their callees.
    CallEdges,
    /// Every call.
    Calls,
    /// Timestamps.
    Times,
    /// Stretches that could not be decoded.
    Gaps,
    /// XRay sleds.
    XraySleds,
    /// LLVM stack map records.
    StackMaps,
    /// The values that PTWRITE instructions wrote.
    PtWrites,
}

impl Table {
    /// Every table.
    pub const ALL: [Self; 20] = {
        use Table::*;
        [
            Recording,
            Threads,
            Objects,
            Mappings,
            Functions,
            Instructions,
            InlineFrames,
            BasicBlocks,
            Edges,
            Blocks,
            Exits,
            ExitPaths,
            Flow,
            CallEdges,
            Calls,
            Times,
            Gaps,
            XraySleds,
            StackMaps,
            PtWrites,
        ]
    };

    /// The name that users know it by.
    pub fn name(self) -> &'static str {
        match self {
            Self::Recording => "recording",
            Self::Threads => "threads",
            Self::Objects => "objects",
            Self::Mappings => "mappings",
            Self::Functions => "functions",
            Self::Instructions => "instructions",
            Self::InlineFrames => "inline_frames",
            Self::BasicBlocks => "basic_blocks",
            Self::Edges => "edges",
            Self::Blocks => "blocks",
            Self::Exits => "exits",
            Self::ExitPaths => "exit_paths",
            Self::Flow => "flow",
            Self::CallEdges => "call_edges",
            Self::Calls => "calls",
            Self::Times => "times",
            Self::Gaps => "gaps",
            Self::XraySleds => "xray_sleds",
            Self::StackMaps => "stack_maps",
            Self::PtWrites => "ptwrites",
        }
    }

    /// Whether it is a folder of part files rather than one file.
    pub(super) fn has_parts(self) -> bool {
        matches!(self, Self::Flow | Self::Calls)
    }

    /// The name of that folder or file.
    pub(super) fn file_name(self) -> String {
        format!("{}{}", self.name(), if self.has_parts() { "" } else { ".parquet" })
    }

    /// Whether it holds function ids. Those need frames: a function can have a frame, and so an
    /// id, without having run an instruction.
    pub(super) fn needs_frames(self) -> bool {
        use Table::*;
        matches!(
            self,
            Functions
                | Instructions
                | BasicBlocks
                | Blocks
                | CallEdges
                | Calls
                | XraySleds
                | StackMaps
        )
    }
}
