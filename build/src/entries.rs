//! Checks a module's entry points against what `#[kernel]` says of them.
//!
//! For each kernel the macro leaves `// outrigger.kernel ENTRY HASH SIZES...`, whatever becomes of
//! its function. The loader trusts that line, so here it is compared with the PTX's own declaration.

use std::collections::HashMap;

use crate::error::Error;
use crate::symbols::is_identifier;

pub(crate) const DESCRIPTION: &str = "outrigger.kernel ";

/// The name of each described kernel, and the bytes in each of its parameters.
pub(crate) fn described(ptx: &str) -> impl Iterator<Item = (&str, Vec<usize>)> {
    ptx.lines().filter_map(|line| {
        let mut words = line.strip_prefix("// ")?.strip_prefix(DESCRIPTION)?.split(' ');
        let name = words.next()?;
        // Compilers leave empty parameters out.
        let sizes = words.skip(1).flat_map(str::parse).filter(|&size| size > 0);
        Some((name, sizes.collect()))
    })
}

/// The same, from the `.entry` directives of tidied PTX.
fn declared(ptx: &str) -> impl Iterator<Item = (&str, Vec<usize>)> {
    ptx.split(".entry ").skip(1).filter_map(|rest| {
        let (name, rest) = rest.split_at(rest.find(|c| !is_identifier(c))?);
        let (parameters, _) = rest.trim_start().strip_prefix('(')?.split_once(')')?;
        Some((name, parameters.split(',').filter_map(parameter_size).collect()))
    })
}

/// Reads `.param .u32 name` or `.param .align 8 .b8 name[24]`.
fn parameter_size(parameter: &str) -> Option<usize> {
    let bits_of = |word: &str| word.strip_prefix('.')?.get(1..)?.parse::<usize>().ok();
    let bits = parameter.split_whitespace().find_map(bits_of)?;
    let count = parameter.split(['[', ']']).nth(1).map_or(Ok(1), str::parse).ok()?;
    (bits / 8).checked_mul(count)
}

pub(crate) fn check(ptx: &str) -> Result<(), Error> {
    let declared: HashMap<_, _> = declared(ptx).collect();
    let mut missing = Vec::new();
    for (name, sizes) in described(ptx) {
        match declared.get(name) {
            None => missing.push(format!("`{name}`")),
            Some(found) if *found == sizes => {}
            Some(found) => {
                return Err(Error::invalid_ptx(format!(
                    "the compiler gave `{name}` parameters of {found:?} bytes, but a launch passes \
                     {sizes:?}; put the ones that differ in a `#[repr(C)]` struct"
                )));
            }
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error::invalid_ptx(format!(
        "the PTX has no entry point for {}; its compiler is neither rustc's back end nor a \
         rust-cuda that `#[kernel]` recognises",
        missing.join(", ")
    )))
}

/// Panics if a reader of a compiler's output does, or if what they accept lacks a kernel's entry.
#[cfg(fuzzing)]
pub fn finish_anything(assembly: &str) {
    if let Ok(ptx) = crate::compile::finish(assembly) {
        assert!(described(&ptx).all(|(name, _)| ptx.contains(&format!(".entry {name}"))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODULE: &str = "// outrigger.kernel k_a 77 152 0 4 8\n// outrigger.kernel k_ab 78 2\n\
        .visible .entry k_a(\n.param .align 8 .b8 p0[152],\n.param .f32 p1,\n\
        .param .u64 .ptr .align 1 p2\n)\n{\n}\n\
        .entry k_ab\n(\n.param .u16 p0\n)\n{\n}\n.visible .entry foreign()\n{\n}\n";

    fn complaint(from: &str, to: &str) -> String {
        check(&MODULE.replace(from, to)).unwrap_err().to_string()
    }

    #[test]
    fn every_described_kernel_needs_its_entry_point() {
        check(MODULE).unwrap();
        assert!(complaint(".entry k_a(", ".func k_a(").contains("no entry point for `k_a`;"));
        assert!(complaint(".entry", ".func").contains("`k_a`, `k_ab`"));
    }

    #[test]
    fn parameters_that_a_compiler_splits_or_widens_are_refused() {
        assert!(complaint(".f32 p1", ".u16 p1,\n.param .u16 p3").contains("[152, 2, 2, 8]"));
        assert!(complaint(".u16", ".u32").contains("`k_ab` parameters of [4] bytes"));
    }
}
