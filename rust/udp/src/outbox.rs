use std::slice::Chunks;

/// The kernel's limits on one segmented send.
const MAX_SEGMENTS: usize = 64;
const MAX_BYTES: usize = 65_000;

/// Datagrams waiting to be sent. Neighbours of one size and destination form a [`Batch`].
pub struct Outbox<D> {
    bytes: Vec<u8>,
    runs: Vec<Run<D>>,
}

/// Datagrams of one size, back to back.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) size: usize,
}

struct Run<D> {
    destination: D,
    size: usize,
    count: usize,
}

impl<D: PartialEq> Outbox<D> {
    /// Adds the datagram that `write` appends, which must not be empty.
    pub fn push(&mut self, destination: D, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        write(&mut self.bytes);
        let size = self.bytes.len() - start;
        match self.runs.last_mut() {
            Some(run) if run.size == size && run.has_room() && run.destination == destination => {
                run.count += 1
            }
            _ => self.runs.push(Run { destination, size, count: 1 }),
        }
    }

    /// Hands over each batch and empties the outbox, keeping its memory.
    pub fn drain(&mut self, mut send: impl FnMut(D, Batch)) {
        let mut rest = &self.bytes[..];
        for Run { destination, size, count } in self.runs.drain(..) {
            let bytes;
            (bytes, rest) = rest.split_at(size * count);
            send(destination, Batch { bytes, size });
        }
        self.bytes.clear();
    }
}

impl<D> Default for Outbox<D> {
    fn default() -> Self {
        Self { bytes: Vec::new(), runs: Vec::new() }
    }
}

impl<'a> Batch<'a> {
    pub fn datagrams(&self) -> Chunks<'a, u8> {
        self.bytes.chunks(self.size)
    }
}

impl<D> Run<D> {
    fn has_room(&self) -> bool {
        self.count < MAX_SEGMENTS && (self.count + 1) * self.size <= MAX_BYTES
    }
}
