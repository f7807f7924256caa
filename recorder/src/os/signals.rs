//! Signals while recording: the program starts as if ptprof were not there, and ptprof outlives
//! it to finish the file.

use std::mem::zeroed;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

use libc::{SIG_DFL, SIG_IGN, c_int, c_void, sighandler_t};

/// The signals that ask a program to end.
const ENDING: [c_int; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
const ALL: std::ops::RangeInclusive<c_int> = 1..=64;

/// What this process inherited.
pub(crate) struct Inherited {
    ignored: u64,
    mask: libc::sigset_t,
    closed_streams: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

/// Runs before `main`, because Rust's runtime then ignores SIGPIPE and opens `/dev/null` on
/// closed standard streams.
#[used]
#[unsafe(link_section = ".init_array")]
static CAPTURE: extern "C" fn() = {
    extern "C" fn capture() {
        Inherited::get();
    }
    capture
};

impl Inherited {
    pub fn get() -> &'static Self {
        // SAFETY: these calls only read the process's state, into a zeroed plain structure.
        INHERITED.get_or_init(|| unsafe {
            let mut mask = zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &mut mask);
            let ignored = ALL.filter(|&signal| swap_disposition(signal, None) == SIG_IGN);
            Inherited {
                ignored: ignored.map(|signal| 1 << (signal - 1)).sum(),
                mask,
                closed_streams: [0, 1, 2].map(|fd| libc::fcntl(fd, libc::F_GETFD) == -1),
            }
        })
    }

    fn ignores(&self, signal: c_int) -> bool {
        self.ignored >> (signal - 1) & 1 != 0
    }

    /// Puts a forked child back into this state. Async-signal-safe.
    pub fn restore(&self) {
        for signal in ALL {
            swap_disposition(signal, Some(if self.ignores(signal) { SIG_IGN } else { SIG_DFL }));
        }
        // SAFETY: the mask is initialised, and nothing in the child uses the streams again.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.mask, std::ptr::null_mut());
            for fd in (0..3).filter(|&fd| self.closed_streams[fd]) {
                libc::close(fd as c_int);
            }
        }
    }
}

static PROGRAM: AtomicI32 = AtomicI32::new(0);
static END_REQUESTED: AtomicBool = AtomicBool::new(false);
static STOP_REQUESTED: AtomicBool = AtomicBool::new(false);
static SNAPSHOT_REQUESTED: AtomicBool = AtomicBool::new(false);

/// While it lives, a signal that would end ptprof is noted and passed to the program instead.
pub(crate) struct Shield(());

impl Shield {
    /// `program` is a child to pass signals on to.
    pub fn raise(program: Option<u32>) -> Self {
        PROGRAM.store(program.map_or(0, |pid| pid as i32), SeqCst);
        END_REQUESTED.store(false, SeqCst);
        for signal in ENDING {
            // Under `nohup` a hang-up must not end the recording.
            if signal != libc::SIGHUP || !Inherited::get().ignores(signal) {
                set_handler(signal, on_signal as *const () as sighandler_t);
            }
        }
        Shield(())
    }

    /// To be called once the program has been reaped, as its id may then be reused.
    pub fn forget_program(&self) {
        PROGRAM.store(0, SeqCst);
    }

    /// Whether a signal has asked for an end since the last call.
    pub fn take_end_request(&self) -> bool {
        END_REQUESTED.swap(false, SeqCst)
    }

    /// Keeps SIGTSTP from stopping ptprof at once: a traced program cannot get its own while
    /// its tracer is stopped.
    pub fn defer_stops(&self) {
        if !Inherited::get().ignores(libc::SIGTSTP) {
            set_handler(libc::SIGTSTP, on_signal as *const () as sighandler_t);
        }
    }

    /// Stops ptprof until SIGCONT, if a SIGTSTP has been deferred.
    pub fn stop_if_requested(&self) {
        if STOP_REQUESTED.swap(false, SeqCst) {
            set_handler(libc::SIGTSTP, SIG_DFL);
            // SAFETY: it touches no memory.
            unsafe { libc::raise(libc::SIGTSTP) };
            self.defer_stops();
        }
    }

    /// Makes SIGUSR2 a request for a snapshot.
    pub fn accept_snapshot_requests(&self) {
        extern "C" fn on_request(_: c_int) {
            SNAPSHOT_REQUESTED.store(true, SeqCst);
        }
        set_handler(libc::SIGUSR2, on_request as *const () as sighandler_t);
    }

    /// Whether SIGUSR2 has come since the last call.
    pub fn take_snapshot_request(&self) -> bool {
        SNAPSHOT_REQUESTED.swap(false, SeqCst)
    }
}

impl Drop for Shield {
    fn drop(&mut self) {
        self.forget_program();
        for signal in ENDING.into_iter().chain([libc::SIGTSTP]) {
            // Ignoring discards the Ctrl-C that ended the program, if no thread has taken it yet.
            set_handler(signal, SIG_IGN);
            set_handler(signal, if Inherited::get().ignores(signal) { SIG_IGN } else { SIG_DFL });
        }
    }
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    if signal == libc::SIGTSTP { &STOP_REQUESTED } else { &END_REQUESTED }.store(true, SeqCst);
    let program = PROGRAM.load(SeqCst);
    // SAFETY: the kernel passes a valid `info`; `kill` is async-signal-safe and errno is restored.
    unsafe {
        // The terminal's signals reach the whole process group, so the program has its own. Only
        // a hang-up may go to the session leader alone.
        let is_from_terminal = (*info).si_code == libc::SI_KERNEL
            && !(signal == libc::SIGHUP && libc::getsid(0) == libc::getpid());
        if program != 0 && !is_from_terminal {
            let errno = *libc::__errno_location();
            libc::kill(program, signal);
            *libc::__errno_location() = errno;
        }
    }
}

/// Makes a write past `ulimit -f` fail, where it would kill the recorder.
pub(crate) fn survive_file_size_limit() {
    set_handler(libc::SIGXFSZ, SIG_IGN);
}

/// An inherited ignored SIGCHLD would make the kernel discard the program's status.
pub(crate) fn keep_child_statuses() {
    if Inherited::get().ignores(libc::SIGCHLD) {
        set_handler(libc::SIGCHLD, SIG_DFL);
    }
}

/// Returns a signal's handler, and may replace it by a disposition. Unlike `sigaction` it also
/// reaches the two signals that the C library takes over when a thread starts.
fn swap_disposition(signal: c_int, new: Option<sighandler_t>) -> sighandler_t {
    const MASK_SIZE: usize = 8;
    // The kernel's structure: handler, flags, restorer and mask.
    let (new, mut old) = (new.map(|disposition| [disposition, 0, 0, 0]), [SIG_DFL; 4]);
    // SAFETY: both structures are valid, or null, for the call. A disposition needs no restorer.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new.as_ref(), &mut old, MASK_SIZE) };
    old[0]
}

fn set_handler(signal: c_int, handler: sighandler_t) {
    // SAFETY: `handler` is a disposition or one of this module's async-signal-safe functions.
    // The call fails harmlessly for signals that cannot be changed.
    unsafe {
        let flags = libc::SA_RESTART | libc::SA_SIGINFO;
        let action = libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..zeroed() };
        libc::sigaction(signal, &action, std::ptr::null_mut());
    }
}
