//! What to record and how, and what came of it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use ptprof_decoder::Backend;

/// What to record.
#[derive(Clone, Debug)]
pub enum Target {
    /// A program to launch, and its arguments.
    Command(Vec<OsString>),
    /// A running process. Needs the hardware.
    Process {
        /// Its id.
        pid: u32,
        /// When to stop, if it does not end first and no signal comes.
        duration: Option<Duration>,
    },
}

/// Which recorder to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendChoice {
    /// The hardware if it can be used, else the software recorder.
    #[default]
    Auto,
    /// Intel PT.
    Hardware,
    /// The translator.
    Software,
}

/// Where the recording goes.
#[derive(Clone, Debug)]
pub struct Output {
    /// The file. One that is there already is kept with `.old` appended.
    pub path: PathBuf,
    /// Whether to copy objects that have a build id. The others are always copied.
    pub embed: bool,
    /// Tracing stops before the file passes this size.
    pub max_size: u64,
}

impl Output {
    /// The default of [`Output::max_size`].
    pub const DEFAULT_MAX_SIZE: u64 = 20 << 30;

    /// A self-contained recording at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Output { path: path.into(), embed: true, max_size: Self::DEFAULT_MAX_SIZE }
    }
}

/// Settings that only the hardware has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HardwareOptions {
    /// Keep only the last stretch, written at the end and at each SIGUSR2.
    pub snapshot: bool,
    /// Trace only these functions, each `NAME` or `NAME@FILE`.
    pub filters: Vec<OsString>,
    /// Ask for cycle counts.
    pub cycles: bool,
    /// Trace the kernel too.
    pub kernel: bool,
    /// Bytes of trace buffer for each CPU, rounded up to a power of two. By default, as many as
    /// the lock limit allows.
    pub buffer_size: Option<u64>,
    /// Lose trace rather than pause the program.
    pub no_throttle: bool,
}

impl HardwareOptions {
    /// The command-line name of a setting that is not at its default.
    pub(crate) fn first_given(&self) -> Option<&'static str> {
        let settings = [
            (self.snapshot, "--snapshot"),
            (!self.filters.is_empty(), "--filter"),
            (self.cycles, "--cycles"),
            (self.kernel, "--kernel"),
            (self.buffer_size.is_some(), "--buffer-size"),
            (self.no_throttle, "--no-throttle"),
        ];
        settings.into_iter().find_map(|(is_given, name)| is_given.then_some(name))
    }
}

/// How to record.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where the recording goes.
    pub output: Output,
    /// Which recorder to use.
    pub backend: BackendChoice,
    /// Anything but the default rules out the software recorder.
    pub hardware: HardwareOptions,
    /// Makes every return a TIP packet, for decoders that cannot follow compressed returns.
    pub no_return_compression: bool,
    /// Turns a symbol into the name by which [`HardwareOptions::filters`] may also refer to it.
    pub demangle: fn(&str) -> String,
}

/// News from a recording under way.
#[derive(Clone, Copy, Debug)]
pub enum Progress<'a> {
    /// The size of the file so far.
    Size(u64),
    /// One line for the user, now.
    Notice(&'a str),
}

/// A finished recording.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The program's status as a shell reports it; 0 for a process that was attached to.
    pub status: i32,
    /// What recorded.
    pub backend: Backend,
    /// The size of the file.
    pub size: u64,
    /// Why the recording does not hold all that ran.
    pub incomplete: Option<String>,
}
