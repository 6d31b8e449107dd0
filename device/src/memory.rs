//! Elements that other threads, the mover or a peer may write at any time.

use crate::arch::{self, Order, Scope};
use bytemuck::Pod;
use core::marker::PhantomData;
use core::ops::{Range, RangeBounds};
use outrigger_shared::span_of;

/// An array that a kernel reads and writes by copy: a buffer, a window's memory, or shared memory.
///
/// Others may write it at any time, so it lends no references. An element read while it is being
/// written may be torn. An index out of range panics, which faults the communicator.
///
/// An access is as wide as the element's alignment: [`cast`](Self::cast) to `u128` for 16 bytes at a time.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Memory<T> {
    address: u64,
    len: usize,
    element: PhantomData<*mut T>,
}

/// The bytes of `value`, in the low bytes of a word.
#[inline(always)]
pub(crate) fn to_word<T: Pod>(value: T) -> u64 {
    const { assert!(size_of::<T>() >= 1 && size_of::<T>() <= 8, "the value must be 1 to 8 bytes") };
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    u64::from_le_bytes(bytes)
}

impl<T: Pod> Memory<T> {
    /// The bytes in one access.
    const UNIT: usize = if align_of::<T>() < 16 { align_of::<T>() } else { 16 };

    #[inline(always)]
    pub(crate) fn new(address: u64, len: usize) -> Self {
        Self { address, len, element: PhantomData }
    }

    /// The `len` elements at `pointer`, for a kernel that finds its buffers in a table.
    ///
    /// # Safety
    /// They must be aligned, and valid wherever the result is used.
    #[inline(always)]
    pub unsafe fn from_raw(pointer: *mut T, len: usize) -> Self {
        Self::new(pointer as u64, len)
    }

    /// The number of elements.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first element's address.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.address as *mut T
    }

    #[inline(always)]
    #[track_caller]
    fn address_of(self, index: usize) -> u64 {
        assert!(index < self.len, "index {index} is out of range for {} elements", { self.len });
        self.address + (index * size_of::<T>()) as u64
    }

    /// A copy of an element.
    #[inline(always)]
    #[track_caller]
    pub fn get(self, index: usize) -> T {
        let (address, mut value) = (self.address_of(index), T::zeroed());
        for unit in 0..size_of::<T>() / Self::UNIT {
            let (from, to) = (address + (unit * Self::UNIT) as u64, &raw mut value);
            // SAFETY: the element is in range, `value` is as large, and both are aligned to a unit.
            unsafe {
                match Self::UNIT {
                    1 => to.cast::<u8>().add(unit).write(arch::read_1(from)),
                    2 => to.cast::<u16>().add(unit).write(arch::read_2(from)),
                    4 => to.cast::<u32>().add(unit).write(arch::read_4(from)),
                    8 => to.cast::<u64>().add(unit).write(arch::read_8(from)),
                    _ => to.cast::<[u64; 2]>().add(unit).write(arch::read_16(from)),
                }
            }
        }
        value
    }

    /// Overwrites an element.
    #[inline(always)]
    #[track_caller]
    pub fn set(self, index: usize, value: T) {
        let address = self.address_of(index);
        for unit in 0..size_of::<T>() / Self::UNIT {
            let (from, to) = (&raw const value, address + (unit * Self::UNIT) as u64);
            // SAFETY: the element is in range, `value` has no padding, and both are aligned to a unit.
            unsafe {
                match Self::UNIT {
                    1 => arch::write_1(to, from.cast::<u8>().add(unit).read()),
                    2 => arch::write_2(to, from.cast::<u16>().add(unit).read()),
                    4 => arch::write_4(to, from.cast::<u32>().add(unit).read()),
                    8 => arch::write_8(to, from.cast::<u64>().add(unit).read()),
                    _ => arch::write_16(to, from.cast::<[u64; 2]>().add(unit).read()),
                }
            }
        }
    }

    /// The elements in `range`.
    #[inline(always)]
    #[track_caller]
    #[must_use]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let Range { start, end } = span_of(range, self.len);
        assert!(
            start <= end && end <= self.len,
            "{start}..{end} is out of range for {} elements",
            { self.len }
        );
        Self::new(self.address + (start * size_of::<T>()) as u64, end - start)
    }

    /// The same bytes as elements of `U`, leaving out a last one that is not whole.
    /// Panics unless the first element is aligned for `U`.
    #[inline(always)]
    #[track_caller]
    #[must_use]
    pub fn cast<U: Pod>(self) -> Memory<U> {
        const { assert!(size_of::<U>() > 0, "elements cannot be empty") };
        assert!(
            self.address.is_multiple_of(align_of::<U>() as u64),
            "the memory is not aligned for that type"
        );
        Memory::new(self.address, self.len * size_of::<T>() / size_of::<U>())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// An integer that has atomic operations: `u32`, `i32`, `u64` or `i64`.
pub trait Integer: Pod + sealed::Sealed {}

macro_rules! integers {
    ($($type:ty)*) => {$(impl sealed::Sealed for $type {} impl Integer for $type {})*};
}
integers!(u32 i32 u64 i64);

/// Atomic with the mover's adds and with other GPUs' atomics, except in host memory.
impl<T: Integer> Memory<T> {
    #[inline(always)]
    fn element(word: u64) -> T {
        bytemuck::pod_read_unaligned(&word.to_le_bytes()[..size_of::<T>()])
    }

    /// Adds to an element, wrapping, and returns what it was. Orders nothing else: see [`fence`](crate::fence).
    #[inline(always)]
    #[track_caller]
    pub fn atomic_add(self, index: usize, value: T) -> T {
        let (address, value) = (self.address_of(index), to_word(value));
        // SAFETY: the element is in range, and aligned to its size.
        Self::element(unsafe { arch::fetch_add_anywhere(address, value, size_of::<T>()) })
    }

    /// Reads an element with acquire ordering, so that what was written before it is visible too.
    #[inline(always)]
    #[track_caller]
    pub fn atomic_load(self, index: usize) -> T {
        let address = self.address_of(index);
        // SAFETY: the element is in range, and aligned to its size.
        Self::element(unsafe {
            match size_of::<T>() {
                4 => arch::load_u32(address, Order::Acquire, Scope::System).into(),
                _ => arch::load_u64(address, Order::Acquire, Scope::System),
            }
        })
    }

    /// Overwrites an element. Orders nothing else: see [`fence`](crate::fence).
    #[inline(always)]
    #[track_caller]
    pub fn atomic_store(self, index: usize, value: T) {
        let (address, value) = (self.address_of(index), to_word(value));
        // SAFETY: the element is in range, and aligned to its size.
        unsafe {
            match size_of::<T>() {
                4 => arch::store_u32(address, value as u32, Scope::System),
                _ => arch::store_u64(address, value, Scope::System),
            }
        }
    }
}
