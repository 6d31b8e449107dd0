//! Outrigger's own kernels. The `outrigger` crate and its command line launch them, and are
//! released together with this crate; it has no interface for anyone else.
#![no_std]

outrigger_device::kernel_crate!();

#[doc(hidden)]
pub mod bracket;
#[doc(hidden)]
pub mod collectives;
#[doc(hidden)]
pub mod demo;
// A link to the example's kernels. `cargo package` copies what it points to.
#[doc(hidden)]
pub mod moe;
#[doc(hidden)]
pub mod moe_direct;
#[doc(hidden)]
pub mod mover;
#[doc(hidden)]
pub mod perf;
