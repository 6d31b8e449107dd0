//! NCCL's C interface on Outrigger: `cargo xtask nccl` builds this as `libnccl.so.2`.
//!
//! Each function has the meaning that `nccl.h` gives it, and `docs/nccl.md` lists the differences.
//! Every `unsafe` block that follows a caller's pointer rests on that header's contract.

/// Exports each function under its name, and under the name that NCCL's profiling interface has
/// for it. A failure or a panic becomes a [`Status`](types::Status), and is kept as the last error.
macro_rules! export {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        $(#[$doc])*
        #[allow(non_snake_case, clippy::too_many_arguments)]
        unsafe fn $name($($argument: $type),*) -> $crate::error::Result<()> $body

        with_both_names!($name, fn($($argument: $type),*) -> $crate::types::Status {
            // SAFETY: the caller keeps the contract in `nccl.h`.
            $crate::error::guard(stringify!($name), || unsafe { $name($($argument),*) })
        });
    )*};
}

macro_rules! with_both_names {
    ($name:ident, fn $parameters:tt -> $result:ty $body:block) => {
        const _: () = {
            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn plain $parameters -> $result $body

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn profiled $parameters -> $result $body
        };
    };
}

// After the macros, which they use.
mod close;
mod collectives;
mod comm;
mod config;
mod create;
mod device;
mod error;
mod group;
mod interface;
mod log;
mod memory;
mod queries;
mod recent;
mod reduction;
pub mod types;
mod unsupported;

#[cfg(fuzzing)]
pub use interface::choose_by_anything;
