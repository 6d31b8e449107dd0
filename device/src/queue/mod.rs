//! The producers' ends of the two queue formats. Any number of threads may use one at once.

pub(crate) mod gfd;
mod lanes;
pub(crate) mod trigger;

pub(crate) use lanes::Lanes;
