//! `cargo xtask build-ptx`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use outrigger_build::Ptx;

use crate::install::{self, Skips};
use crate::process::announce;
use crate::ptxas;
use crate::workspace::{Package, Workspace};

/// The folders whose library is a kernel crate.
const KERNEL_FOLDERS: [&str; 4] = ["kernels", "tests", "examples", "benches"];
/// The built-in kernels ship as PTX, so that their users need no PTX toolchain.
pub const COMMITTED: &str = "kernels/kernels.ptx";

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub check: bool,
    pub verbose: bool,
    pub only: Vec<String>,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let mut skips = Skips::default();
    build(workspace, options, &mut skips)?;
    skips.report();
    Ok(())
}

pub fn build(workspace: &Workspace, options: &Options, skips: &mut Skips) -> Result<()> {
    let crates = selected(workspace, &options.only)?;
    install::toolchain()?;
    let assembler = skips.unless("assembling the PTX", install::ptxas())?;
    for package in crates {
        let ptx = compile(workspace, package)?;
        if let Some(assembler) = &assembler {
            ptxas::assemble(assembler, &ptx, options.verbose, skips)?;
        }
        if package.dir == workspace.root.join("kernels") {
            update(&workspace.root, &ptx, options.check)?;
        }
    }
    Ok(())
}

/// Brings the committed PTX up to date, without assembling it.
pub fn refresh(workspace: &Workspace) -> Result<()> {
    update(&workspace.root, &compile(workspace, workspace.require("kernels")?)?, false)
}

pub fn kernel_crates(workspace: &Workspace) -> impl Iterator<Item = &Package> {
    let packages = KERNEL_FOLDERS.iter().filter_map(|folder| workspace.in_folder(folder));
    packages.filter(|package| package.has_library())
}

fn selected<'a>(workspace: &'a Workspace, only: &[String]) -> Result<Vec<&'a Package>> {
    if only.is_empty() {
        return Ok(kernel_crates(workspace).collect());
    }
    if let Some(name) = only.iter().find(|name| !KERNEL_FOLDERS.contains(&name.as_str())) {
        bail!("`{name}` is not one of: {}", KERNEL_FOLDERS.join(", "));
    }
    only.iter().map(|folder| workspace.require(folder)).collect()
}

fn compile(workspace: &Workspace, package: &Package) -> Result<PathBuf> {
    announce(&format!("compiling {} to PTX", package.name));
    // With the features of the package's own build script, the two share one compilation.
    let ptx = if package.has_cuda_feature { Ptx::new().feature("cuda") } else { Ptx::new() };
    Ok(ptx.compile(&package.dir, &workspace.target_dir)?)
}

/// Leaves a fresh file untouched, since all that embeds it would be rebuilt.
fn update(root: &Path, built: &Path, check: bool) -> Result<()> {
    let (ptx, committed) = (fs::read(built)?, root.join(COMMITTED));
    if fs::read(&committed).is_ok_and(|old| old == ptx) {
        return Ok(());
    }
    ensure!(!check, "{COMMITTED} is stale; run `cargo xtask build-ptx` and commit the result");
    fs::write(&committed, &ptx).with_context(|| format!("cannot write {COMMITTED}"))?;
    eprintln!("wrote {COMMITTED} ({} KiB)", ptx.len().div_ceil(1024));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_fails_on_stale_ptx_and_writes_nothing() {
        let root = tempfile::tempdir().unwrap();
        let (root, built) = (root.path(), &root.path().join("built.ptx"));
        fs::create_dir(root.join("kernels")).unwrap();
        fs::write(root.join(COMMITTED), "old").unwrap();
        fs::write(built, "new").unwrap();

        let error = update(root, built, true).unwrap_err().to_string();
        assert!(error.contains("cargo xtask build-ptx"), "{error}");
        assert_eq!(fs::read(root.join(COMMITTED)).unwrap(), b"old");

        update(root, built, false).unwrap();
        assert_eq!(fs::read(root.join(COMMITTED)).unwrap(), b"new");
        update(root, built, true).unwrap();
    }
}
