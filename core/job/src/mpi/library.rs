//! MPICH, loaded at run time and called through the standard ABI of MPI 5.

use std::ffi::{c_int, c_void};
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use super::pmi::Pmi;
use crate::{Job, Result, spawn};

/// The ABI's handles are pointers, and the predefined ones small numbers.
type Handle = usize;
type In = *const c_void;
type Out = *mut c_void;
type Counts = *const usize;

const WORLD: Handle = 0x101;
const SUM: Handle = 0x21;
const BYTE: Handle = 0x247;
const ERRORS_RETURN: Handle = 0x143;
const IN_PLACE: In = std::ptr::without_provenance(1);
const THREAD_MULTIPLE: c_int = 4096;
const ANY: (c_int, c_int) = (-1, -2);

/// A wait polls without a pause for this long, and then sleeps between its polls.
const EAGER: Duration = Duration::from_millis(20);
/// A transfer moves only while it is polled. One of this size first waits for all to be there.
const LARGE: usize = 1 << 22;

macro_rules! functions {
    ($($field:ident = $name:literal($($type:ty),*);)*) => {
        pub struct Library {
            job: &'static Job,
            $($field: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        impl Library {
            fn load(job: &'static Job, path: &Path) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the library is trusted like the program, and stays loaded. The
                // signatures are those of `mpi_abi.h`, whose counts have 64 bits.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(path)?));
                    Ok(Self { job, $($field: *library.get($name)?,)* })
                }
            }
        }
    };
}

functions! {
    init = "MPI_Init_thread"(Out, Out, c_int, *mut c_int);
    error_string = "MPI_Error_string"(c_int, *mut u8, *mut c_int);
    set_handler = "MPI_Comm_set_errhandler"(Handle, Handle);
    group_of = "MPI_Comm_group"(Handle, *mut Handle);
    include = "MPI_Group_incl"(Handle, c_int, *const c_int, *mut Handle);
    create = "MPI_Comm_create_group"(Handle, Handle, c_int, *mut Handle);
    probe = "MPI_Iprobe"(c_int, c_int, Handle, *mut c_int, Out);
    test = "MPI_Test"(*mut Handle, *mut c_int, Out);
    barrier = "MPI_Ibarrier"(Handle, *mut Handle);
    sum = "MPI_Iallreduce_c"(In, Out, usize, Handle, Handle, Handle, *mut Handle);
    sum_scatter = "MPI_Ireduce_scatter_c"(In, Out, Counts, Handle, Handle, Handle, *mut Handle);
    gather = "MPI_Iallgatherv_c"(In, usize, Handle, Out, Counts, Counts, Handle, Handle, *mut Handle);
    exchange = "MPI_Ialltoallv_c"(In, Counts, Counts, Handle, Out, Counts, Counts, Handle, Handle, *mut Handle);
}

/// A type that MPI can add.
pub trait Number: bytemuck::Pod {
    const TYPE: Handle;
    fn plus(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($($type:ty = $handle:literal by $add:path),*) => {$(
        impl Number for $type {
            const TYPE: Handle = $handle;
            fn plus(self, other: Self) -> Self {
                $add(self, other)
            }
        }
    )*};
}
numbers!(
    f32 = 0x210 by std::ops::Add::add,
    f64 = 0x214 by std::ops::Add::add,
    u32 = 0x251 by u32::wrapping_add,
    u64 = 0x259 by u64::wrapping_add
);

impl Library {
    pub fn start(job: &'static Job, path: &Path) -> Result<&'static Self> {
        let (ours, theirs) = UnixStream::pair().map_err(|error| error.to_string())?;
        spawn("pmi", move || {
            let barrier = &|| job.meet_at("pmi", &()).map(drop);
            let pmi = Pmi { count: job.count(), id: job.id(), store: job, barrier };
            if let Err(cause) = pmi.serve(&ours, &ours) {
                job.fail(&format!("has failed in MPICH: {cause}"));
                // With its end closed, MPICH would abort before the cause has been printed.
                std::mem::forget(ours);
            }
        })?;
        let numbers =
            [theirs.into_raw_fd() as usize, job.index(), job.count()].map(|n| n.to_string());
        let interface = interface(job)?;
        let mut variables = vec![("MPIR_CVAR_PMI_VERSION", "1")];
        variables.extend(
            ["PMI_FD", "PMI_RANK", "PMI_SIZE"].into_iter().zip(numbers.iter().map(|n| &n[..])),
        );
        let defaults = [
            // With UCX, the survivor of a dead peer crashes.
            ("MPIR_CVAR_CH4_NETMOD", "ofi"),
            ("FI_PROVIDER", "tcp"),
            ("FI_TCP_IFACE", &interface),
            // Its blocking calls would spin on a core that a peer needs.
            ("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"),
            ("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "64"),
            ("MPIR_CVAR_ENABLE_GPU", "0"),
            // Its libraries would take over signals, such as SIGHUP.
            ("UCX_HANDLE_ERRORS", "none"),
            ("UCX_DEBUG_SIGNO", "0"),
        ];
        variables.extend(defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
        gradlo_pjrt::environment::with(&variables, || {
            keeping_signals(|| Self::initialize(job, path))
        })
    }

    fn initialize(job: &'static Job, path: &Path) -> Result<&'static Self> {
        let busy = job.busy();
        let library = Self::load(job, path).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            format!("cannot load MPICH from {}: {cause}", path.display())
        })?;
        let (library, mut level): (&'static Self, _) = (Box::leak(Box::new(library)), 0);
        drop(busy);
        let _blocked = job.blocked();
        // SAFETY: MPI takes null for the program's arguments.
        unsafe {
            library.check((library.init)(
                null_mut(),
                null_mut(),
                THREAD_MULTIPLE,
                &raw mut level,
            ))?;
            library.check((library.set_handler)(WORLD, ERRORS_RETURN))?;
        }
        if level < THREAD_MULTIPLE {
            return Err(format!("{} cannot be called from several threads", path.display()));
        }
        Communicator { library, handle: WORLD, rank: job.index(), size: job.count() }.barrier()?;
        unlink_shared_memory();
        // The last message of a collective that has ended here may still wait for a call of MPI.
        spawn("mpi", move || {
            loop {
                std::thread::sleep(Duration::from_millis(50));
                // SAFETY: it only sets the flag.
                unsafe { (library.probe)(ANY.0, ANY.1, WORLD, &mut 0, null_mut()) };
            }
        })?;
        Ok(library)
    }

    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut len) = ([0; 1024], 0);
        // SAFETY: the text has more than the 512 bytes of `MPI_MAX_ERROR_STRING`.
        unsafe { (self.error_string)(code, text.as_mut_ptr(), &raw mut len) };
        Err(format!("MPICH: {}", String::from_utf8_lossy(&text[..len as usize])))
    }

    /// All of `processes`, which has this one, call this together.
    pub fn communicator(&'static self, processes: &[usize]) -> Result<Communicator> {
        let ranks: Vec<_> = processes.iter().map(|&process| process as c_int).collect();
        let ([mut all, mut some, mut handle], _blocked) = ([0; 3], self.job.blocked());
        // SAFETY: each call writes one handle, and `ranks` has the stated length.
        unsafe {
            self.check((self.group_of)(WORLD, &raw mut all))?;
            self.check((self.include)(all, ranks.len() as c_int, ranks.as_ptr(), &raw mut some))?;
            self.check((self.create)(WORLD, some, 0, &raw mut handle))?;
            self.check((self.set_handler)(handle, ERRORS_RETURN))?;
        }
        self.job.note_progress();
        let rank = processes.partition_point(|&process| process < self.job.index());
        Ok(Communicator { library: self, handle, rank, size: processes.len() })
    }
}

/// The network interface through which this process has reached the store.
fn interface(job: &Job) -> Result<String> {
    let (address, all) = (job.address(), if_addrs::get_if_addrs().map_err(|e| e.to_string())?);
    let own = all.into_iter().find(|interface| interface.ip() == address);
    own.map(|own| own.name).ok_or(format!("no network interface has the address {address}"))
}

/// MPICH takes SIGUSR1 for `mpiexec`'s notice of a failure, and schedulers warn programs with it.
fn keeping_signals<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid `sigaction`, and the first call only reads the present one. The
    // second puts back what was there before.
    unsafe {
        let mut before = std::mem::zeroed();
        libc::sigaction(libc::SIGUSR1, std::ptr::null(), &raw mut before);
        let result = body();
        libc::sigaction(libc::SIGUSR1, &raw const before, null_mut());
        result
    }
}

/// Only `MPI_Finalize` would remove these files, which a killed job never calls. All processes have
/// mapped them by now.
fn unlink_shared_memory() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let files = maps.split_whitespace().filter(|word| word.starts_with("/dev/shm/mpich_"));
    files.for_each(|file| _ = std::fs::remove_file(file));
}

/// Some processes. They call each method together, with sizes that agree. After an error MPI may
/// still use the buffers, so the caller must never return.
pub struct Communicator {
    library: &'static Library,
    handle: Handle,
    rank: usize,
    size: usize,
}

impl Communicator {
    /// Starts a call and waits for it. MPICH's own wait would never leave its core.
    fn complete(&self, is_long: bool, start: impl FnOnce(*mut Handle) -> c_int) -> Result<()> {
        if is_long {
            self.barrier()?;
        }
        let (library, began, mut request, mut is_done) = (self.library, Instant::now(), 0, 0);
        library.check(start(&raw mut request))?;
        loop {
            // SAFETY: the request is pending, and the call writes only to it and to the flag.
            let code = unsafe { (library.test)(&raw mut request, &raw mut is_done, null_mut()) };
            library.check(code)?;
            match began.elapsed() {
                _ if is_done != 0 => return Ok(()),
                waited if is_long || waited < EAGER => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 1000).min(Duration::from_micros(200))),
            }
        }
    }

    fn barrier(&self) -> Result<()> {
        // SAFETY: it takes no buffer.
        self.complete(false, |request| unsafe { (self.library.barrier)(self.handle, request) })
    }

    /// Where each rank's share starts, in a buffer of `len` that they fill.
    fn starts(&self, shares: &[usize], len: usize) -> Vec<usize> {
        assert_eq!((shares.len(), shares.iter().sum()), (self.size, len));
        shares.iter().scan(0, |end, share| Some(std::mem::replace(end, *end + share))).collect()
    }

    /// Replaces the values by their sums over all ranks.
    pub fn sum<T: Number>(&self, values: &mut [T]) -> Result<()> {
        let (at, len) = (values.as_mut_ptr().cast(), values.len());
        // SAFETY: the values have that type and number, and are borrowed until the call has ended.
        self.complete(len * size_of::<T>() >= LARGE, |request| unsafe {
            (self.library.sum)(IN_PLACE, at, len, T::TYPE, SUM, self.handle, request)
        })
    }

    /// Leaves this rank's share of the sums at the start of the values.
    pub fn sum_scatter<T: Number>(&self, values: &mut [T], shares: &[usize]) -> Result<()> {
        self.starts(shares, values.len());
        let (is_long, at) = (size_of_val(values) >= LARGE, values.as_mut_ptr().cast());
        // SAFETY: as in `sum`, and `starts` has checked the shares.
        self.complete(is_long, |request| unsafe {
            (self.library.sum_scatter)(
                IN_PLACE,
                at,
                shares.as_ptr(),
                T::TYPE,
                SUM,
                self.handle,
                request,
            )
        })
    }

    /// Fills in the other ranks' shares of the bytes.
    pub fn gather(&self, bytes: &mut [u8], shares: &[usize]) -> Result<()> {
        let (starts, own) = (self.starts(shares, bytes.len()), shares[self.rank]);
        let (is_long, at) = (bytes.len() >= LARGE, bytes.as_mut_ptr().cast());
        let (shares, starts) = (shares.as_ptr(), starts.as_ptr());
        // SAFETY: as in `sum_scatter`.
        self.complete(is_long, |request| unsafe {
            (self.library.gather)(
                IN_PLACE,
                own,
                BYTE,
                at,
                shares,
                starts,
                BYTE,
                self.handle,
                request,
            )
        })
    }

    /// Sends each rank its share of `sent`, and returns what they send, in their order. `most` is
    /// the same on all ranks, and about the most that any sends.
    pub fn exchange(
        &self,
        sent: &[u8],
        [shares, expected]: [&[usize]; 2],
        most: usize,
    ) -> Result<Vec<u8>> {
        let mut received = vec![0u8; expected.iter().sum()];
        let (from, to) = (self.starts(shares, sent.len()), self.starts(expected, received.len()));
        // MPI refuses two buffers at one address, which empty ones might be.
        let source = if sent.is_empty() { from.as_ptr().cast() } else { sent.as_ptr().cast() };
        let target = if received.is_empty() { null_mut() } else { received.as_mut_ptr().cast() };
        // SAFETY: as in `sum_scatter`, for both buffers.
        self.complete(most >= LARGE, |request| unsafe {
            (self.library.exchange)(
                source,
                shares.as_ptr(),
                from.as_ptr(),
                BYTE,
                target,
                expected.as_ptr(),
                to.as_ptr(),
                BYTE,
                self.handle,
                request,
            )
        })?;
        Ok(received)
    }
}
