//! The hardware recorder: Intel PT through `perf_event_open`.
//!
//! ```text
//! processor ─> rings ─> session loop ─> backlog ─> writer's thread ─> file
//!   (tracer)              │  stream: packets, losses, snapshots
//!                         │  changes: threads, objects, changed code
//!                         └─ program: paused while the backlog is long
//! ```

mod backlog;
mod changed_code;
mod changes;
mod examine;
mod filter;
mod kernel;
mod pmu;
mod problem;
mod program;
mod session;
mod side_band;
mod stream;
mod tracer;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use ptprof_decoder::Backend;
use ptprof_decoder::perf::layout::pt_config;
use rustc_hash::FxHashSet;

use self::backlog::Backlog;
pub(crate) use self::examine::examine;
use self::filter::Filters;
use self::kernel::KernelImage;
use self::pmu::Pmu;
pub(crate) use self::problem::Problem;
use self::program::Program;
use self::session::{Session, Subject};
use self::tracer::{Settings, Tracer};
use crate::error::{During, Error};
use crate::options::{Options, Outcome, Progress, Target};
use crate::os::launch::Launch;
use crate::os::signals::Shield;
use crate::procfs;
use crate::writer::{Header, Writer};

/// Why the hardware recorder gave up.
pub(crate) enum Failure {
    /// Nothing has run or been written, so the software recorder can take over.
    Unavailable(Problem),
    Error(Error),
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Failure::Unavailable(problem)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Error(error)
    }
}

pub(crate) fn record(
    target: &Target,
    options: &Options,
    progress: &dyn Fn(Progress),
) -> Result<Outcome, Failure> {
    let pmu = Pmu::discover()?;
    let filters = Filters::resolve(target, options, pmu.filter_count())?;
    let settings = Settings {
        event_type: pmu.event_type,
        config: pmu.config(options.hardware.cycles)?
            | if options.no_return_compression { pt_config::NORETCOMP } else { 0 },
        traces_kernel: options.hardware.kernel,
        is_snapshot: options.hardware.snapshot,
        starts_at_exec: matches!(target, Target::Command(_)),
        filter: filters.for_kernel.clone(),
        buffer_size: options.hardware.buffer_size,
    };
    let (mut subject, tracer, command) = match *target {
        Target::Command(ref command) => {
            let launch = Launch::hold(command)?;
            let tracer = Tracer::open(&settings, launch.pid())?;
            (Subject::Launched(Program::new(launch)), tracer, command.clone())
        }
        Target::Process { pid: tid, duration } => {
            let pid = procfs::status_field(tid, "Tgid").and_then(|pid| pid.parse().ok());
            let pid = pid.ok_or(Problem::NoProcess(tid))?;
            let subject = Subject::Attached { pid, shield: Shield::raise(None), duration };
            (subject, attach(&settings, pid)?, command_of(pid))
        }
    };
    if settings.is_snapshot {
        subject.shield().accept_snapshot_requests();
    }
    let kernel = settings.traces_kernel.then(KernelImage::capture).transpose()?;
    let header = Header {
        filters: options.hardware.filters.join(OsStr::new(", ")).to_string_lossy().into(),
        address_filters: filters.for_readers.clone(),
        config: settings.config,
        clock: Some(tracer.clock),
        tsc_ctc_ratio: pmu.tsc_ctc_ratio(),
        max_nonturbo_ratio: pmu.max_nonturbo_ratio(),
        cpu: Some(pmu::processor()),
        is_per_cpu: true,
        is_snapshot: settings.is_snapshot,
        traces_kernel: settings.traces_kernel,
        ..Header::new(Backend::Hardware, &command, subject.pid())
    };
    let writer = Writer::create(&options.output, header)?;
    if let Some(kernel) = kernel {
        kernel.write(&writer);
    }
    let incomplete = std::thread::scope(|scope| {
        let backlog = Backlog::spawn(scope, &writer);
        if let Subject::Launched(program) = &mut subject {
            program.launch.release();
            program.launch.exec_result()?;
        }

        let session = Session::new(&mut subject, &options.hardware, &writer, tracer, backlog);
        session.run(progress).during("trace the program")
    });
    let status = match &mut subject {
        Subject::Launched(program) => program.wait(),
        Subject::Attached { .. } => 0,
    };
    Ok(writer.finish(status, incomplete?)?)
}

/// Opens events for every thread of a running process.
fn attach(settings: &Settings, pid: u32) -> Result<Tracer, Problem> {
    let mut tracer: Option<Tracer> = None;
    let mut seen = FxHashSet::default();
    // A thread that starts meanwhile is in the next listing, unless it inherited the events. A
    // program that keeps starting threads has them all inherit after a few rounds.
    for _ in 0..8 {
        let mut threads = procfs::threads(pid).unwrap_or_default();
        threads.retain(|&tid| seen.insert(tid));
        if threads.is_empty() {
            break;
        }
        for tid in threads {
            match &mut tracer {
                Some(tracer) => tracer.follow(tid)?,
                None => match Tracer::open(settings, tid) {
                    Err(Problem::NoProcess(_)) => {}
                    opened => tracer = Some(opened?),
                },
            }
        }
    }
    tracer.ok_or(Problem::NoProcess(pid))
}

fn command_of(pid: u32) -> Vec<OsString> {
    let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let arguments = line.strip_suffix(&[0]).unwrap_or(&line).split(|&byte| byte == 0);
    arguments.map(|argument| OsStr::from_bytes(argument).into()).collect()
}
