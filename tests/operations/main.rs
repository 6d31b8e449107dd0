//! Every operation of the device API, in every setup.

mod transfers;

fn main() {
    outrigger_tests::harness::main(transfers::tests())
}
