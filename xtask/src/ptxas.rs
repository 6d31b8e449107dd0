//! Assembles PTX, which finds without a GPU what a driver would refuse to load.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};

use crate::install::Skips;

const ARCHITECTURES: [&str; 3] = ["sm_80", "sm_90", "sm_100"];

/// What one kernel takes of a thread; sizes are in bytes.
#[derive(Debug, Default, PartialEq)]
struct Usage {
    registers: u32,
    stack: u32,
    spills: u32,
    shared: u32,
}

pub fn assemble(ptxas: &Path, ptx: &Path, verbose: bool, skips: &mut Skips) -> Result<()> {
    let outputs = thread::scope(|scope| {
        let assemble = |arch| {
            let mut command = Command::new(ptxas);
            command.args(["--verbose", "--gpu-name", arch]).arg(ptx);
            command.arg("--output-file").arg(ptx.with_extension(format!("{arch}.cubin"))).output()
        };
        let runs = ARCHITECTURES.map(|arch| scope.spawn(move || assemble(arch)));
        runs.map(|run| run.join().expect("starting a program does not panic"))
    });
    for (arch, output) in ARCHITECTURES.into_iter().zip(outputs) {
        let output = output.with_context(|| format!("cannot start {}", ptxas.display()))?;
        let log = String::from_utf8_lossy(&output.stderr);
        if log.contains("is not defined for option") {
            let too_old = Err::<(), _>(anyhow!("{} is too old", ptxas.display()));
            skips.unless(&format!("assembling for {arch}"), too_old)?;
            continue;
        }
        let is_complaint =
            |line: &&str| line.starts_with("ptxas") && !line.starts_with("ptxas info");
        log.lines().filter(is_complaint).for_each(|line| eprintln!("{line}"));
        ensure!(output.status.success(), "{} does not assemble for {arch}", ptx.display());
        if verbose {
            // A reader that has closed the pipe has seen enough.
            let _ = print_table(arch, &usage(&log));
        }
    }
    Ok(())
}

fn print_table(arch: &str, kernels: &BTreeMap<&str, Usage>) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "registers  stack  spills  shared  kernel on {arch}")?;
    kernels.iter().try_for_each(|(name, Usage { registers, stack, spills, shared })| {
        writeln!(out, "{registers:9}  {stack:5}  {spills:6}  {shared:6}  {name}")
    })
}

/// Reads the log of `ptxas --verbose`. A kernel's spills include those of the functions it calls.
fn usage(log: &str) -> BTreeMap<&str, Usage> {
    let sections = log.split("Compiling entry function '").skip(1);
    let kernels = sections.filter_map(|section| section.split_once('\''));
    kernels
        .map(|(name, text)| {
            let first = |unit| figures(text, unit).next().unwrap_or(0);
            let usage = Usage {
                registers: first(" registers"),
                stack: first(" bytes stack frame").max(first(" bytes cumulative stack")),
                spills: figures(text, " bytes spill stores").sum(),
                shared: first(" bytes smem"),
            };
            (name, usage)
        })
        .collect()
}

/// The numbers that stand before `unit`.
fn figures(text: &str, unit: &str) -> impl Iterator<Item = u32> {
    text.match_indices(unit).filter_map(|(at, _)| text[..at].rsplit(' ').next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kernel_gets_its_own_figures() {
        let log = "\
ptxas info    : 11 bytes gmem
ptxas info    : Compiling entry function 'mover' for 'sm_90'
ptxas info    : Function properties for mover
    16 bytes stack frame, 8 bytes spill stores, 12 bytes spill loads
ptxas info    : Used 64 registers, used 1 barriers, 40 bytes cumulative stack size, 512 bytes smem
ptxas info    : Function properties for copy
    24 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads
ptxas info    : Compiling entry function 'gate' for 'sm_90'
ptxas info    : Function properties for gate
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 8 registers, used 0 barriers
";
        let mover = Usage { registers: 64, stack: 40, spills: 12, shared: 512 };
        let gate = Usage { registers: 8, ..Usage::default() };
        assert_eq!(usage(log), BTreeMap::from([("mover", mover), ("gate", gate)]));
    }
}
