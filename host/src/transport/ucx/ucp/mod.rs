//! Bindings to UCP, the upper layer of UCX, which is loaded at run time.
//!
//! `sys` declares the C interface, `library` loads it, `config` and `context` set it up, `runtime`
//! shares that between communicators, `registrar` registers windows with it, and `worker` is the
//! carrier that the transport uses.

mod callbacks;
mod config;
mod context;
mod datatype;
mod endpoint;
#[cfg(fuzzing)]
pub mod fuzz;
mod gpu_check;
mod info;
mod library;
mod nearest;
mod preinit;
mod registrar;
mod runtime;
mod side_effects;
mod sys;
mod worker;

pub(crate) use config::Reach;
pub(super) use context::MemoryRegistration;
pub(super) use info::ucx_info;
pub(crate) use registrar::Registrar;
#[cfg(feature = "test-hooks")]
pub(crate) use runtime::KEPT_RUNTIMES;
pub(super) use runtime::UcxRuntime;
pub(super) use worker::Worker;

use crate::error::Error;

/// Why UCX could not be loaded, or which of its calls failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum UcxError {
    #[error(
        "cannot load UCX: {0}. Install UCX 1.13 or later (libucx0 on Debian 12 and Ubuntu 24.04, \
         or conda-forge's ucx), or set OUTRIGGER_UCX_LIBRARY to the path of its libucp.so.0"
    )]
    Missing(String),
    #[error(
        "UCX {0}.{1} is too old: 1.13 or later is needed. Install a newer one, such as \
         conda-forge's ucx, and set OUTRIGGER_UCX_LIBRARY to the path of its libucp.so.0"
    )]
    TooOld(u32, u32),
    #[error("UCX could not {action}: {status}")]
    Call { action: &'static str, status: String },
}

impl UcxError {
    /// Not a `From`: with a second one, users' closures that end in `Ok(..)` no longer compile.
    pub fn into_error(self) -> Error {
        Error::unavailable(self.to_string())
    }
}
