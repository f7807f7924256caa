//! Records a program with Intel Processor Trace, or in software where there is none.
//!
//! Start with [`record`]. Either way the result is one perf.data file that carries the code
//! that ran.

mod clock;
mod error;
mod jit;
mod launch;
mod options;
mod procfs;
mod signals;
mod software;
mod writer;

pub use error::Error;
pub use options::{BackendChoice, HardwareOptions, Options, Outcome, Output, Progress, Target};

/// Records `target` until it ends.
///
/// Meanwhile it handles the process's SIGINT, SIGTERM, SIGHUP and SIGQUIT and reaps its children,
/// so a process makes one recording at a time.
pub fn record(
    target: Target,
    options: &Options,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Outcome, Error> {
    match target {
        Target::Command(command) => software::record(&command, &options.output, progress),
        Target::Process { .. } => Err(Error::Refused("--pid needs Intel PT".into())),
    }
}
