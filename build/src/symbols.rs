//! Replaces the hashes in symbol names with serial numbers.
//!
//! rustc's hashes cover the host's platform, every dependency's version and, for a path
//! dependency outside the workspace, its path. None of those changes the code.

use std::collections::HashMap;

/// How a generated name starts, the text just before its hash, and the hash's hex digits.
const HASHED: [(&str, &str, usize); 3] =
    [("_ZN", "17h", 16), ("anon_$_", "anon_$_", 32), ("alloc_", "alloc_", 32)];

pub(crate) fn is_identifier(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$'
}

/// Numbers the hashes in order of first appearance.
pub(crate) fn renumber(ptx: &str) -> String {
    let mut serials = HashMap::new();
    let mut out = String::with_capacity(ptx.len());
    for word in ptx.split_inclusive(|c| !is_identifier(c)) {
        match split_at_hash(word) {
            Some((before, hash, after)) => {
                let next = serials.len();
                let serial = serials.entry(hash).or_insert(next);
                // The same width keeps the name one that demanglers read.
                out.push_str(&format!("{before}{serial:0width$x}{after}", width = hash.len()));
            }
            None => out.push_str(word),
        }
    }
    out
}

fn split_at_hash(word: &str) -> Option<(&str, &str, &str)> {
    let &(_, lead, digits) = HASHED.iter().find(|(start, ..)| word.starts_with(start))?;
    word.rmatch_indices(lead).find_map(|(at, _)| {
        let (before, rest) = word.split_at(at + lead.len());
        let (hash, after) = rest.split_at_checked(digits)?;
        hash.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some((before, hash, after))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn module(first: u64, second: u64, data: u128) -> String {
        format!(
            ".func _ZN1k1f17h{first:016x}E(.param .b64 _ZN1k1f17h{first:016x}E_param_0)\n\
             call _ZN1k1f17h{second:016x}E; mov.b64 %rd1, anon_$_{data:032x}_$_7;"
        )
    }

    #[test]
    fn hashes_vanish_but_names_stay_distinct() {
        assert_eq!(renumber(&module(0xfeed << 48, 0xabc, u128::MAX)), module(0, 1, 2));
    }

    #[test]
    fn other_names_and_numbers_stay() {
        let ptx = ".entry alloc_rows(k17h0123456789abcdefE) 0d3FF0000000000000 _ZN17hE é";
        assert_eq!(renumber(ptx), ptx);
    }
}
