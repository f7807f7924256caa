//! From a thread's log to its stream of packets in the recording.

#[allow(unsafe_code, reason = "it uses SSE2 and BMI")]
mod branches;
pub mod log;
mod packer;

use std::sync::Arc;

pub use self::packer::Packer;
use super::session::Session;
use crate::os::cpu::now_tsc;
use crate::writer::Room;

/// One thread's trace. It goes on across `exec`.
pub struct Stream {
    session: Arc<Session>,
    index: u32,
    tid: u32,
    pub packer: Packer,
    /// Bytes of the oldest segment that were packed before the thread handed it over.
    pub packed_early: u64,
}

impl Stream {
    pub fn new(session: &Arc<Session>, tid: u32) -> Self {
        let index = session.next_stream_index();
        let packer = Packer::new(session.settings.compress_returns);
        Stream { session: Arc::clone(session), index, tid, packer, packed_early: 0 }
    }

    /// Writes the packets out if there are at least `size` bytes of them.
    pub fn flush_above(&mut self, size: usize) {
        let packets = self.packer.packets();
        if packets.len() >= size {
            let now = now_tsc();
            let room = self.session.writer.trace(self.index, self.tid, None, now, packets);
            if let Room::Exhausted(reason) = room {
                self.session.stop_tracing(reason);
            }
            self.packer.clear();
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.flush_above(1);
    }
}
