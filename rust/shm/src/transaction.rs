//! Changes that take effect whole or not at all.
//!
//! Before any bytes change, their old value goes into a journal, which is emptied when the lock is
//! given back. So a journal that is not empty was left by a holder that died, and is played backwards.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering, compiler_fence};

use bytemuck::Pod;

use crate::region::Header;

const JOURNAL_BYTES: usize = 32 << 10;
/// An entry is the old bytes, followed by their offset and their length.
const TRAILER: usize = size_of::<[usize; 2]>();

#[repr(C)]
pub(crate) struct Journal {
    length: AtomicUsize,
    entries: UnsafeCell<[u8; JOURNAL_BYTES]>,
}

/// Holds a region's lock. Dropping it commits, unless the thread is panicking.
pub struct Transaction<'a> {
    header: &'a Header,
    bytes: &'a mut [u8],
    entries: &'a mut [u8; JOURNAL_BYTES],
    /// The thread that took the lock must give it back.
    thread: PhantomData<*const ()>,
}

impl<'a> Transaction<'a> {
    /// # Safety
    ///
    /// This thread must hold the header's lock, which passes to the transaction.
    pub(crate) unsafe fn begin(header: &'a Header, bytes: &'a mut [u8]) -> Self {
        // SAFETY: the lock guards the journal too.
        let entries = unsafe { &mut *header.journal.entries.get() };
        let mut transaction = Self { header, bytes, entries, thread: PhantomData };
        transaction.undo();
        transaction
    }

    /// `offset` must suit the type's alignment, which may be up to 8.
    #[inline]
    pub fn get<T: Pod>(&self, offset: usize) -> &T {
        bytemuck::from_bytes(&self.bytes[offset..][..size_of::<T>()])
    }

    #[inline]
    pub fn get_mut<T: Pod>(&mut self, offset: usize) -> &mut T {
        let (start, size) = (self.journal_length(), size_of::<T>());
        let (old, trailer) = self.entries[start..][..size + TRAILER].split_at_mut(size);
        old.copy_from_slice(&self.bytes[offset..][..size]);
        trailer.copy_from_slice(bytemuck::bytes_of(&[offset, size]));
        self.set_journal_length(start + size + TRAILER);
        bytemuck::from_bytes_mut(&mut self.bytes[offset..][..size])
    }

    /// Says that the bytes make sense as they are. A transaction that has changed over 16 KiB then
    /// commits so far. It may change no more than that between two checkpoints.
    #[inline]
    pub fn checkpoint(&mut self) {
        if self.journal_length() > JOURNAL_BYTES / 2 {
            self.set_journal_length(0);
        }
    }

    /// Dying in here does no harm, since the next holder does the same again.
    #[inline]
    fn undo(&mut self) {
        while let Some(end) = self.journal_length().checked_sub(TRAILER) {
            let [offset, size] =
                bytemuck::pod_read_unaligned::<[usize; 2]>(&self.entries[end..][..TRAILER]);
            self.bytes[offset..][..size].copy_from_slice(&self.entries[end - size..end]);
            self.set_journal_length(end - size);
        }
    }

    #[inline]
    fn journal_length(&self) -> usize {
        self.header.journal.length.load(Ordering::Relaxed)
    }

    /// A kill is like a signal: it keeps the program's order of writes, unless the compiler changed that.
    #[inline]
    fn set_journal_length(&mut self, length: usize) {
        // It must take `bytes` and `entries` for memory that others can see.
        std::hint::black_box((self.bytes.as_mut_ptr(), self.entries.as_mut_ptr()));
        compiler_fence(Ordering::SeqCst);
        self.header.journal.length.store(length, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
    }
}

impl Drop for Transaction<'_> {
    #[inline]
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.set_journal_length(0);
        }
        // SAFETY: this thread took the lock, since a transaction cannot be sent to another.
        unsafe { self.header.lock.unlock() };
    }
}
