//! What JIT compilers publish about their code: perf maps and jitdumps.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use ptprof_decoder::{Extension, NamesKind, jitdump};

use crate::clock::{Reading, TscClock};
use crate::procfs::{self, Mapping};
use crate::writer::open_mapped;

/// Only this much of either kind of file is read.
const MAX_SIZE: u64 = 1 << 30;

/// The text of `/tmp/perf-PID.map`, if this process wrote one. `started` is when the recording
/// began, which stands in for the start of a process that is gone.
pub(crate) fn perf_map(pid: u32, started: SystemTime) -> Option<Vec<u8>> {
    // A process in a container uses its own id and its own /tmp.
    let own_ids = procfs::status_field(pid, "NSpid").unwrap_or(pid.to_string());
    let inner = format!("/tmp/perf-{}.map", own_ids.split_whitespace().next_back()?);
    let paths = [procfs::seen_from(pid, Path::new(&inner)), format!("/tmp/perf-{pid}.map").into()];
    let started = procfs::Stat::of(pid).and_then(|stat| stat.started()).unwrap_or(started);
    // Anyone may write to /tmp, and an earlier process may have had this id.
    let owner = |process| fs::metadata(format!("/proc/{process}")).map(|it| it.uid()).ok();
    let owners = [owner(pid), owner(std::process::id())];
    // File times come from a clock that lags by up to a tick.
    let is_fresh = |modified: SystemTime| modified + Duration::from_millis(20) >= started;
    let path = paths.iter().find(|path| {
        fs::symlink_metadata(path).is_ok_and(|file| {
            file.is_file()
                && owners.contains(&Some(file.uid()))
                && file.modified().is_ok_and(is_fresh)
        })
    })?;
    let mut text = Vec::new();
    procfs::open_regular(path).ok()?.take(MAX_SIZE).read_to_end(&mut text).ok()?;
    Some(text)
}

/// A jitdump that is being written.
pub(crate) struct Jitdump {
    file: File,
    /// The recording's clock, if it needs the code as well as the names.
    clock: Option<TscClock>,
    /// Relate the dump's clock, which NTP steers, to the TSC.
    readings: Vec<Reading>,
    size_read: u64,
    loads_read: usize,
}

impl Jitdump {
    /// A runtime announces its jitdump by mapping it.
    pub fn open(tid: u32, mapping: &Mapping, clock: Option<TscClock>) -> Option<Self> {
        let file = jitdump::is_jitdump(&mapping.path).then(|| open_mapped(tid, mapping))??;
        Some(Jitdump { file, clock, readings: Vec::new(), size_read: 0, loads_read: 0 })
    }

    /// The records for the functions that were logged since the previous call. A move refers to
    /// an earlier load, so the whole file is read; unless `is_last`, only once it has grown by
    /// an eighth, which keeps the total linear.
    pub fn read(&mut self, pid: u32, is_last: bool) -> Vec<u8> {
        self.readings.push(Reading::now());
        let (mut records, mut names) = (Vec::new(), Vec::new());
        let size = self.file.metadata().map_or(0, |file| file.len().min(MAX_SIZE));
        if size <= self.size_read + if is_last { 0 } else { self.size_read / 8 } {
            return records;
        }
        let mut dump = vec![0; size as usize];
        if self.file.read_exact_at(&mut dump, 0).is_err() {
            return records;
        }
        self.size_read = size;
        for load in jitdump::loads(&dump).skip(self.loads_read) {
            self.loads_read += 1;
            load.write_name(&mut names);
            if let Some(clock) = self.clock {
                let time_ns = match jitdump::has_tsc_times(&dump) {
                    true => clock.to_ns(load.time),
                    false => self.convert_monotonic(load.time, clock),
                };
                let (address, bytes) = (load.address, load.code);
                Extension::Code { pid, address, time_ns, bytes }.encode(&mut records);
            }
        }
        Extension::Names { pid, kind: NamesKind::PerfMap, bytes: &names }.encode(&mut records);
        records
    }

    /// Between two readings the clocks' difference is interpolated; outside, it is constant.
    fn convert_monotonic(&self, time: u64, clock: TscClock) -> u64 {
        let next = self.readings.partition_point(|reading| reading.monotonic_ns < time);
        let before = self.readings[next.saturating_sub(1)];
        let after = self.readings.get(next).unwrap_or(&before);
        let lead = |reading: &Reading| clock.to_ns(reading.tsc).wrapping_sub(reading.monotonic_ns);
        let drift = lead(after).wrapping_sub(lead(&before)) as i64 as f64;
        let span = (after.monotonic_ns - before.monotonic_ns).max(1) as f64;
        let share = time.saturating_sub(before.monotonic_ns) as f64 / span;
        time.wrapping_add(lead(&before)).wrapping_add_signed((drift * share) as i64)
    }
}
