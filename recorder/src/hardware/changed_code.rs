//! Copies code that no file holds: patched text, and generated code that was made read-only.
//!
//! The kernel reports each `mmap` and `mprotect` that leaves memory executable, but no writes,
//! and the program runs on meanwhile. So a copy counts only if the memory was read-only and no
//! later report had touched it when the copy ended. Any other change is recorded as unknown.
//!
//! ```text
//! mprotect(RWX)      mprotect(RX)     copy     no report since?
//!      │── window ────────│────────────┴──────────┴─────
//!       bytes that changed   the copy holds from here on
//!       are unknown here
//! ```

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use ptprof_decoder::Extension;
use rustc_hash::FxHashMap;

use crate::os::PAGE_SIZE;
use crate::procfs::{self, ANONYMOUS, Mapping, PageMap};
use crate::writer::open_mapped;

/// Larger ranges are unknown, since copying them would keep the rings waiting.
const MAX_COPY: u64 = 256 << 20;
/// Text that stays writable for this long is unknown, so that the file says so in good time.
const MAX_WINDOW_NS: u64 = 1_000_000_000;
const WHOLE_PAGE: Range<u64> = 0..PAGE_SIZE;

/// A file at a load address.
type Placement = (u64, u64);

fn placement(mapping: &Mapping) -> Placement {
    (mapping.inode, mapping.start.wrapping_sub(mapping.offset))
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// A page of text that has been writable.
#[derive(Clone)]
struct Page {
    placement: Placement,
    /// Offsets at which it may differ from the file.
    changed: Vec<Range<u64>>,
    /// When it was reported writable, since it was last copied.
    windows: Vec<u64>,
}

#[derive(Clone, Default)]
struct Process {
    /// The executable mappings of files since exec.
    texts: FxHashMap<Placement, Vec<Range<u64>>>,
    pages: BTreeMap<u64, Page>,
    /// When the oldest window that may still be open began.
    oldest_window: Option<u64>,
    /// Its anonymous code is then left to the jitdump.
    has_jitdump: bool,
}

/// A read-only mapping that is to be copied.
struct Copy {
    pid: u32,
    tid: u32,
    mapping: Mapping,
    time_ns: u64,
    /// Whether its code is unknown without the copy. If not, the file is presumed to hold it.
    is_needed: bool,
    bytes: Option<Vec<u8>>,
}

/// Follows the mappings of all traced processes, which it must be told of in order of time.
#[derive(Default)]
pub(super) struct ChangedCode {
    processes: FxHashMap<u32, Process>,
    copies: Vec<Copy>,
    /// For the recording. They belong after the mappings that led to them.
    pub records: Vec<u8>,
}

impl ChangedCode {
    pub fn fork(&mut self, pid: u32, parent_pid: u32, time_ns: u64) {
        let mut child = self.processes.get(&parent_pid).cloned().unwrap_or_default();
        child.pages.values_mut().for_each(|page| page.windows.fill(time_ns));
        child.has_jitdump = false;
        self.processes.insert(pid, child);
    }

    /// The process ended or called exec, so what has not been copied never will be.
    pub fn end(&mut self, pid: u32, is_exec: bool) {
        // After an exit, a copy that was taken in time is still good.
        self.abandon_copies(|copy| copy.pid == pid && (is_exec || copy.bytes.is_none()));
        self.accept_copies(|copy| copy.pid == pid);
        self.abandon_windows(pid, 0..u64::MAX, |_| true);
        self.processes.remove(&pid);
    }

    pub fn end_all(&mut self) {
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            self.end(pid, false);
        }
    }

    pub fn note_jitdump(&mut self, pid: u32) {
        self.processes.entry(pid).or_default().has_jitdump = true;
    }

    pub fn map(&mut self, pid: u32, tid: u32, mapping: &Mapping, time_ns: u64) {
        let (range, placement) = (mapping.range(), placement(mapping));
        self.abandon_copies(|copy| copy.pid == pid && overlap(&copy.mapping.range(), &range));
        self.abandon_windows(pid, range.clone(), |page| page.placement != placement);
        let process = self.processes.entry(pid).or_default();
        let is_writable = mapping.prot & libc::PROT_WRITE as u32 != 0;
        let mut is_needed = true;
        if mapping.inode != 0 {
            // Part of a text is reported again after mprotect; all of it also after dlopen.
            let texts = process.texts.entry(placement).or_default();
            is_needed = texts.iter().any(|text| overlap(text, &range) && *text != range)
                || process.pages.range(range.clone()).any(|(_, page)| page.placement == placement);
            if !texts.iter().any(|text| text.start <= range.start && range.end <= text.end) {
                texts.push(range.clone());
            }
            if !is_writable && mapping.is_volatile() {
                return;
            }
        } else if mapping.path.as_os_str() != ANONYMOUS || process.has_jitdump {
            return;
        }
        let is_anonymous_and_volatile = mapping.inode == 0 && mapping.is_volatile();
        if is_anonymous_and_volatile || (mapping.length > MAX_COPY && (is_needed || is_writable)) {
            unknown(&mut self.records, pid, range, time_ns);
        } else if is_writable {
            for address in range.step_by(PAGE_SIZE as usize) {
                let fresh = || Page { placement, changed: Vec::new(), windows: Vec::new() };
                let page = process.pages.entry(address).or_insert_with(fresh);
                if page.placement != placement {
                    *page = fresh();
                }
                page.windows.push(time_ns);
            }
            process.oldest_window.get_or_insert(time_ns);
        } else if mapping.length <= MAX_COPY {
            let mapping = mapping.clone();
            self.copies.push(Copy { pid, tid, mapping, time_ns, is_needed, bytes: None });
        }
    }

    /// Whether [`ChangedCode::advance`] has more to do at once.
    pub fn is_busy(&self) -> bool {
        !self.copies.is_empty()
    }

    /// Accepts the copies of the previous call, and takes new ones. Every report from before
    /// `now_ns` must have been passed on, and `now_ns` read after the previous call.
    pub fn advance(&mut self, now_ns: u64) {
        self.accept_copies(|_| true);
        for copy in &mut self.copies {
            if procfs::Stat::of(copy.tid).is_none_or(|thread| thread.is_exiting) {
                copy.tid = copy.pid;
            }
            let range = copy.mapping.range();
            let is_written = || PageMap::open(copy.tid)?.has_private_pages(range.clone());
            if copy.is_needed || is_written().unwrap_or(false) {
                let bytes = procfs::read_memory(copy.tid, range).ok();
                copy.bytes = bytes.filter(|_| is_still_read_only(copy.tid, &copy.mapping));
            }
        }
        self.abandon_copies(|copy| copy.bytes.is_none());

        let is_overdue = |since: &u64| now_ns.saturating_sub(*since) > MAX_WINDOW_NS;
        let overdue =
            self.processes.iter().filter(|(_, it)| it.oldest_window.iter().any(is_overdue));
        for pid in Vec::from_iter(overdue.map(|(&pid, _)| pid)) {
            self.abandon_windows(pid, 0..u64::MAX, |page| page.windows.iter().any(is_overdue));
            let process = self.processes.entry(pid).or_default();
            process.oldest_window =
                process.pages.values().flat_map(|page| &page.windows).min().copied();
        }
    }

    fn accept_copies(&mut self, select: impl Fn(&Copy) -> bool) {
        let taken = self.copies.extract_if(.., |copy| copy.bytes.is_some() && select(copy));
        for copy in Vec::from_iter(taken) {
            let Copy { pid, tid, ref mapping, time_ns, .. } = copy;
            let bytes = copy.bytes.as_deref().unwrap_or_default();
            let mut code = |range: Range<u64>, time_ns| {
                let (address, bytes) =
                    (mapping.start + range.start, &bytes[range.start as usize..range.end as usize]);
                Extension::Code { pid, address, time_ns, bytes }.encode(&mut self.records);
            };
            if mapping.inode == 0 {
                let used =
                    bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last as u64 + 1);
                code(0..used.next_multiple_of(PAGE_SIZE), time_ns);
                continue;
            }
            let Some(original) = read_original(tid, mapping) else {
                self.abandon(&copy);
                continue;
            };
            differences(bytes, &original).for_each(|range| code(range, time_ns));
            let pages = &mut self.processes.entry(pid).or_default().pages;
            let pairs = bytes.chunks(PAGE_SIZE as usize).zip(original.chunks(PAGE_SIZE as usize));
            for (address, (now, original)) in mapping.range().step_by(PAGE_SIZE as usize).zip(pairs)
            {
                let changed = Vec::from_iter(differences(now, original));
                if let Some(before) = pages.remove(&address) {
                    for since in before.windows {
                        for range in before.changed.iter().chain(&changed) {
                            let range = address + range.start..address + range.end;
                            unknown(&mut self.records, pid, range, since);
                        }
                    }
                }
                if !changed.is_empty() {
                    let page = Page { placement: placement(mapping), changed, windows: Vec::new() };
                    pages.insert(address, page);
                }
            }
        }
    }

    fn abandon_copies(&mut self, select: impl Fn(&Copy) -> bool) {
        for copy in Vec::from_iter(self.copies.extract_if(.., |copy| select(copy))) {
            self.abandon(&copy);
        }
    }

    fn abandon(&mut self, copy: &Copy) {
        if !copy.is_needed {
            return;
        }
        let range = copy.mapping.range();
        self.abandon_windows(copy.pid, range.clone(), |_| true);
        unknown(&mut self.records, copy.pid, range.clone(), copy.time_ns);
        if copy.mapping.inode != 0 {
            let (placement, changed) = (placement(&copy.mapping), vec![WHOLE_PAGE]);
            let page = Page { placement, changed, windows: Vec::new() };
            let pages = range.step_by(PAGE_SIZE as usize).map(|address| (address, page.clone()));
            self.processes.entry(copy.pid).or_default().pages.extend(pages);
        }
    }

    fn abandon_windows(&mut self, pid: u32, range: Range<u64>, select: impl Fn(&Page) -> bool) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        for (&address, page) in process.pages.range_mut(range).filter(|(_, page)| select(page)) {
            for since in page.windows.drain(..) {
                unknown(&mut self.records, pid, address..address + PAGE_SIZE, since);
                page.changed = vec![WHOLE_PAGE];
            }
        }
    }
}

fn unknown(records: &mut Vec<u8>, pid: u32, range: Range<u64>, time_ns: u64) {
    let (address, length) = (range.start, range.end - range.start);
    Extension::UnknownCode { pid, address, length, time_ns }.encode(records);
}

/// Memory that stops being executable is not reported, so it has to be looked at.
fn is_still_read_only(tid: u32, mapping: &Mapping) -> bool {
    let range = mapping.range();
    let now = procfs::mappings(tid).unwrap_or_default();
    let unchanged = now
        .iter()
        .filter(|now| overlap(&now.range(), &range) && now.is_executable() && !now.is_volatile());
    let covered = unchanged.map(|now| now.range().end.min(range.end) - now.start.max(range.start));
    covered.sum::<u64>() == mapping.length
}

/// What the mapping would hold if nothing had written to it.
fn read_original(tid: u32, mapping: &Mapping) -> Option<Vec<u8>> {
    let file = open_mapped(tid, mapping)?;
    let length = file.metadata().ok()?.len().saturating_sub(mapping.offset).min(mapping.length);
    let mut bytes = vec![0; mapping.length as usize];
    file.read_exact_at(&mut bytes[..length as usize], mapping.offset).ok()?;
    Some(bytes)
}

/// The runs of offsets at which two equally long slices differ.
fn differences(a: &[u8], b: &[u8]) -> impl Iterator<Item = Range<u64>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let start = (offset..a.len()).find(|&index| a[index] != b[index])?;
        offset = (start..a.len()).find(|&index| a[index] == b[index]).unwrap_or(a.len());
        Some(start as u64..offset as u64)
    })
}
