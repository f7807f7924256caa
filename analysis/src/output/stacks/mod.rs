//! The cost of every call stack, as folded text or a flame graph.
//!
//! Recursion is folded, so that the number of stacks does not grow with its depth. A stack keeps
//! the outermost frame of each function, the caller of each such frame, and its top. So every
//! function keeps its exact self and inclusive cost: `a;b;a;b;a;c` becomes `a;b;a;c`.

mod grow;
mod locate;
mod tree;

use std::hash::BuildHasher;
use std::io::{self, Write};
use std::sync::OnceLock;

use inferno::flamegraph::color::{Color, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};
use rustc_hash::{FxBuildHasher, FxHashSet};

use self::grow::Grower;
use self::locate::AllFrames;
use self::tree::Tree;
use super::Overview;
use crate::replay::Needs;
use crate::symbols::shorten;
use crate::{Analysis, Profile, ThreadGap};

/// The format has no comments, so this frame lies below all others.
const INCOMPLETE: &str = "[incomplete trace]";

/// How flame graph tools know an inlined frame.
const INLINED: &str = "_[i]";

/// The cost of every call stack.
pub struct Stacks {
    tree: Tree,
    overview: Overview,
    gaps: Vec<ThreadGap>,
}

impl Stacks {
    /// Decodes the recording. A profile of it, if there is one already, saves time on DWARF.
    pub fn new(analysis: &Analysis<'_>, profile: Option<&Profile>) -> Self {
        let all = profile.map(|profile| AllFrames::new(analysis, profile));
        let all = all.map_or_else(OnceLock::new, OnceLock::from);
        let mut growers = analysis.replay_whole(&Needs::default(), || Grower::new(analysis, &all));
        let mut gaps: Vec<_> = growers.iter_mut().flat_map(|it| it.gaps.drain(..)).collect();
        gaps.sort_by_cached_key(ThreadGap::order);
        let tree = growers.into_iter().map(|grower| grower.tree).reduce(Tree::merge);
        let tree = tree.unwrap_or_default();
        Self { overview: Overview::of(analysis, tree.total(), &gaps), tree, gaps }
    }

    /// The gaps, by thread and clock.
    pub fn gaps(&self) -> &[ThreadGap] {
        &self.gaps
    }

    /// Whether nothing ran in the scope.
    pub fn is_empty(&self) -> bool {
        self.overview.instructions == 0
    }

    /// Writes a line for each stack: its frames between semicolons, then its own instructions.
    /// Inlined frames end in `_[i]`.
    pub fn write_folded(&self, out: &mut dyn Write) -> io::Result<()> {
        self.fold(usize::MAX, 0, out)
    }

    /// Writes an SVG that zooms and searches.
    pub fn write_flame_graph(&self, out: &mut dyn Write) -> io::Result<()> {
        /// Frames of less than this part of the whole are drawn as part of their caller.
        const NARROWEST: u64 = 20_000;
        const NAME_WIDTH: usize = 300;
        let overview = &self.overview;
        let mut folded = Vec::new();
        self.fold(NAME_WIDTH, overview.instructions / NARROWEST, &mut folded)?;
        if folded.is_empty() {
            return Err(io::Error::other("no instruction ran, so there is nothing to draw"));
        }
        // XML cannot hold these two, even escaped.
        let text = |text: &str| text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
        let incomplete = overview.incomplete.iter().map(|reason| format!("Incomplete: {reason}"));
        let notes: Vec<_> = (incomplete.chain(overview.narrowing()))
            .chain(["Width is instructions; inlined functions are blue".into()])
            .collect();

        let folded = text(&String::from_utf8_lossy(&folded));
        let mut palette = palette(&folded);
        let mut options = Options::default();
        options.title = text(&super::Screen::default().clip(&overview.command));
        options.subtitle = Some(text(&super::one_line(&notes.join(". "))));
        options.count_name = "instructions".into();
        options.palette_map = Some(&mut palette);
        options.deterministic = true;
        options.min_width = 0.0;
        options.text_truncate_direction = TextTruncateDirection::Right;
        flamegraph::from_lines(&mut options, folded.lines(), out)
    }

    fn fold(&self, name_width: usize, least_cost: u64, out: &mut dyn Write) -> io::Result<()> {
        let spell = |name: &str, is_inlined: bool| {
            let mut name = shorten(name, name_width).replace(';', ":");
            // Readers take a number after a space for a count, and `# ` for a comment.
            let last_word = name.rsplit(' ').next().unwrap_or_default();
            let is_number = last_word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
            if is_number || name.starts_with(['#', ' ']) {
                name = name.replace(' ', "_");
            }
            if is_inlined { name + INLINED } else { name }
        };
        let root = self.overview.incomplete.as_ref().map(|_| INCOMPLETE);
        self.tree.fold(root, spell, least_cost, out)
    }
}

/// Shades of orange for functions and of blue for inlined ones, all light enough for black text.
fn palette(folded: &str) -> PaletteMap {
    let stacks = folded.lines().filter_map(|line| line.rsplit_once(' '));
    let names: FxHashSet<_> = stacks.flat_map(|(stack, _)| stack.split(';')).collect();
    let mut palette = PaletteMap::default();
    for name in names.into_iter().chain([""]) {
        let shade = (FxBuildHasher.hash_one(name) % 64) as u8;
        let colour = match name.ends_with(INLINED) {
            true => Color::new(120 + shade, 180 + shade / 2, 240),
            false => Color::new(250, 150 + shade, 80 + shade / 2),
        };
        palette.insert(name, colour);
    }
    palette
}
