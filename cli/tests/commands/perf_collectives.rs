//! `outrigger perf` for the collectives.

use super::{fails, outrigger, succeeds};
use serde_json::Value;
use std::process::Command;

fn perf(words: &str) -> Command {
    outrigger(&std::env::temp_dir(), &format!("perf {words} -n 2 -w 1 --ranks 3"))
}

#[test]
fn sizes_are_rounded_to_fit_the_ranks_and_checked() {
    let (whole, parted) = (&[4, 100, 100_000][..], &[12, 96, 99_996][..]);
    for (op, sizes, bus_factor) in [
        ("barrier", &[0][..], 1.0),
        ("broadcast", whole, 1.0),
        ("all_gather", parted, 2.0 / 3.0),
        ("reduce_scatter", parted, 2.0 / 3.0),
        ("all_reduce", whole, 4.0 / 3.0),
        ("all_to_all", parted, 2.0 / 3.0),
        ("all_to_all_uneven", whole, 8.0 / 9.0),
        ("sendrecv", whole, 1.0),
    ] {
        let mut printed = succeeds(&mut perf(&format!("{op} -b 100 -e 100000 -f 1000 --json")));
        if op != "barrier" {
            printed = succeeds(&mut perf(&format!("{op} -b 1 --json"))) + &printed;
        }
        let rows: Vec<Value> = printed.lines().map(|line| line.parse().unwrap()).collect();
        let got: Vec<_> = rows.iter().map(|row| row["bytes"].as_u64().unwrap()).collect();
        assert_eq!(got, sizes, "{op}");
        for row in rows {
            let number = |name: &str| row[name].as_f64().unwrap();
            assert_eq!(row["wrong"], 0, "{row}");
            assert!(number("ctas") >= 1.0 && number("time_us") > 0.0, "{row}");
            assert!((number("busbw") - number("algbw") * bus_factor).abs() < 1e-9, "{row}");
        }
    }
}

#[test]
fn the_table_has_the_usual_columns() {
    let printed = succeeds(&mut perf("all_gather -b 1200"));
    let words = |line| printed.lines().nth(line).unwrap().split_whitespace().collect::<Vec<_>>();
    assert_eq!(words(1).join(" "), "# size count type time (us) algbw (GB/s) busbw (GB/s) wrong");
    assert_eq!(words(2)[..3], ["1200", "100", "f32"]);
}

#[test]
fn flags_that_they_cannot_honour_are_refused() {
    fails(&mut perf("all_reduce --ctas 3"), "its own blocks");
    fails(&mut perf("sendrecv --queue trigger"), "use --queue gfd");
}
