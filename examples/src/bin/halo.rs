//! Runs a halo exchange on four ranks, and compares it with the whole torus computed on the host.

use outrigger::{Communicator, Grid};
use outrigger_examples::halo::{CELLS, ROWS, WIDTH, diffuse};

const RANKS: usize = 4;
/// Even, so that the result ends in the window where it started.
const STEPS: u32 = 100;

fn main() -> outrigger::Result<()> {
    let comms = Communicator::local(RANKS)?;
    let start: Vec<f32> =
        (0..RANKS * ROWS * WIDTH).map(|cell| (cell * cell % 1009) as f32).collect();

    let mut strips = Vec::new();
    outrigger::group(|| {
        for (comm, rows) in comms.iter().zip(start.chunks(ROWS * WIDTH)) {
            let (even, odd) = (comm.window(CELLS)?, comm.window(CELLS)?);
            even.write(WIDTH, rows)?;
            comm.launch(diffuse, Grid::new(1, WIDTH), (&even, &odd, STEPS))?;
            strips.push(even);
        }
        Ok(())
    })?;

    let mut torus = vec![0.0; start.len()];
    for (strip, rows) in strips.iter().zip(torus.chunks_mut(ROWS * WIDTH)) {
        strip.read(WIDTH, rows)?;
    }
    let wanted = (0..STEPS).fold(start, |torus, _| step_on_host(&torus));
    assert!(torus == wanted, "the ranks' result differs from the host's");
    println!("{STEPS} steps on {RANKS} ranks on {}: correct", comms[0].device_name());
    Ok(())
}

fn step_on_host(old: &[f32]) -> Vec<f32> {
    let rows = old.len() / WIDTH;
    let cell = |row: usize, column: usize| old[row % rows * WIDTH + column % WIDTH];
    let mean = |index: usize| {
        let (row, column) = (index / WIDTH + rows, index % WIDTH + WIDTH);
        let vertical = cell(row - 1, column) + cell(row + 1, column);
        let horizontal = cell(row, column - 1) + cell(row, column + 1);
        (vertical + horizontal) * 0.25
    };
    (0..old.len()).map(mean).collect()
}
