//! Messages and progress, on standard error. Progress shows only on a terminal.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use ptprof_analysis::output::{Screen, one_line};

/// Prints one line. Control characters, which may come from a recording, are escaped.
pub fn say(message: impl Display) {
    let line = format!("ptprof: {}\n", one_line(&message.to_string()));
    // There is nowhere left to report a failure of standard error.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// The size of the terminal behind a stream, and whether it is to have colour.
pub fn screen_of(stream: &(impl IsTerminal + AsFd)) -> Screen {
    if !stream.is_terminal() {
        return Screen::default();
    }
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let size = terminal_size::terminal_size_of(stream);
    let (width, height) = size.map_or((80, 24), |(width, height)| (width.0, height.0));
    Screen { width: width.max(20).into(), height: height.max(10).into(), has_colour }
}

/// Shows how many bytes of a job are done, and leaves nothing behind.
pub struct Meter(ProgressBar);

impl Meter {
    /// Shorter jobs are never drawn.
    const DELAY: Duration = Duration::from_millis(500);

    /// `total` is `None` when the end is not known.
    pub fn new(label: &'static str, total: Option<u64>) -> Self {
        let template = match total {
            Some(_) => "ptprof: {msg} {wide_bar} {percent:>3}% ({eta} left)",
            None => "ptprof: {msg} {binary_bytes} ({elapsed})",
        };
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::stderr_with_hz(5))
            .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
            .with_message(label)
            .with_finish(ProgressFinish::AndClear);
        Meter(bar)
    }

    /// `done` bytes are done in all.
    pub fn set(&self, done: u64) {
        if self.0.elapsed() >= Self::DELAY {
            self.0.set_position(done);
        }
    }

    /// Prints one line above the meter.
    pub fn say(&self, message: impl Display) {
        if self.0.position() == 0 { say(message) } else { self.0.suspend(|| say(message)) }
    }
}
