//! Runs each test in each [`Setup`] that suits it, and reports those that cannot run as ignored.
//!
//! `OUTRIGGER_TEST_REQUIRE` lists, with commas, the needs (such as `gpu`) whose lack is a failure.

pub mod capture;
mod processes;
mod setup;

pub use processes::meet;
pub use setup::Setup;

use libtest_mimic::{Arguments, Trial};
use outrigger::{Backend, Communicator, Result, Transport};
use std::prelude::rust_2024::*;
use std::sync::{LazyLock, Mutex};
use std::{env, eprintln, format, panic};

/// Something that a test cannot run without, and why it is missing if it is.
#[derive(Clone, Copy)]
pub struct Need {
    pub name: &'static str,
    pub missing: fn() -> Option<String>,
}

pub const GPU: Need = Need {
    name: "gpu",
    missing: || {
        static MISSING: LazyLock<Option<String>> = LazyLock::new(|| {
            Communicator::builder()
                .backend(Backend::Cuda)
                .local(1)
                .err()
                .map(|error| error.to_string())
        });
        MISSING.clone()
    },
};

pub const UCX: Need = Need {
    name: "ucx",
    missing: || {
        static MISSING: LazyLock<Option<String>> = LazyLock::new(|| {
            let builder = Communicator::builder().backend(Backend::Cpu).transport(Transport::Ucx);
            // Only a library that is not there is a reason to skip: one that fails is a failure.
            let error = builder.local(1).err()?.to_string();
            error.contains("cannot load UCX").then_some(error)
        });
        MISSING.clone()
    },
};

pub struct Test {
    name: &'static str,
    run: fn(&Setup) -> Result<()>,
    suits: fn(&Setup) -> bool,
    needs: Vec<Need>,
    across_processes: bool,
}

impl Test {
    /// A test for every setup.
    pub fn new(name: &'static str, run: fn(&Setup) -> Result<()>) -> Self {
        Self { name, run, suits: |_| true, needs: Vec::new(), across_processes: false }
    }

    /// Only for the setups that `suits` accepts, such as [`Setup::is_plain`].
    pub fn only(self, suits: fn(&Setup) -> bool) -> Self {
        Self { suits, ..self }
    }

    /// Also with a process for each rank. The test must take its ranks from [`Setup::job`], which
    /// then gives each process one or none.
    pub fn across_processes(self) -> Self {
        Self { across_processes: true, ..self }
    }

    pub fn needs(mut self, need: Need) -> Self {
        self.needs.push(need);
        self
    }
}

/// A [`Test`] named after its function.
#[macro_export]
macro_rules! test {
    ($function:path) => {
        $crate::harness::Test::new(stringify!($function), $function)
    };
}

pub fn main(tests: impl IntoIterator<Item = Test>) -> ! {
    let required = env::var("OUTRIGGER_TEST_REQUIRE").unwrap_or_default();
    let (mut trials, mut reasons) = (Vec::new(), Vec::new());
    for Test { name, run, suits, needs, across_processes } in tests {
        let setups = Setup::all().into_iter().filter(|setup| across_processes || !setup.processes);
        for setup in setups.filter(suits) {
            let name = format!("{name}::{}", setup.name);
            let lack = setup
                .needs()
                .iter()
                .chain(&needs)
                .find_map(|need| Some((need.name, (need.missing)()?)));
            trials.push(match lack {
                None => Trial::test(name.clone(), move || {
                    // Tests that share a GPU take its multiprocessors, and block its calls, from each other.
                    static GPU_IN_USE: Mutex<()> = Mutex::new(());
                    let _alone = setup.is_cuda().then(|| GPU_IN_USE.lock());
                    Ok(if setup.processes {
                        processes::run(&name, || run(&setup))
                    } else {
                        run(&setup)
                    }?)
                }),
                Some((need, why)) => {
                    let reason = format!("needs {need}: {why}");
                    let skipped = !required.split(',').any(|word| word.trim() == need);
                    reasons.extend((skipped && !reasons.contains(&reason)).then(|| reason.clone()));
                    Trial::test(name, || Err(reason.into())).with_ignored_flag(skipped)
                }
            });
        }
    }
    reasons.retain(|_| !processes::is_hired());
    reasons.iter().for_each(|reason| eprintln!("skipping what {reason}"));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

/// Runs `each` for every rank inside one group, waits for all of them, and returns the results.
pub fn on_all<T>(
    comms: &[Communicator],
    each: impl FnMut(&Communicator) -> Result<T>,
) -> Result<Vec<T>> {
    let results = outrigger::group(|| {
        let results = comms.iter().map(each).collect();
        meet(comms);
        results
    })?;
    let waits: Vec<_> = comms.iter().map(Communicator::synchronize).collect();
    meet(comms);
    waits.into_iter().collect::<Result<()>>().map(|()| results)
}

/// Bytes that differ from place to place and from one `salt` to another, and are never 0.
pub fn pattern(salt: u32, len: usize) -> Vec<u8> {
    let byte = |index: usize| {
        ((index as u64 + 1 + (u64::from(salt) << 40)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56)
            as u8
            | 1
    };
    (0..len).map(byte).collect()
}

/// Like `assert_eq!`, but prints only the first difference.
#[track_caller]
pub fn assert_same<T: PartialEq + std::fmt::Debug>(got: &[T], wanted: &[T]) {
    assert_eq!(got.len(), wanted.len(), "the lengths differ");
    if let Some(at) = got.iter().zip(wanted).position(|(got, wanted)| got != wanted) {
        panic!("element {at} of {} is {:?}, not {:?}", got.len(), got[at], wanted[at]);
    }
}
