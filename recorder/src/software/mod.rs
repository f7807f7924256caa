//! The software recorder: a binary translator that writes the packets that Intel PT would.
//!
//! The program runs from a code cache that it shares with the recorder, and logs its branches.
//!
//! ```text
//!  program's thread            its server thread            the tracer thread
//!  translated code --miss----> translator/                  signals, clone, exec and exit,
//!  runtime/        --log-----> trace/ --packets--> Writer   through ptrace (tracer/)
//! ```
//!
//! `docs/software-recorder.md` describes the design.

#[allow(unsafe_code, reason = "it holds assembly, and memory that the program shares")]
mod runtime;
mod server;
mod session;
mod space;
mod system_calls;
mod trace;
mod tracer;
mod translator;

use std::ffi::OsString;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ptprof_decoder::perf::layout::pt_config;

use self::session::Session;
pub(crate) use self::session::Settings;
use crate::clock::TscClock;
use crate::error::During;
use crate::os::launch::Launch;
use crate::writer::{Header, Writer};
use crate::{Error, Outcome, Output, Progress};

/// How often the size is reported, and Ctrl-Z looked for.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);
/// How often the file is brought up to date, in case the recorder is killed.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(1);

/// Runs `command` to its end under the translator.
pub(crate) fn record(
    command: &[OsString],
    output: &Output,
    settings: Settings,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Outcome, Error> {
    // A thread of its own waits for no children but the program, and takes the program with it
    // however it ends.
    std::thread::scope(|scope| {
        let tracer = std::thread::Builder::new().name("tracer".into());
        let tracer = tracer.spawn_scoped(scope, || supervise(command, output, settings, progress));
        tracer.during("start a thread")?.join().unwrap_or_else(|it| std::panic::resume_unwind(it))
    })
}

fn supervise(
    command: &[OsString],
    output: &Output,
    settings: Settings,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Outcome, Error> {
    let mut launch = Launch::hold(command)?;
    let clock = TscClock::estimate();
    let mut header = Header::software(command, launch.pid(), clock);
    if !settings.compress_returns {
        header.config |= pt_config::NORETCOMP;
    }
    let session = Arc::new(Session::new(Writer::create(output, header)?, clock, settings));
    tracer::attach(launch.pid())?;
    launch.shield.defer_stops();
    launch.release();

    let ending = std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        let (session, launch) = (&session, &launch);
        scope.spawn(move || {
            let mut has_told = false;
            let mut caught_up = Instant::now();
            while ended.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if caught_up.elapsed() >= CATCH_UP_INTERVAL {
                    session.writer.catch_up();
                    caught_up = Instant::now();
                }
                progress(Progress::Size(session.writer.size()));
                if let Some(reason) = session.why_not_tracing().filter(|_| !has_told) {
                    let notice = format!("{reason}: the program runs on without being traced");
                    progress(Progress::Notice(&notice));
                    has_told = true;
                }
                if session.is_program_stopped() {
                    launch.shield.stop_if_requested();
                }
            }
        });
        tracer::run(session, launch)
    });

    let session = Arc::into_inner(session).expect("every thread that shared it has ended");
    let incomplete = session.why_incomplete();
    let (writer, failure) = session.end();
    if let Some(failure) = failure {
        if ending.has_started {
            writer.finish(failure.exit_status().into(), Some(failure.to_string()))?;
        }
        return Err(failure);
    }
    launch.exec_result()?;
    writer.finish(ending.status, incomplete)
}

/// A panic ends the recording, and what it left behind is only used to wind down.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
