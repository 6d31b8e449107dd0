//! `kprintln!`. The driver writes to the process's own output, so a second process runs the kernels.

use outrigger::{Backend, Communicator, Grid, Result};
use outrigger_compute_tests::printing::{print_numbers, print_text};
use outrigger_tests::harness::{Setup, Test};
use outrigger_tests::test;
use std::env;
use std::process::{self, Command};

const PRINT: &str = "--print";

pub fn tests() -> Vec<Test> {
    [test!(numbers_print_as_in_rust), test!(text_prints_as_in_rust)]
        .map(|test| test.only(Setup::is_plain).shares_gpu())
        .into()
}

/// Runs a kernel and exits, if this is the second process.
pub fn serve_if_asked() {
    let arguments: Vec<_> = env::args().collect();
    let [_, flag, setup, what] = &arguments[..] else { return };
    if flag != PRINT {
        return;
    }
    let backend = if setup == "cuda" { Backend::Cuda } else { Backend::Cpu };
    let comm = Communicator::builder().backend(backend).local(1).unwrap().remove(0);
    match what.as_str() {
        "numbers" => comm.launch(print_numbers, Grid::new(1, 3), (-42, 1.5f32)),
        _ => comm.launch(print_text, Grid::new(1, 1), (-42,)),
    }
    .unwrap();
    comm.synchronize().unwrap();
    process::exit(0);
}

fn printed(setup: &Setup, what: &str) -> Vec<String> {
    let output =
        Command::new(env::current_exe().unwrap()).args([PRINT, setup.name, what]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).lines().map(String::from).collect()
}

fn numbers_print_as_in_rust(setup: &Setup) -> Result<()> {
    let (mut from_each, from_first): (Vec<_>, Vec<_>) =
        printed(setup, "numbers").into_iter().partition(|line| line.contains("thread"));
    from_each.sort();
    assert_eq!(from_each, [0, 1, 2].map(|thread| format!("| thread {thread} of rank 0")));
    let wanted = [
        "| 100% {plain}",
        "| -42   -42 -42  | +42 -0042 18446744073709551615",
        "| ffffffd6 0x00FF 0x0 10",
        "| 1.5 1.500     1.50 1.5 1.5",
        "| true false",
    ];
    assert_eq!(from_first, wanted);
    Ok(())
}

fn text_prints_as_in_rust(setup: &Setup) -> Result<()> {
    assert_eq!(printed(setup, "text"), ["| negative %d   ab cd  | neg é"]);
    Ok(())
}
