//! `cargo xtask demo`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};

use crate::cuda;
use crate::workspace::Workspace;

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let cli = workspace.require("cli")?;
    let mut cargo = workspace.cargo("run");
    cargo.args(["--release", "--package", &cli.name, "--bin", "outrigger"]);
    if cuda::driver().is_some() {
        cuda::enable(&mut cargo, [cli])?;
    }
    // The demo takes this process's place, so signals and the exit status are its own.
    Err(cargo.args(["--", "demo"]).args(args).exec()).context("cannot start cargo")
}
