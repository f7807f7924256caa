//! A position in a stream, from which packets are read across its buffers.

use crate::{Buffer, ItemBlock, Loss, Packet, Recording, Stream, find_psb};

pub(super) enum Item {
    Packet(Packet),
    /// Trace is missing here.
    Loss(Loss),
    /// The byte at the position before this call began no packet.
    Bad,
    End,
}

#[derive(Clone)]
pub(super) struct Reader<'r> {
    recording: &'r Recording,
    /// The current buffer and all after it.
    buffers: &'r [Buffer],
    /// What is left of the current buffer.
    bytes: &'r [u8],
    position: u64,
    /// The loss before the current buffer, until it has been reported.
    loss: Option<Loss>,
    /// Inside a BBP block, some TNT bytes start other packets.
    pub block: ItemBlock,
}

impl<'r> Reader<'r> {
    /// A loss at `position` itself is not reported: it belongs to the reader that ends there.
    pub fn new(recording: &'r Recording, stream: &'r Stream, position: u64) -> Self {
        let after = stream.buffers.partition_point(|buffer| buffer.position <= position);
        let buffers = &stream.buffers[after.saturating_sub(1)..];
        let (bytes, loss) = buffers.first().map_or((&[][..], None), |buffer| {
            let bytes = &recording.bytes(buffer)[(position - buffer.position) as usize..];
            (bytes, buffer.loss_before.filter(|_| position == 0))
        });
        Self { recording, buffers, bytes, position, loss, block: ItemBlock::Closed }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn reference_tsc(&self) -> u64 {
        self.buffers.first().map_or(0, |buffer| buffer.reference_tsc)
    }

    /// The bytes from here to `end` or to the end of the buffer.
    pub fn bytes_before(&self, end: u64) -> &'r [u8] {
        let length = end.saturating_sub(self.position).min(self.bytes.len() as u64);
        &self.bytes[..length as usize]
    }

    pub fn skip(&mut self, count: usize) {
        self.bytes = &self.bytes[count..];
        self.position += count as u64;
    }

    /// Goes on to the next buffer if this one is used up, and takes the loss that lies between.
    pub fn take_loss(&mut self) -> Option<Loss> {
        while self.loss.is_none()
            && self.bytes.is_empty()
            && let [_, next, ..] = self.buffers
        {
            self.buffers = &self.buffers[1..];
            (self.bytes, self.loss) = (self.recording.bytes(next), next.loss_before);
        }
        self.loss.take()
    }

    pub fn next(&mut self) -> Item {
        if let Some(loss) = self.take_loss() {
            return Item::Loss(loss);
        }
        if self.bytes.is_empty() {
            return Item::End;
        }
        let Ok((packet, length)) = self.recording.config().errata.parse(self.bytes, self.block)
        else {
            // A loss cuts the stream anywhere, so a broken packet just before one is part of it.
            const LONGEST_PACKET: usize = 16;
            let is_cut = self.bytes.len() < LONGEST_PACKET
                && self.buffers.get(1).is_some_and(|next| next.loss_before.is_some());
            self.skip(if is_cut { self.bytes.len() } else { 1 });
            return self.take_loss().map_or(Item::Bad, Item::Loss);
        };
        self.skip(length);
        self.block = packet.block_open_after(self.block);
        Item::Packet(packet)
    }

    /// Skips to the next PSB in this buffer and before `end`, or else as far as those allow.
    /// Returns the bytes passed, and whether there is a PSB.
    pub fn skip_to_psb(&mut self, end: u64) -> (&'r [u8], bool) {
        let bytes = self.bytes_before(end);
        let psb = find_psb(bytes);
        let passed = &bytes[..psb.unwrap_or(bytes.len())];
        self.skip(passed.len());
        self.block = ItemBlock::Closed;
        (passed, psb.is_some())
    }
}
