//! A job's first fault: keeping it, spreading it, and explaining it.

mod health;
mod report;

pub(crate) use health::{Health, Verdict};
pub(crate) use report::Finding;
pub use report::{Report, Waiter};
