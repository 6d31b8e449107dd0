//! Whether this machine has a GPU, and how to build the `cuda` feature on one that has none.

use std::ffi::{c_int, c_uint};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use libloading::Library;

use crate::install;
use crate::workspace::Package;

/// The path of the NVIDIA driver's library, if it loads and finds a GPU.
pub fn driver() -> Option<PathBuf> {
    // SAFETY: the driver's initialisers ask nothing of the process that loads it.
    let library = unsafe { Library::new("libcuda.so.1") }.ok()?;
    // It starts threads, so it must stay loaded.
    let library = Box::leak(Box::new(library));
    // SAFETY: this is the signature in cuda.h, and 0 is the only valid argument.
    let status = unsafe { library.get::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit").ok()?(0) };
    if status != 0 {
        return None;
    }
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libcuda.so"))?;
    Some(line[line.find('/')?..].into())
}

/// Turns on the `cuda` feature of those `packages` that have it, and tells the linker where
/// `libcuda` is. That needs no CUDA toolkit.
pub fn enable<'a>(
    cargo: &mut Command,
    packages: impl IntoIterator<Item = &'a Package>,
) -> Result<()> {
    let with_feature = packages.into_iter().filter(|package| package.has_cuda_feature);
    cargo.args(with_feature.map(|package| format!("--features={}/cuda", package.name)));
    if env::var_os("CUDA_LIBRARY_PATH").is_none() {
        let dir = link_dir().context(
            "there is no libcuda to link; install micromamba, or set CUDA_LIBRARY_PATH to a \
             CUDA toolkit",
        )?;
        cargo.env("CUDA_LIBRARY_PATH", dir);
    }
    Ok(())
}

/// A folder with `lib64/stubs/libcuda.so`, which is where `cust` looks.
fn link_dir() -> Result<PathBuf> {
    const STUB: &str = "lib64/stubs/libcuda.so";
    let ours = install::cache_dir()?.join("cuda");
    if let Some(dir) = [&ours, Path::new("/usr/local/cuda")].iter().find(|d| d.join(STUB).exists())
    {
        return Ok(dir.into());
    }
    let library = driver().map_or_else(downloaded_stub, Ok)?;
    let link = ours.join(STUB);
    fs::create_dir_all(ours.join("lib64/stubs"))?;
    // A link to a driver that has since been replaced may still be there.
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(library, &link)?;
    Ok(ours)
}

fn downloaded_stub() -> Result<PathBuf> {
    let targets = fs::read_dir(install::cuda_tools()?.join("targets"))?.flatten();
    let mut stubs = targets.map(|target| target.path().join("lib/stubs/libcuda.so"));
    stubs.find(|stub| stub.exists()).context("the CUDA packages hold no stub")
}
