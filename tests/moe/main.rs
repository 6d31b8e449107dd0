//! Mixture-of-experts exchanges give the host's result, bit for bit.

mod case;
mod example;
mod forms;
mod mistakes;
mod part;
mod sequences;
mod zero_copy;

fn main() {
    outrigger::internal::keep_ucx_runtimes();
    let tests = [
        forms::tests(),
        sequences::tests(),
        zero_copy::tests(),
        mistakes::tests(),
        example::tests(),
    ];
    outrigger_tests::harness::main(tests.into_iter().flatten())
}
