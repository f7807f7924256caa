//! The summary on one screen.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::Summary;
use crate::output::Screen;
use crate::output::page::{BAD, BOLD, GOOD, Row, counted, grouped, percent, write_table};
use crate::source::{file_name, short_file_line};

impl Summary {
    /// Writes as much as fits the screen.
    pub fn write_text(&self, screen: &Screen, out: &mut dyn Write) -> io::Result<()> {
        let heading = self.heading(screen);
        heading.iter().try_for_each(|line| writeln!(out, "{line}"))?;
        let share = |instructions| percent(instructions, self.overview.instructions);
        let mut threads: Vec<_> = self.threads.iter().filter(|_| self.threads.len() > 1).collect();
        threads.sort_by_key(|thread| Reverse(thread.instructions));
        let [functions, inlined, loops, branches, shown_threads] = screen.share(
            heading.len(),
            [
                (self.functions.len(), 12),
                (self.inlined_functions.len(), 4),
                (self.loops.len(), 5),
                (self.branches.len(), 4),
                (threads.len(), 4),
            ],
        );

        let rows = self.functions.iter().take(functions).map(|function| {
            let (own, inclusive) = (function.self_instructions, function.inclusive_instructions);
            let figures = [grouped(own), share(own), share(inclusive), grouped(function.calls)];
            // A function without a symbol has its object in its name.
            let stem = function.name.rsplit_once("+0x").map_or(&*function.name, |(stem, _)| stem);
            let object = Some(file_name(&function.object)).filter(|&it| it != stem);
            Row { source: object.map(str::to_owned), ..Row::new(figures, &function.name) }
        });
        write_table(&["Self", "%", "Inclusive", "Calls", "Function"], rows, screen, out)?;

        let rows = self.inlined_functions.iter().take(inlined).map(|function| {
            let (own, call) = (function.self_instructions, &function.hottest_call);
            let figures = [grouped(own), share(own), grouped(function.call_sites as u64)];
            let source = call.file.as_deref().zip(call.line);
            Row {
                host: Some(call.caller.to_string()),
                source: source.map(|(file, line)| short_file_line(file, line)),
                ..Row::new(figures, &function.name)
            }
        });
        let headings = ["Self", "%", "Sites", "Inlined function, and its hottest call"];
        write_table(&headings, rows, screen, out)?;

        let rows = self.loops.iter().take(loops).map(|found| {
            let own = found.self_instructions;
            let trips = match found.iterations as f64 / found.entries.max(1) as f64 {
                trips @ ..100.0 => format!("{trips:.1}"),
                trips => grouped(trips.round() as u64),
            };
            found.place.row([grouped(own), share(own), grouped(found.entries), trips])
        });
        write_table(&["Self", "%", "Entries", "Trips", "Loop"], rows, screen, out)?;

        let rows = self.branches.iter().take(branches).map(|branch| {
            branch.place.row([grouped(branch.executions), percent(branch.taken, branch.executions)])
        });
        write_table(&["Executions", "Taken", "Branch that goes both ways"], rows, screen, out)?;

        let rows = threads.iter().take(shown_threads).map(|thread| {
            let (all, pid, tid) =
                (thread.instructions, thread.pid.to_string(), thread.tid.to_string());
            Row::new([grouped(all), share(all), pid, tid], &thread.name)
        });
        write_table(&["Instructions", "%", "PID", "TID", "Thread"], rows, screen, out)
    }

    fn heading(&self, screen: &Screen) -> Vec<String> {
        let overview = &self.overview;
        let totals = format!(
            "{} in {} ({})",
            counted(overview.instructions, "instruction"),
            counted(self.threads.len() as u64, "thread"),
            overview.origin
        );
        let wholeness = match &overview.incomplete {
            Some(reason) => screen.paint(BAD, &screen.clip(&format!("Incomplete: {reason}"))),
            None => screen.paint(GOOD, "The trace is whole"),
        };
        let command = screen.paint(BOLD, &screen.clip(&overview.command));
        let lines = [command, screen.clip(&totals), wholeness].into_iter();
        let remarks = overview.failure().into_iter().chain(overview.narrowing());
        lines.chain(remarks.map(|line| screen.clip(&line))).collect()
    }
}
