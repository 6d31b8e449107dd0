//! Four ranks in this process each pass their number to the next.

use outrigger::{Communicator, Grid};
use project_name::shift;

fn main() -> outrigger::Result<()> {
    // For one rank in each process of `outrigger run` or `mpirun`, use `Communicator::from_env`.
    let comms = Communicator::local(4)?;
    println!("running on {}", comms[0].device_name());

    let mut windows = Vec::new();
    for comm in &comms {
        let (from, to) = (comm.window::<f32>(4)?, comm.window::<f32>(4)?);
        from.write(0, &[comm.rank().0 as f32; 4])?;
        windows.push((from, to));
    }

    // Ranks that share a process start together, at the end of the group.
    outrigger::group(|| {
        for (comm, (from, to)) in comms.iter().zip(&windows) {
            comm.launch(shift, Grid::new(1, 32), (from, to))?;
        }
        Ok(())
    })?;

    for (rank, (_, to)) in windows.iter().enumerate() {
        println!("rank {rank} received {:?}", to.to_vec()?);
    }
    Ok(())
}
