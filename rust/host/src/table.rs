//! A hash table of fixed-size records in the memory behind the lock.
//!
//! The records lie side by side from the start, so only pages in use are resident, and a random index
//! is a random record. Each hash has a chain of links, in which 0 is the end and `n` is record `n - 1`.

use std::hash::BuildHasher;
use std::marker::PhantomData;

use bytemuck::Pod;
use foldhash::quality::FixedState;
use ratelimitly_shm::Transaction;
use ratelimitly_store::least_used;

use crate::host::Locked;
use crate::layout::Area;
use crate::memory::Memory;

pub type Key = [u8; 16];

pub trait Record: Pod {
    fn key(&self) -> Key;
}

/// Says where a table is. An index is good until the next removal.
#[derive(Clone)]
pub struct Table<R> {
    capacity: usize,
    chains: usize,
    /// The offsets of its length, its records, each chain's first link, and each record's next.
    length: usize,
    records: usize,
    firsts: usize,
    nexts: usize,
    hasher: FixedState,
    kind: PhantomData<R>,
}

const LINK: usize = size_of::<u32>();

impl<R: Record> Table<R> {
    pub(crate) fn new(area: Area, memory: &Memory) -> Self {
        // There is a chain for every two records.
        let capacity = (area.size - 128) / (size_of::<R>() + LINK + LINK / 2);
        let (chains, records) = (capacity / 2 + 1, area.offset + 64);
        let firsts = records + capacity * size_of::<R>();
        let (length, nexts, hasher) = (area.offset, firsts + chains * LINK, memory.hasher.clone());
        Self { capacity, chains, length, records, firsts, nexts, hasher, kind: PhantomData }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn len(&self, memory: &Locked) -> usize {
        self.count(&memory.transaction)
    }

    pub fn find(&self, memory: &Locked, key: Key) -> Option<usize> {
        self.find_all(memory, key).next()
    }

    /// For a table that is mostly empty, and then costs no hash.
    #[inline]
    pub fn find_if_any<'a>(&self, memory: &'a Locked, key: Key) -> Option<&'a R> {
        (self.len(memory) > 0).then(|| self.find(memory, key))?.map(|index| self.get(memory, index))
    }

    pub fn keys(&self, memory: &Locked) -> impl Iterator<Item = Key> {
        (0..self.len(memory)).map(|index| self.get(memory, index).key())
    }

    pub fn get<'a>(&self, memory: &'a Locked, index: usize) -> &'a R {
        memory.transaction.get(self.record(index))
    }

    /// The record's key must stay as it is.
    pub fn get_mut<'a>(&self, memory: &'a mut Locked, index: usize) -> &'a mut R {
        memory.transaction.checkpoint();
        memory.transaction.get_mut(self.record(index))
    }

    /// Returns whether there was room.
    pub fn push(&self, memory: &mut Locked, record: R) -> bool {
        let transaction = &mut memory.transaction;
        let (index, first) = (self.count(transaction), self.first(record.key()));
        if index == self.capacity {
            return false;
        }
        transaction.checkpoint();
        *transaction.get_mut(self.record(index)) = record;
        let rest = std::mem::replace(transaction.get_mut::<u32>(first), index as u32 + 1);
        *transaction.get_mut(self.next(index)) = rest;
        *transaction.get_mut::<u32>(self.length) += 1;
        true
    }

    /// The last record takes its index.
    pub fn remove(&self, memory: &mut Locked, index: usize) {
        self.swap_remove(&mut memory.transaction, index);
    }

    /// If the table is full: the record that should make way for `key`, and how much it has `used`.
    pub fn least_used(
        &self,
        memory: &Locked,
        key: Key,
        used: impl Fn(&R) -> f64,
    ) -> Option<(usize, f64)> {
        let sample = (0u32..).map(|turn| scale(self.hasher.hash_one((key, turn)), self.capacity));
        let shares = sample.map(|index| (index, used(self.get(memory, index))));
        (self.len(memory) == self.capacity).then(|| least_used(shares))?
    }

    /// Replaces the record that has this key, or else the least `used` if the table is full. Returns
    /// how much that one had used.
    pub fn put(&self, memory: &mut Locked, record: R, used: impl Fn(&R) -> f64) -> Option<f64> {
        if let Some(index) = self.find(memory, record.key()) {
            *self.get_mut(memory, index) = record;
            return None;
        }
        let forgotten = self.least_used(memory, record.key(), used);
        forgotten.inspect(|&(index, _)| self.remove(memory, index));
        self.push(memory, record);
        forgotten.map(|(_, share)| share)
    }

    /// Records may share a key, if they are added with [`Self::push`].
    pub fn find_all(&self, memory: &Locked, key: Key) -> impl Iterator<Item = usize> {
        let follow = |link| (*memory.transaction.get::<u32>(link) as usize).checked_sub(1);
        std::iter::successors(follow(self.first(key)), move |&index| follow(self.next(index)))
            .filter(move |&index| self.get(memory, index).key() == key)
    }

    pub(crate) fn retain(&self, transaction: &mut Transaction, keep: impl Fn(&R) -> bool) {
        for index in (0..self.count(transaction)).rev() {
            if !keep(transaction.get(self.record(index))) {
                self.swap_remove(transaction, index);
            }
        }
    }

    fn swap_remove(&self, transaction: &mut Transaction, index: usize) {
        transaction.checkpoint();
        let last = self.count(transaction) - 1;
        let (link, rest) =
            (self.link_to(transaction, index), *transaction.get::<u32>(self.next(index)));
        *transaction.get_mut(link) = rest;
        if index != last {
            let link = self.link_to(transaction, last);
            *transaction.get_mut(link) = index as u32 + 1;
            *transaction.get_mut::<R>(self.record(index)) = *transaction.get(self.record(last));
            *transaction.get_mut::<u32>(self.next(index)) = *transaction.get(self.next(last));
        }
        *transaction.get_mut(self.length) = last as u32;
    }

    /// The offset of the link that leads to a record.
    fn link_to(&self, transaction: &Transaction, index: usize) -> usize {
        let mut link = self.first(transaction.get::<R>(self.record(index)).key());
        loop {
            let leads_to = (*transaction.get::<u32>(link) as usize).checked_sub(1);
            match leads_to.expect("every record is in its chain") {
                found if found == index => return link,
                other => link = self.next(other),
            }
        }
    }

    fn count(&self, transaction: &Transaction) -> usize {
        *transaction.get::<u32>(self.length) as usize
    }

    fn record(&self, index: usize) -> usize {
        self.records + index * size_of::<R>()
    }

    fn first(&self, key: Key) -> usize {
        self.firsts + LINK * scale(self.hasher.hash_one(u128::from_le_bytes(key)), self.chains)
    }

    fn next(&self, index: usize) -> usize {
        self.nexts + LINK * index
    }
}

/// Maps a hash evenly to the numbers below `count`.
pub(crate) fn scale(hash: u64, count: usize) -> usize {
    ((u128::from(hash) * count as u128) >> 64) as usize
}
