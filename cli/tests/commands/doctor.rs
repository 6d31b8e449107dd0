//! `outrigger doctor`.

use crate::{outrigger, succeeds, text};
use serde_json::Value;
use std::env::temp_dir;
use std::process::Command;

/// The doctor, without UCX, which would look at this machine's network devices.
fn doctor(flags: &str) -> Command {
    let mut command = outrigger(&temp_dir(), &format!("doctor {flags}"));
    command.env("OUTRIGGER_UCX_LIBRARY", "/nowhere/libucp.so.0");
    command
}

#[test]
fn what_is_missing_comes_with_its_remedy_and_is_no_failure() {
    let printed = succeeds(doctor("--json").env("RUSTC", "/nowhere/rustc"));
    let report: Value = serde_json::from_str(&printed).unwrap();
    let checks = &report["checks"];
    assert_eq!((&report["ok"], &checks["cpu_test"]["status"]), (&true.into(), &"ok".into()));
    for (check, remedy) in [("ucx", "libucx0"), ("ptx_toolchain", "rustup"), ("ucx_test", "UCX")] {
        assert_eq!(checks[check]["status"], "missing", "{printed}");
        assert!(checks[check]["remedy"].as_str().unwrap().contains(remedy), "{printed}");
    }
    for check in ["driver", "gpus", "peer_access", "locked_memory"] {
        assert!(checks[check]["summary"].is_string(), "{printed}");
    }
}

#[test]
fn a_bad_variable_fails_the_self_test_by_name() {
    let output = doctor("").env("OUTRIGGER_QUEUE_DEPTH", "100").output().unwrap();
    let printed = text(&output.stdout);
    assert_eq!(output.status.code(), Some(1));
    assert!(printed.contains("correct or unset OUTRIGGER_QUEUE_DEPTH"), "{printed}");
    assert!(printed.contains("failed  CPU test") && !printed.contains('\x1b'), "{printed}");
}
