//! Why Intel PT cannot be used, and what fixes it. `doctor` and every failure share these words.

use std::io;

use crate::os::cpu::cpuid;

/// Something that stands in the way of the hardware recorder.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("this {0} processor has no Intel PT")]
    NotIntel(String),
    #[error("this virtual machine does not pass Intel PT through")]
    VirtualMachine,
    #[error("this processor has no Intel PT, which came with Broadwell and Goldmont")]
    OldProcessor,
    #[error("the kernel offers no intel_pt unit in /sys/bus/event_source/devices")]
    NoDriver,
    #[error("kernel.perf_event_paranoid is {found}, and this needs {needed} or less")]
    Paranoid { found: i32, needed: i32 },
    #[error("a sandbox or security policy forbids perf_event_open")]
    Forbidden,
    #[error("process {0} belongs to another user, or has more privileges")]
    ForeignProcess(u32),
    #[error("there is no process {0}")]
    NoProcess(u32),
    #[error("the lock limit is too low for trace buffers of {kib} KiB on each CPU")]
    LockLimit { kib: u64 },
    #[error("there is no memory for trace buffers of {0} KiB on each CPU")]
    NoMemory(u64),
    #[error("Intel PT is in use by another tracer")]
    Busy,
    #[error("there are too few file descriptors to follow every thread on every CPU")]
    TooManyFiles,
    #[error("the kernel's clock is not the TSC, so the trace cannot be given to its threads")]
    NoClock,
    #[error("this processor's Intel PT does not support {0}")]
    Unsupported(&'static str),
    #[error("the kernel refuses the Intel PT event: {0}")]
    Rejected(io::Error),
}

impl Problem {
    /// What to do about it; `None` where only another machine would help.
    pub fn fix(&self) -> Option<String> {
        Some(match self {
            Problem::NotIntel(_) | Problem::VirtualMachine | Problem::OldProcessor => return None,
            Problem::NoDriver => "boot a kernel with CONFIG_PERF_EVENTS and mount /sys".into(),
            Problem::Paranoid { needed, .. } => {
                format!("run `sudo sysctl kernel.perf_event_paranoid={needed}`")
            }
            Problem::Forbidden => "start the container with `--cap-add PERFMON`".into(),
            Problem::ForeignProcess(_) => "run ptprof with `sudo`".into(),
            Problem::NoProcess(_) => "look up its id with `pgrep -a NAME`".into(),
            Problem::LockLimit { kib } => raise_lock_limit(*kib),
            Problem::NoMemory(_) => "give a smaller --buffer-size".into(),
            Problem::Busy => "end the tracer that `pgrep -a 'perf|ptprof|gdb'` shows".into(),
            Problem::TooManyFiles => "run `sudo prlimit --nofile=1048576 --pid $$`".into(),
            Problem::NoClock => "boot with `tsc=reliable`".into(),
            Problem::Unsupported(option) => format!("leave out {option}"),
            Problem::Rejected(_) => "use Linux 4.3 or later".into(),
        })
    }

    /// Explains why sysfs has no `intel_pt`.
    pub fn missing_pmu() -> Self {
        let (vendor, features, extended) = (cpuid(0), cpuid(1), cpuid(7));
        let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
        let has_pt = vendor.eax >= 7 && extended.ebx >> 25 & 1 != 0;
        match name.as_flattened() {
            b"GenuineIntel" if has_pt => Problem::NoDriver,
            b"GenuineIntel" if features.ecx >> 31 != 0 => Problem::VirtualMachine,
            b"GenuineIntel" => Problem::OldProcessor,
            b"AuthenticAMD" => Problem::NotIntel("AMD".into()),
            other => Problem::NotIntel(String::from_utf8_lossy(other).trim().into()),
        }
    }

    /// Explains a failure of `perf_event_open` on thread `tid`.
    pub fn from_open(error: io::Error, tid: u32, traces_kernel: bool) -> Self {
        let paranoid = super::pmu::read_number("/proc/sys/kernel/perf_event_paranoid");
        let needed = if traces_kernel { 1 } else { 2 };
        // Reading this link takes the same right as tracing the process.
        let is_foreign = || {
            let link = std::fs::read_link(format!("/proc/{tid}/exe"));
            link.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
        };
        match (error.raw_os_error().unwrap_or(0), paranoid) {
            (libc::EACCES, Some(found)) if found > needed => Problem::Paranoid { found, needed },
            (libc::EACCES, _) if is_foreign() => Problem::ForeignProcess(tid),
            (libc::EACCES | libc::EPERM | libc::ENOSYS, _) => Problem::Forbidden,
            (libc::ESRCH, _) => Problem::NoProcess(tid),
            (libc::EBUSY, _) => Problem::Busy,
            (libc::EMFILE | libc::ENFILE, _) => Problem::TooManyFiles,
            _ => Problem::Rejected(error),
        }
    }
}

/// How to make room for trace buffers of `kib` KiB, with the side-band rings beside them.
pub(super) fn raise_lock_limit(kib: u64) -> String {
    format!("run `sudo sysctl kernel.perf_event_mlock_kb={}`", kib + 4096)
}

impl From<Problem> for crate::Error {
    fn from(problem: Problem) -> Self {
        let fix = problem.fix().map(|fix| format!(": {fix}")).unwrap_or_default();
        crate::Error::Refused(format!("{problem}{fix}"))
    }
}
