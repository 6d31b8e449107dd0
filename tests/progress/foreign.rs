//! Streams and memory that another library owns.

use crate::jobs::{Relay, assert_says, is_plain_cpu, is_plain_cuda};
use outrigger::{Communicator, Error, Location, Result};
use outrigger_tests::harness::{Setup, Test, assert_same};
use outrigger_tests::progress::stamp;
use outrigger_tests::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(windows_in_the_middle_of_a_vector).only(is_plain_cpu),
        test!(a_stream_and_a_buffer_of_cust).only(is_plain_cuda),
        test!(a_stream_and_a_slice_of_cudarc).only(is_plain_cuda),
        test!(pointers_that_the_gpu_cannot_use_are_refused).only(is_plain_cuda),
    ]
}

/// The other library's allocation. Each rank's tally and two windows lie in it, at odd offsets.
const WORDS: usize = 1024;
const OFFSETS: [[usize; 3]; 2] = [[1, 5, 131], [301, 333, 777]];
const ROUNDS: u64 = 5;

fn first_contents() -> Vec<u64> {
    let mut words = vec![u64::MAX; WORDS];
    OFFSETS.iter().for_each(|&[tally, ..]| words[tally..][..2].fill(0));
    words
}

/// Launches the relay's rounds, and does not wait for them.
///
/// # Safety
/// The [`WORDS`] words at `base` must outlive the communicators.
unsafe fn relay_within(comms: &[Communicator], base: *mut u64) -> Result<()> {
    let mut relays = Vec::new();
    for (comm, offsets) in comms.iter().zip(OFFSETS) {
        let [tally, from, to] = offsets.map(|offset| base.wrapping_add(offset));
        // SAFETY: the caller vouches for the allocation, and each range is inside it.
        relays.push(unsafe {
            Relay {
                tally: comm.buffer_from_raw(Location::Gpu, tally, 2)?,
                from: comm.window_from_raw(Location::Gpu, from, Relay::STAMPS)?,
                to: comm.window_from_raw(Location::Gpu, to, Relay::STAMPS)?,
            }
        });
    }
    (0..ROUNDS).try_for_each(|_| Relay::launch_all(&relays, comms))
}

fn check_contents(words: &[u64]) {
    let mut wanted = first_contents();
    for (rank, [tally, from, to]) in (0..).zip(OFFSETS) {
        wanted[tally..][..2].copy_from_slice(&[ROUNDS, ROUNDS * Relay::STAMPS as u64]);
        for index in 0..Relay::STAMPS {
            wanted[from + index] = stamp(ROUNDS - 1, rank, index);
            wanted[to + index] = stamp(ROUNDS - 1, 1 - rank, index);
        }
    }
    assert_same(words, &wanted);
}

fn windows_in_the_middle_of_a_vector(setup: &Setup) -> Result<()> {
    let mut words = first_contents();
    let comms = setup.job(2)?;
    // SAFETY: the vector is dropped last, and not touched until the shutdown.
    unsafe { relay_within(&comms, words.as_mut_ptr()) }?;
    comms.into_iter().try_for_each(Communicator::shutdown)?;
    check_contents(&words);
    Ok(())
}

/// Only the stream orders the upload, the launches and the download, here and below.
fn a_stream_and_a_buffer_of_cust(_setup: &Setup) -> Result<()> {
    #[cfg(feature = "cuda")]
    {
        use cust::memory::{AsyncCopyDestination, DeviceBuffer, LockedBuffer};
        use cust::prelude::{Context, CudaFlags, Device, Stream, StreamFlags};
        cust::init(CudaFlags::empty()).unwrap();
        let _context = Context::new(Device::get_device(0).unwrap()).unwrap();
        let stream = Stream::new(StreamFlags::NON_BLOCKING, None).unwrap();
        let mut pinned = LockedBuffer::from_slice(&first_contents()).unwrap();
        let mut buffer = DeviceBuffer::from_slice(&[0u64; WORDS]).unwrap();
        stream.synchronize().unwrap();
        let comms = _setup.job(2)?;
        // SAFETY: the communicators are dropped first, and the copies end before `pinned` is read.
        unsafe {
            let lent = outrigger::Stream::from_raw(stream.as_inner().cast());
            comms.iter().try_for_each(|comm| comm.set_stream(Some(lent)))?;
            buffer.async_copy_from(&pinned[..], &stream).unwrap();
            relay_within(&comms, buffer.as_device_ptr().as_mut_ptr())?;
            buffer.async_copy_to(&mut pinned[..], &stream).unwrap();
        }
        stream.synchronize().unwrap();
        check_contents(&pinned);
        comms.iter().try_for_each(Communicator::check)
    }
    #[cfg(not(feature = "cuda"))]
    unreachable!("this test needs the cuda feature")
}

fn a_stream_and_a_slice_of_cudarc(_setup: &Setup) -> Result<()> {
    #[cfg(feature = "cuda")]
    {
        use cudarc::driver::{CudaContext, DevicePtrMut};
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let mut slice = stream.clone_htod(&first_contents()).unwrap();
        let comms = _setup.job(2)?;
        // SAFETY: the communicators are dropped first.
        unsafe {
            let lent = outrigger::Stream::from_raw(stream.cu_stream().cast());
            comms.iter().try_for_each(|comm| comm.set_stream(Some(lent)))?;
            let (address, _written) = slice.device_ptr_mut(&stream);
            relay_within(&comms, address as *mut u64)?;
        }
        let words = stream.clone_dtoh(&slice).unwrap();
        stream.synchronize().unwrap();
        check_contents(&words);
        comms.iter().try_for_each(Communicator::check)
    }
    #[cfg(not(feature = "cuda"))]
    unreachable!("this test needs the cuda feature")
}

fn pointers_that_the_gpu_cannot_use_are_refused(setup: &Setup) -> Result<()> {
    let (comms, mut pageable) = (setup.job(1)?, [0u64; 4]);
    let owned = comms[0].buffer::<u64>(WORDS)?;
    let cases = [
        (Location::Gpu, pageable.as_mut_ptr(), 4, "is not memory of the communicator's GPU"),
        (Location::Host, pageable.as_mut_ptr(), 4, "is not pinned host memory"),
        (Location::Gpu, owned.as_ptr().wrapping_add(1), 1 << 30, "run past their allocation"),
        (Location::Gpu, owned.as_ptr().wrapping_byte_add(4), 1, "not aligned to 8 bytes"),
    ];
    for (location, pointer, len, why) in cases {
        // SAFETY: no launch gets the window.
        match unsafe { comms[0].window_from_raw(location, pointer, len) } {
            Err(Error::Invalid(message)) => assert_says(&message, why),
            other => panic!("{other:?}, although it {why}"),
        }
    }
    Relay::once(setup, &comms)
}
