//! Runs GPU grids on one CPU thread, with blocks, 32-lane warps, barriers and shared memory.
//!
//! Each GPU thread is a fiber that runs until it waits. With a seed, the order of fibers, the
//! points at which they are interrupted and the way warps diverge all vary, repeatably.
//!
//! ```
//! use outrigger_sim::{Grid, Next, run, thread};
//! use std::cell::Cell;
//!
//! let total = Cell::new(0);
//! let body = || {
//!     let sum = thread::warp_sum(u32::MAX, thread::ids().thread);
//!     total.set(total.get() + sum);
//! };
//! run(vec![vec![Grid::new(1, 32, &body)]], None, |_| Next::Continue).unwrap();
//! assert_eq!(total.get(), 32 * (0..32).sum::<u32>());
//! ```

mod block;
mod fiber;
mod grid;
mod scheduler;
mod stacks;
pub mod thread;

pub use grid::Grid;
pub use scheduler::{Next, Stopped, run};
