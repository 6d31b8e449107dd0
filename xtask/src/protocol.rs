//! Checks that PTX holds the memory operations that the queues rely on.
//!
//! The CPU back end cannot see them, and a GPU test may pass for long without them.

use anyhow::{Result, bail};

/// What must be there, and the opcode's parts: each is one of the choices between the bars.
const NEEDED: [(&str, &str); 5] = [
    ("16-byte write-through store, which posts a GFD", "st wt 16-byte"),
    ("16-byte system-scope store, which publishes a trigger", "st relaxed|release sys 16-byte"),
    ("system-scope fence, which releases a put's source", "fence sys"),
    ("system-scope load, which sees the proxy's progress", "ld relaxed|acquire sys"),
    ("GPU-scope atomic add, which claims a slot", "atom gpu add"),
];

/// An atomic has these. `core::sync::atomic` compiles to one that has lost them.
const SPELLED_OUT: &str = "relaxed|acquire|release|acq_rel cta|cluster|gpu|sys";

pub fn check(ptx: &str) -> Result<()> {
    let opcodes: Vec<_> = ptx.split([';', '\n']).filter_map(opcode).collect();
    for (what, pattern) in NEEDED {
        if !opcodes.iter().any(|opcode| fits(opcode, pattern)) {
            bail!("there is no {what}");
        }
    }
    // By the first word alone: `barrier.red` is no atomic.
    let is_atomic = |opcode: &str| opcode.starts_with("atom.") || opcode.starts_with("red.");
    match opcodes.iter().find(|opcode| is_atomic(opcode) && !fits(opcode, SPELLED_OUT)) {
        Some(atomic) => bail!("`{atomic}` states no ordering or no scope; write it as PTX"),
        None => Ok(()),
    }
}

/// A statement's first word, past any brace, label and predicate.
fn opcode(statement: &str) -> Option<&str> {
    let mut words = statement.split([' ', '\t', '{', '}']);
    words.find(|word| !word.is_empty() && !word.starts_with('@') && !word.ends_with(':'))
}

fn fits(opcode: &str, pattern: &str) -> bool {
    pattern.split(' ').all(|choices| match choices {
        "16-byte" => ["v2 b64|u64", "v4 b32|u32", "b128"].iter().any(|wide| fits(opcode, wide)),
        _ => choices.split('|').any(|choice| opcode.split('.').any(|part| part == choice)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOUND: &str = "
        st.global.wt.v2.u64 [%rd1], {%rd2, %rd3};
        @%p1 st.relaxed.sys.global.v4.b32 [%rd1], {%r1, %r2, %r3, %r4};
        $L1: fence.acq_rel.sys;
        { .reg .b64 t; ld.acquire.sys.u64 t, [%rd1]; }
        atom.relaxed.gpu.global.add.u64 %rd2, [%rd1], 1;";

    #[test]
    fn each_weakening_is_caught() {
        check(SOUND).unwrap();
        for (sound, weak, complaint) in [
            (".wt", "", "write-through"),
            (".wt.v2", ".wt", "write-through"),
            ("st.relaxed.sys", "st.relaxed.gpu", "trigger"),
            ("acq_rel.sys", "acq_rel.gpu", "fence"),
            ("ld.acquire.sys", "ld", "load"),
            ("relaxed.gpu", "relaxed.cta", "claims a slot"),
            ("$L1:", "atom.global.add.u32 %r1, [%rd1], 1;", "`atom.global.add.u32`"),
        ] {
            let message = check(&SOUND.replace(sound, weak)).unwrap_err().to_string();
            assert!(message.contains(complaint), "{message}");
        }
    }
}
