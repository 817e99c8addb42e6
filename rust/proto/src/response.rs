//! A response's blocks and its trailer.

use crate::blocks::{Guard, Protocol, Usage};
use crate::key::Auth;
use crate::pdu::{PDU_HEADER_SIZE, set_size, write_pair, write_postcard};
use crate::reader::{Reader, WireError};
use crate::trailer::{Description, InForce, Progress, Status};

const TRAILER: u16 = 0x544F;

/// A server's answer to each block of a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Response {
    pub guards: Vec<Guard>,
    pub usages: Vec<Usage>,
    /// These answer an operation.
    pub progress: Progress,
    pub in_force: Vec<InForce>,
    pub description: Option<Description>,
}

impl Response {
    /// The bytes that [`Self::in_force`] may take.
    pub const LISTING_SIZE: usize = 900;

    pub fn new(guards: Vec<Guard>, usages: Vec<Usage>) -> Self {
        Self { guards, usages, ..Self::default() }
    }

    pub fn clear(&mut self) {
        self.guards.clear();
        self.usages.clear();
        self.in_force.clear();
        (self.progress, self.description) = (Progress::Done, None);
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let end = out.len() + Auth::Cookie.max_pdu() - PDU_HEADER_SIZE;
        write_pair(self.guards.len(), self.usages.len(), out);
        self.guards.iter().for_each(|guard| guard.write(out));
        self.usages.iter().for_each(|usage| usage.write(out));
        self.write_trailer(end, out);
    }

    /// A vendor's request can fill the response with its blocks, so a status past `end` is left out.
    fn write_trailer(&self, end: usize, out: &mut Vec<u8>) {
        let statuses = self.usages.iter().zip(0u8..).filter_map(|(it, at)| Some((at, it.status?)));
        let is_plain = self.progress == Progress::Done
            && self.in_force.is_empty()
            && self.description.is_none();
        if is_plain && statuses.clone().next().is_none() {
            return;
        }
        let (start, mut fitting) = (out.len(), out.len());
        write_pair(TRAILER.into(), 0, out);
        write_postcard(&(self.progress, &self.in_force, &self.description), out);
        let mut rest = statuses;
        while out.len() <= end {
            fitting = out.len();
            set_size(start, out);
            let Some(status) = rest.next() else { break };
            write_postcard(&status, out);
        }
        out.truncate(fitting);
    }

    fn read_trailer(&mut self, reader: &mut Reader) -> Result<(), WireError> {
        if reader.u16() != Ok(TRAILER) {
            return Ok(());
        }
        let size = usize::from(reader.u16()?).saturating_sub(4);
        let mut trailer = Reader(reader.take(size)?);
        (self.progress, self.in_force, self.description) = trailer.postcard()?;
        while !trailer.0.is_empty() {
            let (at, status): (u8, Status) = trailer.postcard()?;
            self.usages.get_mut(usize::from(at)).ok_or(WireError::Malformed)?.status = Some(status);
        }
        Ok(())
    }

    pub(crate) fn read(
        &mut self,
        reader: &mut Reader,
        protocol: Protocol,
    ) -> Result<(), WireError> {
        self.clear();
        let (guards, usages) = (reader.u16()?, reader.u16()?);
        for _ in 0..guards {
            self.guards.push(Guard::read(reader, protocol)?);
        }
        for _ in 0..usages {
            self.usages.push(Usage::read(reader)?);
        }
        self.read_trailer(reader)
    }
}
