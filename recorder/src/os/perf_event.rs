//! perf events and their rings, behind a safe interface.

use std::cell::Cell;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr, perf_event_mmap_page};
use perf_event_open_sys::{ioctls, perf_event_open};
use ptprof_decoder::TscConversion;

use super::{PAGE_SIZE, checked};
use crate::clock::TscClock;

/// An event of one thread, and of those that it starts, on one CPU.
pub struct Event(File);

impl Event {
    pub fn open(mut attr: perf_event_attr, tid: u32, cpu: u32) -> io::Result<Self> {
        attr.size = size_of::<perf_event_attr>() as u32;
        let flags = PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attr` is valid for its stated size, and nothing else owns the new descriptor.
        unsafe {
            let fd = checked(perf_event_open(&mut attr, tid as i32, cpu as i32, -1, flags))?;
            Ok(Event(File::from_raw_fd(fd)))
        }
    }

    /// Reaches the inherited copies too.
    pub fn set_enabled(&self, is_enabled: bool) -> io::Result<()> {
        let request = if is_enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: neither request takes a pointer.
        checked(unsafe { request(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Sends this event's records and trace to the rings of `owner`.
    pub fn share_rings_of(&self, owner: &Event) -> io::Result<()> {
        // SAFETY: the request takes a descriptor.
        checked(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), owner.0.as_raw_fd()) }).map(drop)
    }

    pub fn set_filter(&self, filter: &str) -> io::Result<()> {
        let filter = CString::new(filter)?;
        // SAFETY: the kernel only reads the string, which outlives the call.
        checked(unsafe { ioctls::SET_FILTER(self.0.as_raw_fd(), filter.as_ptr().cast_mut()) })
            .map(drop)
    }
}

/// Sleeps until a ring needs draining, a signal comes or `timeout` passes. Tells for each event
/// whether its threads have all ended.
pub fn wait<'a>(events: impl Iterator<Item = &'a Event>, timeout: Duration) -> Vec<bool> {
    let request =
        |event: &Event| libc::pollfd { fd: event.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    let mut requests: Vec<_> = events.map(request).collect();
    // SAFETY: the pointer and length describe `requests`. A failure leaves `revents` zero.
    unsafe { libc::poll(requests.as_mut_ptr(), requests.len() as _, timeout.as_millis() as _) };
    requests.iter().map(|request| request.revents & libc::POLLHUP != 0).collect()
}

/// A control page and a ring of records.
pub struct RecordRing {
    map: MmapRaw,
    was_full: Cell<bool>,
}

impl RecordRing {
    /// `size` is a power of two, of at least a page.
    pub fn map(event: &Event, size: u64) -> io::Result<Self> {
        let map = MmapOptions::new().len((PAGE_SIZE + size) as usize).map_raw(&event.0)?;
        Ok(RecordRing { map, was_full: Cell::new(false) })
    }

    fn size(&self) -> u64 {
        self.map.len() as u64 - PAGE_SIZE
    }

    /// The positions of the records that wait.
    fn waiting(&self) -> Range<u64> {
        let read = |offset| self.word(offset).load(Ordering::Acquire);
        read(offset_of!(perf_event_mmap_page, data_tail))
            ..read(offset_of!(perf_event_mmap_page, data_head))
    }

    /// Whether it is more than half full.
    pub fn is_crowded(&self) -> bool {
        let waiting = self.waiting();
        waiting.end - waiting.start > self.size() / 2
    }

    /// Whether records may have been dropped after the last one that was drained. The kernel
    /// reports a loss only together with the next record.
    pub fn may_have_dropped(&self) -> bool {
        self.was_full.get()
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers pass the offset of a `u64` of the control page, which lives as long as
        // `self`, and which the kernel accesses a word at a time.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    /// Appends every record that is waiting, and frees their room.
    pub fn drain_into(&self, records: &mut Vec<u8>) {
        const LARGEST_RECORD: u64 = libc::PATH_MAX as u64 + 128;
        let Range { start, end } = self.waiting();
        if start != end {
            self.was_full.set(end - start + LARGEST_RECORD > self.size());
            copy_ring(&self.map, PAGE_SIZE as usize, start, end - start, records);
            self.word(offset_of!(perf_event_mmap_page, data_tail)).store(end, Ordering::SeqCst);
        }
    }

    /// How the kernel's timestamps follow from the TSC, if they do.
    pub fn clock(&self) -> Option<TscClock> {
        const HAS_TIME_ZERO: u64 = 1 << 4;
        // SAFETY: as in `word`, for a `u32`.
        let lock = unsafe {
            let offset = offset_of!(perf_event_mmap_page, lock);
            AtomicU32::from_ptr(self.map.as_mut_ptr().add(offset).cast())
        };
        let read = |offset| self.word(offset).load(Ordering::Acquire);
        loop {
            let sequence = lock.load(Ordering::Acquire);
            let capabilities = read(offset_of!(perf_event_mmap_page, __bindgen_anon_1));
            // `pmc_width`, `time_shift` and `time_mult` share a word.
            let scale = read(offset_of!(perf_event_mmap_page, pmc_width));
            let zero = read(offset_of!(perf_event_mmap_page, time_zero));
            if sequence % 2 == 0 && sequence == lock.load(Ordering::Acquire) {
                let (shift, mult) = (u32::from((scale >> 16) as u16), scale >> 32);
                let clock = TscClock(TscConversion { shift, mult, zero });
                return (capabilities & HAS_TIME_ZERO != 0).then_some(clock);
            }
        }
    }
}

/// The AUX ring that the processor writes packets to, and the records that go with it.
pub struct TraceRing {
    // Declared first, as it must be unmapped first.
    packets: MmapRaw,
    pub records: RecordRing,
}

impl TraceRing {
    /// `size` is a power of two, of at least a page. A ring that `overwrites` never fills.
    pub fn map(
        event: &Event,
        records: RecordRing,
        size: u64,
        overwrites: bool,
    ) -> io::Result<Self> {
        let offset = records.map.len() as u64;
        records.word(offset_of!(perf_event_mmap_page, aux_offset)).store(offset, Ordering::SeqCst);
        records.word(offset_of!(perf_event_mmap_page, aux_size)).store(size, Ordering::SeqCst);
        let mut options = MmapOptions::new();
        options.offset(offset).len(size as usize);
        let packets = if overwrites {
            options.map_raw_read_only(&event.0)
        } else {
            options.map_raw(&event.0)
        };
        Ok(TraceRing { packets: packets?, records })
    }

    pub fn size(&self) -> u64 {
        self.packets.len() as u64
    }

    /// How many bytes have been written; in a ring that overwrites, only modulo its size. It
    /// moves when tracing pauses, so it is at the end of a packet unless the ring filled.
    pub fn head(&self) -> u64 {
        self.records.word(offset_of!(perf_event_mmap_page, aux_head)).load(Ordering::Acquire)
    }

    /// Copies bytes that the processor has finished with.
    pub fn copy(&self, start: u64, length: u64) -> Vec<u8> {
        let mut packets = Vec::with_capacity(length as usize);
        copy_ring(&self.packets, 0, start, length, &mut packets);
        packets
    }

    /// Lets the processor reuse everything before `tail`.
    pub fn free(&self, tail: u64) {
        fence(Ordering::SeqCst);
        self.records.word(offset_of!(perf_event_mmap_page, aux_tail)).store(tail, Ordering::SeqCst);
    }
}

/// Appends bytes of the ring that fills `map` from `offset` on.
fn copy_ring(map: &MmapRaw, offset: usize, start: u64, length: u64, out: &mut Vec<u8>) {
    let size = map.len() - offset;
    let (start, length) = (start as usize % size, (length as usize).min(size));
    let first = length.min(size - start);
    for (start, length) in [(start, first), (0, length - first)] {
        // SAFETY: the range is inside the mapping, and is not written until the caller frees it
        // or enables the event again.
        out.extend_from_slice(unsafe {
            std::slice::from_raw_parts(map.as_ptr().add(offset + start), length)
        });
    }
}
