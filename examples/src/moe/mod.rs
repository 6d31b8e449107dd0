//! Mixture-of-experts dispatch and combine.
//!
//! Copy [`kernels`] and `Exchange`. `Model` stands in for your router and your experts.

pub mod kernels;

#[cfg(not(target_arch = "nvptx64"))]
mod exchange;
#[cfg(not(target_arch = "nvptx64"))]
mod model;

#[cfg(not(target_arch = "nvptx64"))]
pub use {exchange::Exchange, model::Model};
