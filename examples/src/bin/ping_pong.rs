//! Times a message's round trip between two ranks' kernels.

use outrigger::{Communicator, Grid};
use outrigger_examples::ping_pong::rally;

const ROUNDS: u32 = 1000;

fn main() -> outrigger::Result<()> {
    let comms = Communicator::local(2)?;
    let message: Vec<u32> = (0..64).collect();
    let balls = [comms[0].window(message.len())?, comms[1].window(message.len())?];
    let nanos = [comms[0].buffer::<u64>(1)?, comms[1].buffer::<u64>(1)?];
    balls[0].write(0, &message)?;

    // Ranks that share a GPU start together, in a group.
    outrigger::group(|| {
        for (rank, comm) in comms.iter().enumerate() {
            comm.launch(rally, Grid::new(1, 64), (&balls[rank], ROUNDS, &nanos[rank]))?;
        }
        Ok(())
    })?;

    let wanted: Vec<_> = message.iter().map(|element| element + 2 * ROUNDS).collect();
    assert_eq!(balls[0].to_vec()?, wanted);
    let micros = nanos[0].to_vec()?[0] as f64 / 1e3 / f64::from(ROUNDS);
    println!("{ROUNDS} round trips on {}, {micros:.1} µs each: correct", comms[0].device_name());
    Ok(())
}
