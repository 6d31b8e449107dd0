//! A kernel calls the host through a raw FIFO: here, to look keys up in a table that only the host has.

use outrigger_device::{Comm, Fault, Fifo, Memory, ProxyTrigger, grid, kernel};

/// Replaces each key with its value. A message is a key, and the element of `replies` in which
/// the handler is to leave the value.
#[kernel]
pub fn look_up(_: Comm, host: Fifo, keys: Memory<u64>, replies: Memory<u64>) -> Result<(), Fault> {
    let reply = grid::global_thread();
    for index in grid::share(keys.len()) {
        let position = host.push(ProxyTrigger { fst: keys.get(index), snd: reply as u64 })?;
        // Once the handler has returned, what it wrote is visible.
        host.sync(position)?;
        keys.set(index, replies.get(reply));
    }
    Ok(())
}
