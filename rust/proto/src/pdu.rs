//! Requests, responses and reports, in clear. Decoders fill the caller's buffers, which are reused.

use serde::Serialize;

use crate::blocks::{Guard, Protocol, Resource, Sample};
use crate::key::Auth;
use crate::operation::{Action, Operation};
use crate::reader::{Reader, WireError};
use crate::response::Response;

/// The guards and resources of a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blocks {
    pub guards: Vec<Guard>,
    pub resources: Vec<Resource>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub blocks: Blocks,
    /// Left off the wire when empty.
    pub label: Vec<u8>,
    /// With this, it is a PDU of our own.
    pub operation: Option<Operation>,
}

/// A PDU whose header has been read. Each `read_*` refuses a PDU of another kind.
#[derive(Clone, Copy, Debug)]
pub struct Pdu<'a> {
    tag: u16,
    /// Meaningful in a request only.
    pub dedup_ttl_ms: u32,
    body: &'a [u8],
}

impl Blocks {
    pub fn clear(&mut self) {
        self.guards.clear();
        self.resources.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.guards.is_empty() && self.resources.is_empty()
    }

    pub(crate) fn resource_blocks(&self) -> usize {
        self.resources.iter().map(Resource::blocks).sum()
    }

    fn read(&mut self, reader: &mut Reader, protocol: Protocol) -> Result<(), WireError> {
        let (guards, resources) = (reader.u16()?, reader.u16()?);
        for _ in 0..guards {
            self.guards.push(Guard::read(reader, protocol)?);
        }
        for _ in 0..resources {
            self.resources.push(Resource::read(reader)?);
        }
        Ok(())
    }
}

impl Request {
    /// The size of a PDU with no block and no label.
    pub const EMPTY_SIZE: usize = 12;

    pub fn new(guards: Vec<Guard>, resources: Vec<Resource>) -> Self {
        Self { blocks: Blocks { guards, resources }, ..Self::default() }
    }

    pub fn clear(&mut self) {
        self.blocks.clear();
        self.label.clear();
        self.operation = None;
    }

    /// Whether only an operation can carry it.
    pub fn has_terms(&self) -> bool {
        self.blocks.resources.iter().any(|resource| resource.terms.is_some())
    }

    /// The size of the PDU, or for an operation the most that it or its response takes. Compare it
    /// with [`Auth::max_pdu`] before writing.
    pub fn size(&self) -> usize {
        let guards: usize = self.blocks.guards.iter().map(Guard::size).sum();
        let resources = match self.operation {
            Some(_) => Operation::SIZE + self.blocks.resources.len() * Operation::RESOURCE_SIZE,
            None => self.blocks.resource_blocks() * Resource::SIZE,
        };
        Self::EMPTY_SIZE + guards + resources + self.label_size()
    }

    fn read_operation(&mut self, reader: &mut Reader) -> Result<(), WireError> {
        let (operation, resources): (_, u16) = reader.postcard()?;
        self.operation = Some(operation);
        (0..resources).try_for_each(|_| reader.postcard().map(|it| self.blocks.resources.push(it)))
    }

    /// Whether its response is sure to fit a datagram.
    fn is_sound_operation(&self) -> bool {
        let (guards, resources) = (self.blocks.guards.len(), self.blocks.resources.len());
        self.size() <= Auth::Aes.max_pdu()
            && match self.operation.as_ref().map(|operation| &operation.action) {
                Some(Action::Charge | Action::Cancel) => true,
                Some(Action::List { .. } | Action::Describe) => guards + resources == 0,
                Some(Action::Override { note, .. }) if note.len() > Action::MAX_NOTE => false,
                _ => (guards, resources) == (0, 1),
            }
    }

    fn label_size(&self) -> usize {
        match self.label.len() {
            0 => 0,
            length => (6 + length).next_multiple_of(4),
        }
    }
}

impl<'a> Pdu<'a> {
    pub fn write_request(request: &Request, dedup_ttl_ms: u32, out: &mut Vec<u8>) {
        let Request { blocks: Blocks { guards, resources }, operation, .. } = request;
        write_pdu(
            if operation.is_some() { OPERATION } else { REQUEST },
            dedup_ttl_ms,
            out,
            |out| {
                match operation {
                    Some(operation) => {
                        write_postcard(&(operation, resources), out);
                        write_blocks(guards, &[], out);
                    }
                    None => write_blocks(guards, resources, out),
                }
                if !request.label.is_empty() {
                    let end = out.len() + request.label_size();
                    write_pair(LABEL.into(), request.label_size(), out);
                    out.extend_from_slice(&(request.label.len() as u16).to_le_bytes());
                    out.extend_from_slice(&request.label);
                    out.resize(end, 0);
                }
            },
        );
    }

    pub fn write_response(response: &Response, out: &mut Vec<u8>) {
        write_pdu(RESPONSE, 0, out, |out| response.write(out));
    }

    pub fn write_report(samples: &[Sample], out: &mut Vec<u8>) {
        write_pdu(REPORT, 0, out, |out| {
            write_pair(samples.len(), 0, out);
            samples.iter().for_each(|sample| sample.write(out));
        });
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self, WireError> {
        let mut reader = Reader(bytes);
        let (tag, size, dedup_ttl_ms) = (reader.u16()?, reader.u16()?, reader.u32()?);
        let body = bytes.get(PDU_HEADER_SIZE..size.into()).ok_or(WireError::Malformed)?;
        Ok(Self { tag, dedup_ttl_ms, body })
    }

    pub fn is_report(&self) -> bool {
        self.tag == REPORT
    }

    /// Strict about what follows the blocks, so that a request in the other protocol is refused.
    pub fn read_request(&self, protocol: Protocol, into: &mut Request) -> Result<(), WireError> {
        let mut reader = self.body(OPERATION).or(self.body(REQUEST))?;
        into.clear();
        if self.tag == OPERATION {
            into.read_operation(&mut reader)?;
        }
        into.blocks.read(&mut reader, protocol)?;
        let rest = reader.0.len();
        if rest > 0 {
            require(reader.u16()? == LABEL && usize::from(reader.u16()?) == rest)?;
            let length = reader.u16()?;
            into.label.extend_from_slice(reader.take(length.into())?);
        }
        require(into.operation.is_none() || into.is_sound_operation())
    }

    /// Ignores whatever follows the blocks, unless it is our trailer.
    pub fn read_response(&self, protocol: Protocol, into: &mut Response) -> Result<(), WireError> {
        into.read(&mut self.body(RESPONSE)?, protocol)
    }

    pub fn read_report(&self, protocol: Protocol, into: &mut Vec<Sample>) -> Result<(), WireError> {
        let mut reader = self.body(REPORT)?;
        let (count, _reserved) = (reader.u16()?, reader.u16()?);
        into.clear();
        for _ in 0..count {
            into.push(Sample::read(&mut reader, protocol)?);
        }
        require(reader.0.is_empty())
    }

    fn body(&self, tag: u16) -> Result<Reader<'a>, WireError> {
        require(self.tag == tag).map(|()| Reader(self.body))
    }
}

const REQUEST: u16 = 0x5452;
const RESPONSE: u16 = 0x5252;
const REPORT: u16 = 0x524C;
const LABEL: u16 = 0x4C4D;
const OPERATION: u16 = 0x504F;
pub(crate) const PDU_HEADER_SIZE: usize = 8;

fn require(holds: bool) -> Result<(), WireError> {
    holds.then_some(()).ok_or(WireError::Malformed)
}

fn write_pdu(tag: u16, word: u32, out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    write_pair(tag.into(), 0, out);
    out.extend_from_slice(&word.to_le_bytes());
    body(out);
    set_size(start, out);
}

fn write_blocks(guards: &[Guard], resources: &[Resource], out: &mut Vec<u8>) {
    write_pair(guards.len(), resources.iter().map(Resource::blocks).sum(), out);
    guards.iter().for_each(|guard| guard.write(out));
    resources.iter().for_each(|resource| resource.write(out));
}

pub(crate) fn write_postcard(value: &impl Serialize, out: &mut Vec<u8>) {
    postcard::to_io(value, out).expect("a Vec takes any bytes");
}

/// Fills in the size of the part that begins at `start`, and runs to the end.
pub(crate) fn set_size(start: usize, out: &mut [u8]) {
    let size = (out.len() - start) as u16;
    out[start + 2..start + 4].copy_from_slice(&size.to_le_bytes());
}

/// Writes two u16: a tag and a size, or two counts.
pub(crate) fn write_pair(first: usize, second: usize, out: &mut Vec<u8>) {
    out.extend_from_slice(&(first as u16).to_le_bytes());
    out.extend_from_slice(&(second as u16).to_le_bytes());
}
