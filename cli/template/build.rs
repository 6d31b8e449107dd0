//! Compiles the library's kernels to PTX. The CPU back end needs none.

fn main() {
    if cfg!(feature = "cuda") {
        outrigger_build::Ptx::new().build();
    }
}
