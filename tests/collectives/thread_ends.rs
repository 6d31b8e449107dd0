//! Groups on a thread that is ending.

use crate::groups::Pair;
use outrigger::{Result, group, group_start};
use outrigger_tests::harness::{Setup, Test};
use outrigger_tests::test;
use std::cell::Cell;
use std::sync::Arc;
use std::thread;

pub fn tests() -> Vec<Test> {
    [test!(a_group_left_open_is_cancelled), test!(a_thread_locals_destructor_can_make_calls)]
        .map(|test| test.only(Setup::is_plain))
        .into()
}

fn a_group_left_open_is_cancelled(setup: &Setup) -> Result<()> {
    let pair = Arc::new(Pair::new(setup)?);
    let lent = pair.clone();
    let record = move || {
        group_start();
        group_start();
        lent.record()
    };
    let launches = thread::spawn(record).join().unwrap()?;
    pair.assert_cancelled(&launches, "thread ended")
}

fn a_thread_locals_destructor_can_make_calls(setup: &Setup) -> Result<()> {
    struct CallsWhenDropped(Arc<Pair>);
    impl Drop for CallsWhenDropped {
        fn drop(&mut self) {
            group(|| self.0.record()).unwrap();
        }
    }
    thread_local!(static KEPT: Cell<Option<CallsWhenDropped>> = const { Cell::new(None) });

    let pair = Arc::new(Pair::new(setup)?);
    let lent = CallsWhenDropped(pair.clone());
    // Variables go in the reverse of the order of their first use, so Outrigger's go first.
    let keep = move || {
        KEPT.set(Some(lent));
        group(|| Ok(()))
    };
    thread::spawn(keep).join().unwrap()?;
    pair.assert_ran_once()
}
