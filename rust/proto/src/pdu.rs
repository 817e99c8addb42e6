//! Requests, responses and reports, in clear. Decoders fill the caller's buffers, which are reused.

use crate::blocks::{Guard, Protocol, Resource, Sample, Usage};
use crate::reader::{Reader, WireError};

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
}

/// A server's answer to each block of a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Response {
    pub guards: Vec<Guard>,
    pub usages: Vec<Usage>,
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

    fn write(&self, out: &mut Vec<u8>) {
        write_pair(self.guards.len(), self.resource_blocks(), out);
        self.guards.iter().for_each(|guard| guard.write(out));
        self.resources.iter().for_each(|resource| resource.write(out));
    }

    fn read(&mut self, reader: &mut Reader, protocol: Protocol) -> Result<(), WireError> {
        self.clear();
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

impl Response {
    pub fn clear(&mut self) {
        self.guards.clear();
        self.usages.clear();
    }

    fn write(&self, out: &mut Vec<u8>) {
        write_pair(self.guards.len(), self.usages.len(), out);
        self.guards.iter().for_each(|guard| guard.write(out));
        self.usages.iter().for_each(|usage| usage.write(out));
    }

    fn read(&mut self, reader: &mut Reader, protocol: Protocol) -> Result<(), WireError> {
        self.clear();
        let (guards, usages) = (reader.u16()?, reader.u16()?);
        for _ in 0..guards {
            self.guards.push(Guard::read(reader, protocol)?);
        }
        for _ in 0..usages {
            self.usages.push(Usage::read(reader)?);
        }
        Ok(())
    }
}

impl Request {
    /// The size of a PDU with no block and no label.
    pub const EMPTY_SIZE: usize = 12;

    pub fn clear(&mut self) {
        self.blocks.clear();
        self.label.clear();
    }

    /// The size of the PDU. Compare it with [`crate::Auth::max_pdu`] before writing.
    pub fn size(&self) -> usize {
        let guards: usize = self.blocks.guards.iter().map(Guard::size).sum();
        Self::EMPTY_SIZE
            + guards
            + self.blocks.resource_blocks() * Resource::SIZE
            + self.label_size()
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
        write_pdu(REQUEST, dedup_ttl_ms, out, |out| {
            request.blocks.write(out);
            if !request.label.is_empty() {
                let end = out.len() + request.label_size();
                write_pair(LABEL.into(), request.label_size(), out);
                out.extend_from_slice(&(request.label.len() as u16).to_le_bytes());
                out.extend_from_slice(&request.label);
                out.resize(end, 0);
            }
        });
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
        let body = bytes.get(8..size.into()).ok_or(WireError::Malformed)?;
        Ok(Self { tag, dedup_ttl_ms, body })
    }

    pub fn is_report(&self) -> bool {
        self.tag == REPORT
    }

    /// Strict about what follows the blocks, so that a request in the other protocol is refused.
    pub fn read_request(&self, protocol: Protocol, into: &mut Request) -> Result<(), WireError> {
        let mut reader = self.body(REQUEST)?;
        into.label.clear();
        into.blocks.read(&mut reader, protocol)?;
        let rest = reader.0.len();
        if rest > 0 {
            require(reader.u16()? == LABEL && usize::from(reader.u16()?) == rest)?;
            let length = reader.u16()?;
            into.label.extend_from_slice(reader.take(length.into())?);
        }
        Ok(())
    }

    /// Ignores whatever follows the blocks.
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

fn require(holds: bool) -> Result<(), WireError> {
    holds.then_some(()).ok_or(WireError::Malformed)
}

fn write_pdu(tag: u16, word: u32, out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    write_pair(tag.into(), 0, out);
    out.extend_from_slice(&word.to_le_bytes());
    body(out);
    let size = (out.len() - start) as u16;
    out[start + 2..start + 4].copy_from_slice(&size.to_le_bytes());
}

/// Writes two u16: a tag and a size, or two counts.
pub(crate) fn write_pair(first: usize, second: usize, out: &mut Vec<u8>) {
    out.extend_from_slice(&(first as u16).to_le_bytes());
    out.extend_from_slice(&(second as u16).to_le_bytes());
}
