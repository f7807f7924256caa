//! Source and disassembly together, with how often each part ran.

mod choose;

use std::cmp::Reverse;
use std::io::{self, Write};
use std::sync::Arc;

pub use choose::Subject;
use ptprof_decoder::{CodeAddress, ExitKind};
use rustc_hash::FxHashMap;

use super::page::{BAD, BOLD, DIM, PLAIN, SOURCE, counted, grouped, percent};
use super::{Overview, Screen, one_line};
use crate::disassembly::Disassembler;
use crate::listing::{Listed, Lister, line_counts};
use crate::profile::ControlFlow;
use crate::source::{SourceFinder, frames_at, short_line};
use crate::symbols::{InlineFrame, shorten};
use crate::{Analysis, Profile};

/// Writes each function of the subject, and its inlined copies in others, the costliest first.
pub fn write(
    analysis: &Analysis<'_>,
    profile: &Profile,
    subject: &Subject,
    sources: &SourceFinder,
    screen: &Screen,
    out: &mut dyn Write,
) -> io::Result<()> {
    let overview = Overview::new(analysis, profile);
    if let Some(reason) = &overview.incomplete {
        writeln!(out, "{}", screen.paint(BAD, &format!("Incomplete: {reason}")))?;
    }
    if let Some(narrowing) = overview.narrowing() {
        writeln!(out, "{}", one_line(&narrowing))?;
    }

    let lister = Lister::new(analysis, profile);
    let own = subject.functions.iter().map(|&id| (id, false));
    let listings: Vec<_> = (own.chain(subject.hosts.iter().map(|&id| (id, true))))
        .map(|(id, is_host)| (id, is_host, lister.list(profile.functions[id as usize].symbol)))
        .collect();
    let addresses = listings.iter().flat_map(|listing| &listing.2).map(|listed| listed.at);
    let mut frames = frames_at(analysis.symbols, addresses).into_iter();
    let mut sections = Vec::new();
    for (function, is_host, listing) in listings {
        let mut code: Vec<_> = listing.into_iter().zip(frames.by_ref()).collect();
        code.retain(|(listed, frames)| {
            !listed.is_padding && (!is_host || frames.iter().any(|it| it.function == subject.name))
        });
        let instructions = code.iter().map(|(listed, _)| listed.executions).sum();
        sections.push(Section { function, is_host, instructions, code });
    }
    sections.sort_by_key(|section| Reverse(section.instructions));

    let mut writer = Writer {
        analysis,
        profile,
        flow: ControlFlow::new(profile),
        disassembler: Disassembler::new(analysis),
        sources,
        files: FxHashMap::default(),
        screen,
        count_width: 0,
        out,
    };
    sections.iter().try_for_each(|section| writer.section(section, &subject.name))
}

/// One function, or the part of it that is the subject inlined.
struct Section {
    function: u32,
    is_host: bool,
    instructions: u64,
    code: Vec<(Listed, Vec<InlineFrame>)>,
}

struct Writer<'a, 'r> {
    analysis: &'a Analysis<'r>,
    profile: &'a Profile,
    flow: ControlFlow,
    disassembler: Disassembler<'a, 'r>,
    sources: &'a SourceFinder,
    files: FxHashMap<Arc<str>, Option<Vec<String>>>,
    screen: &'a Screen,
    count_width: usize,
    out: &'a mut dyn Write,
}

impl Writer<'_, '_> {
    fn section(&mut self, section: &Section, subject: &str) -> io::Result<()> {
        self.heading(section, subject)?;
        let line_counts = line_counts(section.code.iter().map(|(listed, frames)| (listed, frames)));
        let most = section.code.iter().map(|(listed, _)| listed.executions).max();
        self.count_width = grouped(most.unwrap_or(0)).len();

        let (mut shown, mut has_run): (&[InlineFrame], _) = (&[], false);
        for (index, (listed, frames)) in section.code.iter().enumerate() {
            let ends_what_ran = has_run && listed.executions == 0;
            let starts_block = ends_what_ran || self.flow.starting_at(listed.at).is_some();
            has_run = listed.executions > 0;
            let mut same = shown.iter().zip(frames).take_while(|(a, b)| a == b).count();
            if starts_block || index == 0 {
                writeln!(self.out)?;
            }
            if starts_block || shown.len() != frames.len() {
                same = same.min(frames.len().saturating_sub(1));
            }
            for depth in same..frames.len() {
                self.source_line(&frames[depth], depth, line_counts[&frames[..=depth]])?;
            }
            shown = frames;
            self.instruction(listed)?;
        }
        writeln!(self.out)
    }

    fn heading(&mut self, section: &Section, subject: &str) -> io::Result<()> {
        let (screen, total) = (self.screen, self.profile.total.instructions);
        let function = &self.profile.functions[section.function as usize];
        let name = shorten(&self.analysis.symbols.name(function.symbol).name, screen.width);
        let cost = |count| format!("{} ({})", counted(count, "instruction"), percent(count, total));
        let (title, costs) = if section.is_host {
            let title = format!("{}, inlined in {name}", shorten(subject, screen.width));
            (title, cost(section.instructions))
        } else {
            let (calls, own) = (counted(function.calls, "call"), cost(section.instructions));
            (
                name,
                format!("{calls}; self {own}; inclusive {}", cost(function.inclusive.instructions)),
            )
        };
        let object = &self.analysis.recording.objects()[function.symbol.object.0 as usize];
        writeln!(self.out, "{}", screen.paint(BOLD, &title))?;
        writeln!(self.out, "{costs}\nObject: {}", one_line(&object.path.to_string_lossy()))?;

        let first = section.code.first().and_then(|(_, frames)| {
            frames.iter().find(|frame| !section.is_host || *frame.function == *subject)
        });
        let source = match first.and_then(|frame| frame.line.as_ref()) {
            Some(line) if self.sources.find(&line.file).is_some() => line.file.to_string(),
            Some(line) => format!("{} (not found; --symfs names another root)", line.file),
            None => "unknown (build with -g, or install the debug files)".into(),
        };
        writeln!(self.out, "Source: {}", one_line(&source))
    }

    fn count(&self, count: u64) -> String {
        let count = if count == 0 { ".".into() } else { grouped(count) };
        format!("{count:>0$}", self.count_width)
    }

    fn source_line(&mut self, frame: &InlineFrame, depth: usize, count: u64) -> io::Result<()> {
        let Some(line) = &frame.line else { return Ok(()) };
        let count = self.count(count);
        let file = self.files.entry(line.file.clone());
        let lines = file.or_insert_with(|| self.sources.read(&line.file));
        let text = lines.as_ref().and_then(|lines| lines.get(line.line as usize - 1));
        let text = text.map_or(String::new(), |text| text.trim().replace('\t', " "));
        let inlined = match depth {
            0 => String::new(),
            _ => format!("{}inlined {} ", "> ".repeat(depth.min(8)), shorten(&frame.function, 40)),
        };
        let text = format!("{count}  {inlined}{}  {text}", short_line(line));
        writeln!(self.out, "{}", self.screen.paint(SOURCE, &self.screen.clip(text.trim_end())))
    }

    fn instruction(&mut self, listed: &Listed) -> io::Result<()> {
        const LEAST_ROOM: usize = 40;
        let Listed { at, executions, .. } = *listed;
        let extent = self.analysis.symbols.function_at(at);
        let offset = at.address.wrapping_sub(extent.range.start);
        let offset = format!("{}+{offset:#x}", if extent.is_cold { ".cold" } else { "" });
        let start = format!("{}      {:x} {offset:8} ", self.count(executions), at.address);
        let room = self.screen.width.saturating_sub(start.len()).max(LEAST_ROOM);
        self.disassembler.name_width = room - "call ".len();
        let text = self.disassembler.text(at, listed.bitness);
        let split = match listed.taken.filter(|_| executions > 0) {
            None => String::new(),
            Some(0) => format!("never taken, not taken {}", grouped(executions)),
            Some(taken) => format!(
                "taken {} ({}), not taken {}",
                grouped(taken),
                percent(taken, executions),
                grouped(executions - taken)
            ),
        };
        let style = if executions == 0 { DIM } else { PLAIN };
        writeln!(self.out, "{}", self.screen.paint(style, &format!("{start}{text}")))?;

        let targets = self.indirect_targets(at).into_iter().map(|(count, to)| {
            let location = shorten(&self.analysis.symbols.location(to), room / 2);
            format!("to {location}: {} ({})", grouped(count), percent(count, executions))
        });
        for remark in targets.chain((!split.is_empty()).then_some(split)) {
            writeln!(self.out, "{:1$}  {2}", "", start.len(), self.screen.paint(BOLD, &remark))?;
        }
        Ok(())
    }

    /// The most frequent first.
    fn indirect_targets(&self, at: CodeAddress) -> Vec<(u64, CodeAddress)> {
        let transfers = &self.profile.transfers;
        let mut targets: Vec<_> = (transfers[transfers.partition_point(|it| it.from < at)..]
            .iter())
        .take_while(|transfer| transfer.from == at)
        .filter(|it| matches!(it.kind, ExitKind::IndirectJump | ExitKind::IndirectCall))
        .map(|transfer| (transfer.count.total(), transfer.to))
        .collect();
        targets.sort_by_key(|target| Reverse(target.0));
        targets
    }
}
