//! `outrigger perf moe`.

use super::{fails, outrigger, succeeds};
use serde_json::Value;
use std::process::Command;

fn moe(flags: &str) -> Command {
    outrigger(&std::env::temp_dir(), &format!("perf moe -n 2 -w 1 {flags}"))
}

#[test]
fn each_size_is_checked_by_puts_and_by_stores() {
    let printed = succeeds(&mut moe("--ranks 3 -b 5 -e 100 -f 4 --json"));
    let rows: Vec<Value> = printed.lines().map(|line| line.parse().unwrap()).collect();
    let sizes: Vec<_> = rows.iter().map(|row| row["bytes"].as_u64().unwrap()).collect();
    assert_eq!(sizes, [16, 32, 80]);
    for row in rows {
        assert_eq!(row["wrong"], 0);
        assert!(row["time_us"].is_f64() && row["direct_time_us"].is_f64(), "{row}");
    }
}

#[test]
fn flags_that_it_cannot_honour_are_refused() {
    fails(&mut moe("-b 1M"), "over the limit of 256 KiB");
    fails(&mut moe("--ctas 3"), "its own blocks");
    fails(&mut moe("--queue trigger"), "use --queue gfd");
}
