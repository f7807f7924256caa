//! `perf record -z`: the COMPRESSED records form one zstd stream of further records.

use zstd::stream::raw::{Decoder, InBuffer, Operation, OutBuffer};

use crate::error::Defect;
use crate::limits;

/// Holds the largest record twice, so there is always room to go on.
const WINDOW_SIZE: usize = 1 << 17;
/// Output that is allowed whatever the size of the input.
const FREE_OUTPUT: usize = 16 << 20;

pub(super) struct Decompressor {
    decoder: Decoder<'static>,
    /// Output that is not yet a whole record.
    pending: Vec<u8>,
    total_input: usize,
    total_output: usize,
}

impl Decompressor {
    pub fn new() -> Result<Self, Defect> {
        let pending = Vec::with_capacity(WINDOW_SIZE);
        Ok(Decompressor { decoder: Decoder::new()?, pending, total_input: 0, total_output: 0 })
    }

    /// Expands the payload of the record at `offset`. `consume` is shown the output, and tells how
    /// many bytes of it were whole records.
    pub fn feed(
        &mut self,
        payload: &[u8],
        offset: usize,
        mut consume: impl FnMut(&[u8]) -> Result<usize, Defect>,
    ) -> Result<(), Defect> {
        let mut input = InBuffer::around(payload);
        self.total_input += payload.len();
        loop {
            let kept = self.pending.len();
            let mut output = OutBuffer::around_pos(&mut self.pending, kept);
            let damaged = |_| Defect::Damaged { part: "compressed record", offset };
            self.decoder.run(&mut input, &mut output).map_err(damaged)?;
            let is_full = self.pending.len() == self.pending.capacity();
            self.total_output += self.pending.len() - kept;
            let excess = self.total_output.saturating_sub(FREE_OUTPUT);
            limits::EXPANSION.check(excess / self.total_input.max(1))?;
            let used = consume(&self.pending)?;
            self.pending.drain(..used);
            if !is_full && input.pos() == payload.len() {
                return Ok(());
            }
        }
    }
}
