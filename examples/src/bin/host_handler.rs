//! Serves a running kernel's requests from a closure on the host.

use outrigger::{Communicator, Grid, Location, ProxyTrigger};
use outrigger_examples::host_handler::look_up;
use std::collections::HashMap;

const BLOCKS: usize = 4;
const THREADS: usize = 64;

fn main() -> outrigger::Result<()> {
    let comm = Communicator::local(1)?.remove(0);
    let table: HashMap<u64, u64> = (0..10_000).map(|root| (root * root, root)).collect();
    let (keys, values): (Vec<u64>, Vec<u64>) = table.iter().unzip();

    // Host memory, so that the handler makes no CUDA call, which could wait for the kernel.
    let replies = comm.buffer_in::<u64>(Location::Host, BLOCKS * THREADS)?;
    let handlers_replies = replies.clone();
    // A panic in the handler faults the communicator, which ends the kernel's waits.
    let fifo = comm.fifo(128, move |ProxyTrigger { fst: key, snd: reply }| {
        handlers_replies.write_now(reply as usize, &[table[&key]]).expect("a reply is in range");
    })?;

    let buffer = comm.buffer(keys.len())?;
    buffer.write(0, &keys)?;
    comm.launch(look_up, Grid::new(BLOCKS, THREADS), (&fifo, &buffer, &replies))?;

    assert!(buffer.to_vec()? == values, "the kernel got a wrong value");
    println!("{} look-ups from a kernel on {}: correct", keys.len(), comm.device_name());
    Ok(())
}
