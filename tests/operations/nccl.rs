//! NCCL 2.28.9's own device code as a client. `cargo xtask` fetches its headers and compiles the client.

use crate::stage::{By, Role, Stage, small};
use fastrand::Rng;
use outrigger::device::{Memory, Window};
use outrigger::{ExternalKernel, Grid, Result};
use outrigger_shared::handle::WindowHandle;
use outrigger_shared::{Action, Gfd, GfdFields, GinContext, Place, SignalOp};
use outrigger_tests::harness::{Need, Setup, Test, assert_same, on_all};
use outrigger_tests::test;
use std::mem::offset_of;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

const HEADERS: [&str; 2] = ["OUTRIGGER_NCCL_INCLUDE", "OUTRIGGER_CUDA_INCLUDE"];
const CLIENT: &str = "OUTRIGGER_NCCL_CLIENT";

fn unset(name: &str) -> Option<String> {
    env::var_os(name).is_none().then(|| format!("{name} is not set; `cargo xtask test` sets it"))
}

pub fn tests() -> Vec<Test> {
    let headers = Need { name: "nccl", missing: || HEADERS.into_iter().find_map(unset) };
    let client = Need { name: "nccl", missing: || unset(CLIENT) };
    vec![
        test!(our_layouts_match_nccls_header).only(|setup| setup.name == "cpu").needs(headers),
        test!(nccls_device_code_posts_to_our_proxy).only(Setup::is_cuda).needs(client),
    ]
}

/// Random fields, and the line that says them to `layout.cc`.
fn random_case(rng: &mut Rng) -> (GfdFields, String) {
    let mut place = || Place::new(rng.u64(1..1 << 63), rng.u64(..1 << 63));
    let (mut from, mut to, value, operand) = (place(), place(), rng.u64(..), rng.u64(..));
    let (kind, signal, id, counter) = (rng.u8(..3), rng.usize(..3), rng.u16(..), rng.u16(..));
    let size = [rng.u64(..1 << 57), 1 << rng.u32(..4), 0][usize::from(kind)];
    let action = match kind {
        0 => Action::Put { from, to, size },
        1 => Action::Inline { to, value: value & u64::MAX >> (64 - 8 * size), size },
        _ => {
            (from, to) = Default::default();
            Action::None
        }
    };
    let fields = GfdFields {
        signal: [None, Some(SignalOp::Increment(id)), Some(SignalOp::Add(id, operand))][signal],
        counter: rng.bool().then_some(counter),
        ..GfdFields::new(action)
    };
    let (garbage, inline, counted) = (rng.u8(..), kind == 1, fields.counter.is_some());
    let data =
        format!("{size} {value} {} {} {} {}", from.window, from.offset, to.window, to.offset);
    let (inline, counted) = (u8::from(inline), u8::from(counted));
    (fields, format!("{garbage} {inline} {data} {signal} {id} {operand} {counted} {counter}\n"))
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn our_layouts_match_nccls_header(_: &Setup) -> Result<()> {
    let (package, scratch) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let [program, input] = ["layout", "input"].map(|name| scratch.path().join(name));
    let [nccl, cuda] = HEADERS.map(|name| Path::new(&env::var_os(name).unwrap()).to_owned());
    let mut compile = Command::new("c++");
    compile.args(["-std=c++17", "-o"]).arg(&program).arg(package.join("nccl/layout.cc"));
    for folder in [nccl, cuda.join("cccl"), cuda, package.join("../device/include")] {
        compile.arg("-I").arg(folder);
    }
    output_of(&mut compile);

    let mut rng = Rng::with_seed(1);
    let (cases, text): (Vec<_>, String) = (0..2000).map(|_| random_case(&mut rng)).unzip();
    fs::write(&input, text).unwrap();
    let printed = output_of(Command::new(program).stdin(fs::File::open(input).unwrap()));
    let numbers = |line: &str| line.split_whitespace().map(|word| word.parse().unwrap()).collect();
    let lines: Vec<Vec<u64>> = printed.lines().map(numbers).collect();

    let handle = size_of::<Memory<u8>>();
    let ours = [
        size_of::<GinContext>(),
        offset_of!(GinContext, nranks),
        offset_of!(GinContext, queue_size),
        offset_of!(GinContext, queues),
        offset_of!(GinContext, pis),
        offset_of!(GinContext, cis),
        offset_of!(GinContext, counters),
        offset_of!(GinContext, signals),
        size_of::<Memory<u8>>(),
        size_of::<Window<u8>>(),
        handle + offset_of!(WindowHandle, handle),
        handle + offset_of!(WindowHandle, peers),
        handle + offset_of!(WindowHandle, ranks),
        handle + offset_of!(WindowHandle, in_host_memory),
    ];
    assert_eq!(lines[0], ours.map(|number| number as u64));
    assert_eq!(lines.len(), 1 + cases.len());
    for (words, fields) in lines[1..].iter().zip(cases) {
        let gfd = Gfd(words[..].try_into().unwrap());
        assert_eq!((gfd.is_complete(), gfd.decode()), (true, Ok(fields)), "{gfd:x?}");
    }
    Ok(())
}

/// The constants here are those of `exchange` in `client.cu`.
fn nccls_device_code_posts_to_our_proxy(setup: &Setup) -> Result<()> {
    type Parameters = (u32, u32, Window<u32>, Window<u32>, Window<u8>, Memory<[u64; 6]>);
    const BLOCKS: usize = 2;
    const THREADS: usize = 64;
    const ROW: usize = 5;
    static IMAGE: LazyLock<Vec<u8>> =
        LazyLock::new(|| fs::read(env::var_os(CLIENT).unwrap()).unwrap());
    // SAFETY: those are its parameters, and the windows below are as large as it takes them to be.
    let exchange = unsafe { ExternalKernel::<Parameters>::new(&IMAGE, "exchange") };

    // Each round is two laps of each queue.
    let rounds = setup.scale(200, 12);
    let jobs = rounds * BLOCKS * THREADS;
    let comms = setup.job_with(3, |builder| small(builder).queue_depth(THREADS))?;
    let stage = Stage::on(setup, comms, 1)?;
    let results = on_all(&stage.comms, |comm| {
        let from = setup.window(comm, BLOCKS * THREADS * ROW)?;
        let (to, values) = (setup.window(comm, jobs * ROW)?, setup.window(comm, 16 * jobs)?);
        let reports = comm.buffer(BLOCKS)?;
        let arguments = (comm.rank().0, rounds as u32, &from, &to, &values, &reports);
        comm.launch_external(&exchange, Grid::new(BLOCKS, THREADS), arguments)?;
        Ok((Role::of(comm), to, values, reports))
    })?;
    for (me, to, values, reports) in results {
        let puts = (rounds * THREADS) as u64;
        assert_eq!(
            reports.to_vec()?,
            [[rounds as u64, puts, puts * 0x1_0002_0003, puts, 0, 0]; BLOCKS]
        );
        let words = (0..(jobs * ROW) as u32).map(|index| (me.previous + 1) << 28 | index);
        assert_same(&to.to_vec()?, &words.collect::<Vec<_>>());
        let mut wanted = vec![0; 16 * jobs];
        for job in 0..jobs {
            let value = (job as u64 + 1 + (u64::from(me.previous) << 32))
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let size = 1 << (job / (BLOCKS * THREADS) % 4);
            wanted[16 * job + job % 7..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
        }
        assert_same(&values.to_vec()?, &wanted);
    }
    // Rust kernels go on where the client left off.
    stage.run(By::Warp, |me| vec![me.barrier()])
}
