//! Records a program with Intel Processor Trace, or in software where there is none.
//!
//! Start with [`record`]. Either way the result is one perf.data file that carries the code
//! that ran.

// It is allowed in `os`, in the memory shared with a translated program, and in the loop that
// packs branches.
#![deny(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("recording needs x86-64 Linux; ptprof-decoder and ptprof-analysis do not");

mod clock;
mod doctor;
mod error;
mod hardware;
mod import;
mod jit;
mod options;
#[allow(unsafe_code, reason = "it wraps system calls")]
mod os;
mod procfs;
mod software;
mod writer;

pub use doctor::{Diagnosis, Finding, diagnose};
pub use error::Error;
use hardware::Failure;
pub use import::{Import, import};
pub use options::{BackendChoice, HardwareOptions, Options, Outcome, Output, Progress, Target};

/// Records `target` until it ends. Left to choose a backend, it says which it took and why.
///
/// Meanwhile it handles the process's SIGINT, SIGTERM, SIGHUP and SIGQUIT and reaps its children,
/// so a process makes one recording at a time.
pub fn record(
    target: Target,
    options: &Options,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Outcome, Error> {
    let mut why_software = None;
    if options.backend != BackendChoice::Software {
        match hardware::record(&target, options, progress) {
            Err(Failure::Unavailable(problem)) => why_software = Some(problem),
            Err(Failure::Error(error)) => return Err(error),
            Ok(outcome) => {
                if options.backend == BackendChoice::Auto {
                    progress(Progress::Notice("recorded with Intel PT, which this machine has"));
                }
                return Ok(outcome);
            }
        }
    }
    let needs_hardware = match (&target, options.backend) {
        (Target::Process { .. }, _) => Some("--pid"),
        (_, BackendChoice::Hardware) => Some("--backend hardware"),
        _ => options.hardware.first_given(),
    };
    let (Target::Command(command), None) = (&target, needs_hardware) else {
        let option = needs_hardware.unwrap_or_default();
        return Err(match why_software {
            Some(problem) if problem.fix().is_some() => problem.into(),
            Some(problem) => Error::Refused(format!("{problem}: record without {option}")),
            None => {
                Error::Refused(format!("{option} needs Intel PT: leave out --backend software"))
            }
        });
    };
    let settings = software::Settings { compress_returns: !options.no_return_compression };
    let outcome = software::record(command, &options.output, settings, progress)?;
    if let Some(problem) = why_software {
        let fix = problem.fix().map(|fix| format!("; for Intel PT, {fix}")).unwrap_or_default();
        progress(Progress::Notice(&format!("recorded in software, because {problem}{fix}")));
    }
    Ok(outcome)
}
