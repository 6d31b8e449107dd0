//! The mixture-of-experts example gives the host's result, bit for bit.

mod layers;
mod refusals;

fn main() {
    outrigger_tests::harness::main(layers::tests().into_iter().chain(refusals::tests()))
}
