//! Lets one Lua VM of a process run a client. With `lua_code_cache off` every request has a VM of its
//! own, and each would start a thread.

use std::sync::atomic::{AtomicBool, Ordering};

/// For `http` and for `stream`, which have a VM each. Only workers set them, so no fork inherits one.
static CLAIMED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

#[derive(Default)]
pub struct OneVm(Option<&'static AtomicBool>);

impl OneVm {
    /// Returns whether this VM is the one.
    pub fn take(&mut self, in_stream: bool) -> bool {
        let flag = &CLAIMED[usize::from(in_stream)];
        if !flag.swap(true, Ordering::Relaxed) {
            self.0 = Some(flag);
        }
        self.0.is_some()
    }
}

impl Drop for OneVm {
    fn drop(&mut self) {
        self.0.inspect(|flag| flag.store(false, Ordering::Relaxed));
    }
}
