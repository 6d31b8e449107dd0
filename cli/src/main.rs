//! The `outrigger` command.

#[macro_use]
mod console;
mod demo;
mod doctor;
mod job;
mod new;
mod perf;
mod run;

use clap::{Parser, Subcommand};
use std::process::ExitCode;

/// GPU-initiated communication for Rust kernels
#[derive(Parser)]
#[command(name = "outrigger", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Doctor(doctor::Args),
    New(new::Args),
    Perf(perf::Args),
    Run(run::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Demo(args) => demo::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::New(args) => new::run(&args),
        Command::Perf(args) => perf::run(&args),
        Command::Run(args) => match run::run(&args) {
            Ok(status) => return status,
            Err(error) => Err(anyhow::Error::new(error).context("cannot start the job")),
        },
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as in `outrigger perf put | head -1`.
        Err(error) if error.is::<console::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            console::error(&error);
            ExitCode::FAILURE
        }
    }
}
