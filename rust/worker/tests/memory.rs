//! Which memory the workers get, as a master with `http` and `stream` is reloaded.

use ratelimitly_host::Memory;
use ratelimitly_worker::Worker;

const DEFAULT: usize = Memory::MIN_SIZE;

/// Like nginx, it makes the new Lua VMs before it closes the old. Returns the size and the evictions
/// that a new worker finds, and the old size that it is to log. Each worker notes one eviction.
fn reload(
    vms: &mut Vec<Worker>,
    chosen: Option<usize>,
    stream_dict: Option<usize>,
) -> (usize, u64, Option<usize>) {
    let (mut http, mut stream) = (Worker::default(), Worker::default());
    http.memory.map(Some(DEFAULT)).unwrap();
    chosen.inspect(|&size| http.memory.choose(size).unwrap());
    stream.memory.map(stream_dict).unwrap();
    *vms = vec![http, stream];

    let mut worker = Worker::default();
    let host = worker.memory.host();
    let found = (host.memory().size(), host.evictions(), host.memory().take_resize());
    host.note_eviction();
    found
}

#[test]
fn a_size_that_comes_back_starts_empty_and_a_stream_without_a_dict_has_no_say() {
    let (vms, larger, dict) = (&mut Vec::new(), 2 * DEFAULT, Some(DEFAULT));
    assert_eq!(reload(vms, None, dict), (DEFAULT, 0, None));
    assert_eq!(reload(vms, None, dict), (DEFAULT, 1, None));
    assert_eq!(reload(vms, Some(larger), dict), (larger, 0, Some(DEFAULT)));
    assert_eq!(reload(vms, Some(larger), dict), (larger, 1, None));
    assert_eq!(reload(vms, None, dict), (DEFAULT, 0, Some(larger)));
    assert_eq!(reload(vms, Some(DEFAULT), dict), (DEFAULT, 1, None));
    assert_eq!(reload(vms, None, None), (DEFAULT, 2, None));
}
