//! Tables of text that fit one screen.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

use super::one_line;
use crate::symbols::shorten;

pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const DIM: Style = Style::new().dimmed();
pub(crate) const BAD: Style = AnsiColor::Red.on_default();
pub(crate) const GOOD: Style = AnsiColor::Green.on_default();
pub(crate) const SOURCE: Style = AnsiColor::Cyan.on_default();
pub(crate) const PLAIN: Style = Style::new();

/// Where text is shown.
#[derive(Clone, Copy, Debug)]
pub struct Screen {
    /// Characters in a line.
    pub width: usize,
    /// Lines.
    pub height: usize,
    /// Whether escape codes may be used.
    pub has_colour: bool,
}

impl Default for Screen {
    /// For a file or a pipe.
    fn default() -> Self {
        Self { width: 120, height: 50, has_colour: false }
    }
}

impl Screen {
    /// The only way in which escape codes are written: any in `text` are spelt out.
    pub(crate) fn paint(&self, style: Style, text: &str) -> String {
        let text = one_line(text);
        if self.has_colour { format!("{style}{text}{style:#}") } else { text.into_owned() }
    }

    /// Cuts the end off a line that is too long.
    pub(crate) fn clip(&self, text: &str) -> String {
        let text = one_line(text);
        match text.chars().nth(self.width) {
            Some(_) => text.chars().take(self.width.saturating_sub(1)).chain(['…']).collect(),
            None => text.into_owned(),
        }
    }

    /// Shares the lines that a heading leaves among tables of these lengths and weights.
    pub(crate) fn share<const N: usize>(
        &self,
        heading_lines: usize,
        tables: [(usize, usize); N],
    ) -> [usize; N] {
        let overhead = 2 * tables.iter().filter(|(length, _)| *length > 0).count();
        let mut rows = tables.map(|(length, _)| length.min(1));
        // The prompt needs a line too.
        let used = 1 + heading_lines + overhead + rows.iter().sum::<usize>();
        for _ in used..self.height {
            let wanting = (0..N).filter(|&table| rows[table] < tables[table].0);
            let Some(table) = wanting.min_by_key(|&it| rows[it] * 1000 / tables[it].1) else {
                break;
            };
            rows[table] += 1;
        }
        rows
    }
}

/// Figures, then a name that gives way when the line is full, then perhaps a place.
pub(crate) struct Row {
    pub figures: Vec<String>,
    /// Of the first figure.
    pub style: Style,
    pub name: String,
    /// A function that `name` lies in.
    pub host: Option<String>,
    pub source: Option<String>,
}

impl Row {
    pub fn new<const N: usize>(figures: [String; N], name: &str) -> Self {
        Self { figures: figures.into(), style: PLAIN, name: name.into(), host: None, source: None }
    }

    fn words(&self, room: usize, screen: &Screen) -> String {
        let source = self.source.as_deref().map(|source| shorten(&one_line(source), room / 2));
        let room = room - source.as_ref().map_or(0, |source| length(source) + 2);
        let name = one_line(&self.name);
        let words = match self.host.as_deref().map(one_line) {
            Some(host) => {
                let room = room.saturating_sub(" in ".len());
                let host = shorten(&host, room.saturating_sub(length(&name)).max(room / 2));
                format!("{} in {host}", shorten(&name, room - length(&host)))
            }
            None => shorten(&name, room),
        };
        words + &source.map_or(String::new(), |it| format!("  {}", screen.paint(SOURCE, &it)))
    }
}

fn length(text: &str) -> usize {
    text.chars().count()
}

/// Writes a blank line, the headings and the rows, if there are any. The last heading is that of
/// the names.
pub(crate) fn write_table(
    headings: &[&str],
    rows: impl Iterator<Item = Row>,
    screen: &Screen,
    out: &mut dyn Write,
) -> io::Result<()> {
    const LEAST_ROOM: usize = 16;
    let rows: Vec<_> = rows.collect();
    let Some((title, headings)) = headings.split_last().filter(|_| !rows.is_empty()) else {
        return Ok(());
    };
    let widest = |(column, heading): (usize, &&str)| {
        rows.iter().map(|row| length(&row.figures[column])).fold(length(heading), usize::max)
    };
    let widths: Vec<_> = headings.iter().enumerate().map(widest).collect();
    let used: usize = widths.iter().map(|width| width + 2).sum();
    let room = screen.width.saturating_sub(used).max(LEAST_ROOM);

    let headings = headings.iter().zip(&widths).map(|(text, width)| format!("{text:>width$}  "));
    let headings = headings.collect::<String>() + title;
    writeln!(out, "\n{}", screen.paint(BOLD, &screen.clip(&headings)))?;
    for row in rows {
        for (column, (figure, width)) in row.figures.iter().zip(&widths).enumerate() {
            let style = if column == 0 { row.style } else { PLAIN };
            write!(out, "{}  ", screen.paint(style, &format!("{figure:>width$}")))?;
        }
        writeln!(out, "{}", row.words(room, screen))?;
    }
    Ok(())
}

/// `1,234,567`.
pub(crate) fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// `+1,234`.
pub(crate) fn signed(number: i64) -> String {
    let sign = ["-", "", "+"][(number.signum() + 1) as usize];
    format!("{sign}{}", grouped(number.unsigned_abs()))
}

/// `12.3%`. Only none is 0.0%, and only all is 100.0%.
pub(crate) fn percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        ..0.05 if part > 0 => "<0.1%".into(),
        99.95.. if part < whole => ">99.9%".into(),
        share => format!("{share:.1}%"),
    }
}

/// `1 thread`, `2 threads`.
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}
