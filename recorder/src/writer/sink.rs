//! Batches records into the file, for as long as there is room.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::file::RecordingFile;

/// Small records are gathered up to this size.
pub(super) const BATCH_SIZE: usize = 1 << 20;
/// Kept free below the size limit for the last record.
const END_RESERVE: u64 = 1024;
/// The disk's free space is looked up again after this many bytes, as others write there too.
const DISK_CHECK_INTERVAL: u64 = 16 << 20;

/// What other threads can see of a [`Sink`] while it waits for the disk.
#[derive(Default)]
pub(super) struct Gauge {
    pub size: AtomicU64,
    /// Why no more trace is taken.
    pub exhausted: OnceLock<String>,
}

/// The end of the file.
pub(super) struct Sink {
    pub gauge: Arc<Gauge>,
    file: RecordingFile,
    max_size: u64,
    /// Whole records that are not yet in the file.
    pending: Vec<u8>,
    /// Bytes of trace so far, by stream.
    positions: FxHashMap<u32, u64>,
    /// The file may grow to this size before the disk is checked again.
    disk_allowance: u64,
    failure: Option<io::Error>,
}

impl Sink {
    pub fn new(file: RecordingFile, max_size: u64) -> Self {
        Sink {
            gauge: Arc::default(),
            file,
            max_size: max_size.saturating_sub(END_RESERVE),
            pending: Vec::new(),
            positions: FxHashMap::default(),
            disk_allowance: 0,
            failure: None,
        }
    }

    fn size(&self) -> u64 {
        self.file.size() + self.pending.len() as u64
    }

    /// How many bytes are known to fit.
    pub fn room(&self) -> u64 {
        self.max_size.min(self.disk_allowance).saturating_sub(self.size())
    }

    /// Whether `size` more bytes fit. If not, tracing is over.
    pub fn reserve(&mut self, size: u64) -> bool {
        let end = self.size().saturating_add(size);
        if end > self.disk_allowance {
            let room = self.file.size().saturating_add(self.file.room_on_disk());
            self.disk_allowance = room.min(end.saturating_add(DISK_CHECK_INTERVAL));
        }
        let reason = match end {
            end if end > self.max_size => "the recording reached --max-size",
            end if end > self.disk_allowance => "the disk is nearly full",
            _ => return true,
        };
        self.gauge.exhausted.get_or_init(|| reason.to_owned());
        false
    }

    /// Counts more bytes of a stream, and returns how many it had.
    pub fn advance(&mut self, stream: u32, length: u64) -> u64 {
        let position = self.positions.entry(stream).or_default();
        std::mem::replace(position, *position + length)
    }

    /// Takes whole records, if they fit.
    pub fn push(&mut self, records: &[u8]) {
        if !records.is_empty() && self.failure.is_none() && self.reserve(records.len() as u64) {
            self.pending.extend_from_slice(records);
            if self.pending.len() >= BATCH_SIZE {
                self.flush();
            }
        }
    }

    pub fn flush(&mut self) {
        self.flush_with(&[], &[], &[]);
    }

    /// Writes what is pending, then a record whose room is reserved, without copying its payload.
    pub fn flush_with(&mut self, record: &[u8], payload: &[u8], padding: &[u8]) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(record);
        self.attempt(|file| file.append(&[&pending, payload, padding]));
        pending.clear();
        self.pending = pending;
        self.gauge.size.store(self.size(), Relaxed);
    }

    /// Takes the place of the previous recording, unless writing has failed.
    pub fn install(&mut self) {
        self.attempt(RecordingFile::install);
    }

    /// Writes the last record, also after a failure. Returns the size, or the first failure.
    pub fn close(mut self, end: &[u8]) -> io::Result<u64> {
        let ended = self.file.append(&[end]);
        self.attempt(|_| ended);
        self.install();
        let size = self.file.size();
        self.failure.map_or(Ok(()), Err).and(self.file.close()).map(|()| size)
    }

    fn attempt(&mut self, operation: impl FnOnce(&mut RecordingFile) -> io::Result<()>) {
        if self.failure.is_none()
            && let Err(error) = operation(&mut self.file)
        {
            self.gauge.exhausted.get_or_init(|| format!("writing failed: {error}"));
            self.failure = Some(error);
        }
    }
}
