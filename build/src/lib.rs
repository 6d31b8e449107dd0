//! Compiles a crate of Outrigger kernels to PTX, with rustc's NVPTX back end or with rust-cuda.
//!
//! A *kernel crate* is a `#![no_std]` library that depends on `outrigger-device`. Cargo compiles
//! it for the host like any other, which gives the CPU back end its kernels. Its own `build.rs`
//! compiles the same library once more, for the GPU:
//!
//! ```no_run
//! // in `main` of build.rs
//! outrigger_build::Ptx::new().build();
//! ```
//!
//! `#[kernel]` embeds the result. Without the call, the kernels run on the CPU only.
//!
//! The package may also hold host programs and tests. What only they need goes under
//! `[target.'cfg(not(target_arch = "nvptx64"))'.dependencies]`.
//!
//! The manifest needs no profile and the crate no `#![feature]`. The PTX targets sm_80, or a later
//! [`Target`], and the driver compiles it for any GPU from there on. It is the same from every checkout path and names none:
//! on the GPU a panic's location has a line but no file.
//! `RUSTFLAGS` and compiler wrappers apply to the host build alone. The one thing to install is
//! the source of `core`: see [`Toolchain`].
//!
//! [`Ptx::compiler`] chooses rust-cuda instead, and [`embed`] takes PTX from its `cuda_builder`.

mod artifacts;
mod compile;
mod embed;
mod entries;
mod error;
mod hints;
mod options;
mod rust_cuda;
mod script;
mod symbols;
mod tidy;
mod toolchain;

use std::env;
use std::path::{Path, PathBuf};

pub use embed::embed;
#[cfg(fuzzing)]
pub use entries::finish_anything;
pub use error::Error;
pub use options::{Compiler, Target};
#[doc(hidden)]
pub use rust_cuda::{RUST_CUDA_FEATURES, RustCuda};
pub use toolchain::Toolchain;
#[doc(hidden)]
pub use toolchain::{KERNEL_FEATURES, RUST_VERSION, cache_dir};

use compile::Job;

/// The folder in Cargo's target directory that all kernel crates share, so `core` is built once.
/// It has its own Cargo lock: the outer build holds its parent's while a build script runs.
#[doc(hidden)]
pub const WORK_DIR: &str = "outrigger-ptx";

/// Compiles a kernel crate to PTX.
#[derive(Debug, Clone, Default)]
#[must_use = "nothing is compiled until `build` or `compile` is called"]
pub struct Ptx {
    features: Vec<String>,
    compiler: Option<Compiler>,
    target: Target,
}

impl Ptx {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Turns on one of the crate's Cargo features for the GPU build.
    pub fn feature(mut self, name: impl Into<String>) -> Self {
        self.features.push(name.into());
        self
    }

    /// Chooses the compiler. Otherwise the variable `OUTRIGGER_COMPILER` does, as `rustc` or
    /// `rust-cuda`, and without that it is rustc.
    pub fn compiler(self, compiler: Compiler) -> Self {
        Self { compiler: Some(compiler), ..self }
    }

    /// Lets the kernels use a later GPU's instructions, such as sm_90's for `bf16` and FP8. They
    /// then do not load on an earlier one.
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Compiles the library of the package whose build script is running, with the features of
    /// the host build, and has Cargo rerun the script when it or a dependency changes.
    ///
    /// The PTX file's path reaches the crate as `OUTRIGGER_PTX_<crate name>`. On failure this
    /// prints the cause and ends the build script. Within the GPU build itself it does nothing.
    pub fn build(self) {
        script::run(|| self.build_for_script());
    }

    /// Compiles the library in `manifest_dir` outside a build script, with its default features,
    /// and returns the path of the PTX, which lies under Cargo's target directory `target_dir`.
    ///
    /// # Errors
    ///
    /// When a tool is missing, the crate does not compile, or its PTX could not be loaded.
    pub fn compile(
        self,
        manifest_dir: impl AsRef<Path>,
        target_dir: impl AsRef<Path>,
    ) -> Result<PathBuf, Error> {
        let compiler = self.chosen_compiler()?;
        let work_dir = self.work_dir(compiler, &absolute(target_dir.as_ref())?);
        let job = Job {
            manifest_dir: &absolute(manifest_dir.as_ref())?,
            work_dir: &work_dir,
            out_dir: &work_dir,
            features: &self.features,
            default_features: true,
            compiler,
            target: self.target,
        };
        Ok(job.run()?.ptx)
    }

    fn build_for_script(mut self) -> Result<(), Error> {
        let out_dir = script::folder("OUT_DIR")?;
        let compiler = self.chosen_compiler()?;
        let enabled = env::var("CARGO_CFG_FEATURE").unwrap_or_default();
        self.features.extend(enabled.split(',').filter(|name| !name.is_empty()).map(String::from));
        let job = Job {
            manifest_dir: &script::folder("CARGO_MANIFEST_DIR")?,
            work_dir: &self.work_dir(compiler, target_dir_above(&out_dir)),
            out_dir: &out_dir,
            features: &self.features,
            default_features: false,
            compiler,
            target: self.target,
        };
        let built = job.run()?;
        for input in &built.inputs {
            println!("cargo:rerun-if-changed={}", input.display());
        }
        for variable in [options::COMPILER_VARIABLE].into_iter().chain(rust_cuda::VARIABLES) {
            println!("cargo:rerun-if-env-changed={variable}");
        }
        script::announce(&built.crate_name, &built.ptx);
        Ok(())
    }

    fn chosen_compiler(&self) -> Result<Compiler, Error> {
        self.compiler.map_or_else(Compiler::from_env, Ok)
    }

    /// Each compiler and target has its own, so that crates which differ do not evict each other.
    fn work_dir(&self, compiler: Compiler, target_dir: &Path) -> PathBuf {
        match (compiler, self.target) {
            (Compiler::Rustc, Target::Sm80) => target_dir.join(WORK_DIR),
            (compiler, target) => target_dir.join(WORK_DIR).join(format!("{compiler}-{target}")),
        }
    }
}

fn absolute(path: &Path) -> Result<PathBuf, Error> {
    std::path::absolute(path).map_err(Error::at(path))
}

/// `OUT_DIR` is `TARGET/PROFILE/build/…/out`. In any other layout each crate builds by itself.
fn target_dir_above(out_dir: &Path) -> &Path {
    let build = out_dir.ancestors().skip(2).take(2).find(|dir| dir.ends_with("build"));
    build.and_then(|dir| dir.ancestors().nth(2)).unwrap_or(out_dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_share_one_target_dir() {
        for out_dir in ["/build/t/debug/build/a-1/out", "/build/t/release/build/b/2/out"] {
            assert_eq!(target_dir_above(Path::new(out_dir)), Path::new("/build/t"));
        }
        let foreign = Path::new("/build/sandbox/a/b/out");
        assert_eq!(target_dir_above(foreign), foreign);
    }
}
