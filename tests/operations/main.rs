//! Every operation of the device API, in every setup.

mod transfers;
mod ucx;

fn main() {
    outrigger_tests::harness::main([transfers::tests(), ucx::tests()].into_iter().flatten())
}
