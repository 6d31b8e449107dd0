//! Any text as a compiler's output, a kernel's description, a printout of UCX's, or a variable.
#![no_main]

use outrigger::device::internal::Signature;

libfuzzer_sys::fuzz_target!(|text: &str| {
    outrigger_build::finish_anything(text);
    if (Signature { hash: 7, sizes: &[8] }).check(text, "k").is_ok() {
        assert!(text.contains("// outrigger.kernel k "));
    }
    outrigger::internal::fuzz_ucx_text(text);
    outrigger_nccl::choose_by_anything(text);
});
