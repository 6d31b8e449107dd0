//! Outrigger's own kernels. The `outrigger` crate and its command line launch them, and are
//! released together with this crate; it has no interface for anyone else.
#![no_std]

outrigger_device::kernel_crate!();

#[doc(hidden)]
pub mod bracket;
#[doc(hidden)]
pub mod demo;
#[doc(hidden)]
pub mod mover;
#[doc(hidden)]
pub mod perf;
