//! Runs the kernels on the CPU back end, which needs no GPU.

use outrigger::{Backend, Communicator, Grid};
use project_name::shift;

#[test]
fn each_rank_receives_from_the_one_before() -> outrigger::Result<()> {
    // Each seed orders threads and completions in another way, and repeats it.
    for seed in 0..4 {
        let builder = Communicator::builder().backend(Backend::Cpu).seed(seed);
        let comms = builder.local(3)?;
        let mut received = Vec::new();
        outrigger::group(|| {
            for comm in &comms {
                let (from, to) = (comm.window::<f32>(100)?, comm.window::<f32>(100)?);
                from.write(0, &[1.0 + comm.rank().0 as f32; 100])?;
                comm.launch(shift, Grid::new(1, 32), (&from, &to))?;
                received.push(to);
            }
            Ok(())
        })?;
        for (to, expected) in received.iter().zip([3.0, 1.0, 2.0]) {
            assert_eq!(to.to_vec()?, [expected; 100], "seed {seed}");
        }
    }
    Ok(())
}
