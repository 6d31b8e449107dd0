//! Collectives, sends and receives, and groups, in every setup.

mod data;
mod groups;
mod joins;
mod messages;
mod mistakes;
mod moving;
mod reducing;
mod sequences;

fn main() {
    let areas = [
        moving::tests(),
        reducing::tests(),
        messages::tests(),
        sequences::tests(),
        mistakes::tests(),
        groups::tests(),
        joins::tests(),
    ];
    outrigger_tests::harness::main(areas.into_iter().flatten())
}
