//! Every layout that two sides of Outrigger both read: kernel, proxy and mover.
//!
//! [`ProxyTrigger`] and [`Gfd`] keep the bit layouts of MSCCL++ and of NCCL 2.28's GIN proxy.
//! Their constructors refuse a field that does not fit; their decoders accept any bits.
//!
//! ```
//! use outrigger_shared::{Action, Place, ProxyTrigger, TriggerFields};
//!
//! let put = Action::Put { from: Place::new(1, 0x10), to: Place::new(2, 0x20), size: 4096 };
//! let fields = TriggerFields { signal: true, ..TriggerFields::new(3, put) };
//! let trigger = ProxyTrigger::encode(fields)?;
//! assert_eq!((trigger.fst, trigger.snd), (0x0000_0010_0000_1000, 0x006C_0401_0000_0020));
//! assert_eq!(trigger.decode(), fields);
//! # Ok::<(), outrigger_shared::FormatError>(())
//! ```
#![no_std]

mod action;
mod bits;
mod fault;
mod gfd;
mod limit;
mod trigger;

// Only Outrigger's own crates, all of one version, meet in these.
#[doc(hidden)]
pub mod command;
#[doc(hidden)]
pub mod handle;
#[doc(hidden)]
pub mod state;

pub use action::{Action, FormatError, Place};
pub use bits::reached;
pub use fault::{Cause, Fault, Operation, Rank};
pub use gfd::{Gfd, GfdFields, GinContext, SignalOp};
pub use limit::Limit;
pub use trigger::{ProxyTrigger, TriggerFields};
