//! The CPU forms of kernels, by entry name.

use outrigger_device::{Comm, Kernel, internal};
use outrigger_kernels::{bracket, collectives, host_calls, mover};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, LazyLock};

/// What each thread of one launch runs.
pub(crate) type Body = Box<dyn Fn() + Send + Sync>;
/// Copies a launch's parameters, given the array of pointers to them.
type Binder = Arc<dyn Fn(*const *const c_void) -> Body + Send + Sync>;

static KERNELS: LazyLock<Mutex<HashMap<&str, Binder>>> = LazyLock::new(|| {
    // SAFETY: these are only described here. Whoever launches one vouches for its parameters.
    let own = unsafe {
        [
            entry(bracket::add_word()),
            entry(bracket::await_call()),
            entry(bracket::mark_call()),
            entry(bracket::mark_replay()),
            entry(collectives::copy_bytes()),
            entry(bracket::detect_overlap()),
            entry(bracket::finish()),
            entry(bracket::gate()),
            entry(collectives::exchange()),
            entry(collectives::lay_out_parts()),
            entry(collectives::scale()),
            entry(collectives::scheduled::scheduled()),
            entry(host_calls::host_call()),
            entry(host_calls::host_put()),
            entry(collectives::mapped::bulk()),
            entry(collectives::mapped::packets()),
            entry(mover::boost()),
            entry(mover::mover()),
        ]
    };
    Mutex::new(own.into())
});

/// The tuple of a kernel's parameters after its `Comm`.
pub trait Parameters: Copy + 'static {
    /// The size and alignment of each.
    const LAYOUTS: &[(usize, usize)];

    /// # Safety
    /// `pointers` must list a valid value for each that is not empty.
    unsafe fn read(pointers: *const *const c_void) -> Self;
}

/// # Safety
/// Unless `T` is empty, the first of `pointers` must lead to one.
unsafe fn next<T>(pointers: &mut *const *const c_void) -> T {
    // SAFETY: the caller vouches for the pointer. PTX has no empty parameters.
    unsafe {
        if size_of::<T>() == 0 {
            return std::mem::zeroed();
        }
        std::mem::replace(pointers, pointers.add(1)).read().cast::<T>().read_unaligned()
    }
}

macro_rules! tuples {
    ($($First:ident $($Rest:ident)*)?) => {
        impl<$($First: Copy + 'static, $($Rest: Copy + 'static),*)?> Parameters for ($($First, $($Rest),*)?) {
            const LAYOUTS: &[(usize, usize)] =
                &[$((size_of::<$First>(), align_of::<$First>()), $((size_of::<$Rest>(), align_of::<$Rest>())),*)?];

            #[allow(unused, clippy::unused_unit)]
            unsafe fn read(mut pointers: *const *const c_void) -> Self {
                // SAFETY: the caller vouches for the pointers.
                unsafe { ($(next::<$First>(&mut pointers), $(next::<$Rest>(&mut pointers)),*)?) }
            }
        }
        $(tuples!($($Rest)*);)?
    };
}
tuples!(A B C D E F G H I J K L);

/// A launch's parameters, whose addresses any thread may use, as any of a GPU's could.
#[derive(Clone, Copy)]
struct Bound<P>(fn(Comm, P), Comm, P);

// SAFETY: see above.
unsafe impl<P> Send for Bound<P> {}
// SAFETY: see above.
unsafe impl<P> Sync for Bound<P> {}

impl<P> Bound<P> {
    fn run(self) {
        self.0(self.1, self.2);
    }
}

fn entry<P: Parameters>(kernel: Kernel<P>) -> (&'static str, Binder) {
    let (.., run) = internal::parts_of(kernel);
    let bind = move |mut pointers| -> Body {
        // SAFETY: the launch gives a pointer for each parameter.
        let bound = unsafe { Bound(run, next(&mut pointers), P::read(pointers)) };
        Box::new(move || bound.run())
    };
    (kernel.name(), Arc::new(bind))
}

/// Lets the driver run a test's kernel. Launch the result, whose PTX declares it and has no code.
pub fn kernel<P: Parameters>(kernel: impl Into<Kernel<P>>) -> Kernel<P> {
    let kernel = kernel.into();
    KERNELS.lock().extend([entry(kernel)]);
    let name = kernel.name();
    let layouts = [&(size_of::<Comm>(), align_of::<Comm>())].into_iter().chain(P::LAYOUTS);
    let declare =
        |(index, (size, align))| format!(".param .align {align} .b8 {name}_param_{index}[{size}]");
    let parameters = layouts.copied().filter(|(size, _)| *size > 0).enumerate().map(declare);
    let parameters = parameters.collect::<Vec<_>>().join(",\n");
    let signature = internal::signature_of(kernel);
    let sizes: String = signature.sizes.iter().map(|size| format!(" {size}")).collect();
    let description = format!("// outrigger.kernel {name} {}{sizes}", signature.hash);
    let ptx = format!(
        ".version 7.0\n.target sm_80\n.address_size 64\n{description}\n.visible .entry {name}(\n{parameters}\n)\n{{\n\tret;\n}}\n"
    );
    let (_, max_threads, run) = internal::parts_of(kernel);
    // SAFETY: this driver runs the kernel's own body for that entry point.
    unsafe { internal::kernel(name, Some(ptx.leak()), signature, max_threads, run) }
}

/// # Safety
/// `pointers` must list the kernel's parameters.
pub(crate) unsafe fn bind(name: &str, pointers: *const *const c_void) -> Option<Body> {
    Some(KERNELS.lock().get(name)?(pointers))
}
