//! What a kernel is given when it runs.

use bytemuck::Pod;
use gradlo_kernels::Threads;
use gradlo_pjrt::ElementType;
use gradlo_pjrt::ffi::{Array, Call};
use smallvec::SmallVec;

use crate::Element;
use crate::graph::list;

/// Its values, or the index of the result that has taken its place.
type Input<'a> = Result<Array<'a, &'a [u8]>, usize>;

/// The inputs and results of one run of a [`Kernel`](crate::Kernel), as row-major slices.
///
/// A method panics if it is asked for another dtype or for more than there is, and the run then
/// fails with that message. `T` is any [`Element`] but `bool`.
pub struct KernelCall<'a> {
    inputs: SmallVec<[Input<'a>; 8]>,
    /// The next is last.
    outputs: SmallVec<[Array<'a, &'a mut [u8]>; 4]>,
    threads: Threads<'a>,
    failure: Option<String>,
}

impl<'a> KernelCall<'a> {
    pub(super) fn new(mut call: Call<'a>, threads: Threads<'a>) -> Self {
        let inputs = call.inputs().take(call.attribute("inputs") as usize).collect();
        let mut outputs: SmallVec<_> = std::iter::from_fn(|| call.output()).collect();
        outputs.reverse();
        Self { inputs, outputs, threads, failure: None }
    }

    /// The values of an input.
    #[track_caller]
    pub fn input<T: Element + Pod>(&self, index: usize) -> &'a [T] {
        let Array { element, bytes, .. } = self.array(index);
        check::<T>(element, format_args!("input {index}"));
        if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
    }

    /// The shape of an input.
    #[track_caller]
    pub fn shape(&self, index: usize) -> &'a [usize] {
        self.array(index).shape
    }

    /// The values of the first result, then those of the second, and so on. They start as zeros.
    #[track_caller]
    pub fn output<T: Element + Pod>(&mut self) -> &'a mut [T] {
        let Array { element, bytes, .. } = self.outputs.pop().expect("there are no more results");
        check::<T>(element, format_args!("the result"));
        if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
    }

    /// Calls `task` with each item and its index, on the threads that are free. They are those of
    /// XLA and of all other kernels, so the cores are never crowded.
    ///
    /// Which thread takes an item varies, so give each its own part of a result.
    pub fn for_each<T: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        task: impl Fn(usize, T) + Sync,
    ) {
        self.threads.for_each_of(items, &task);
    }

    #[track_caller]
    fn array(&self, index: usize) -> Array<'a, &'a [u8]> {
        assert!(index < self.inputs.len(), "there is no input {index} among {}", self.inputs.len());
        self.inputs[index].expect("only a kernel that works in place shares memory with a result")
    }

    /// The result whose memory holds an input, for a kernel that works in place.
    pub(crate) fn place_of(&self, index: usize) -> Option<usize> {
        self.inputs[index].err()
    }

    /// The size of an input's last axis.
    pub(crate) fn width(&self, index: usize) -> usize {
        *self.shape(index).last().expect("it has an axis")
    }

    pub(crate) fn input_bytes(&self, index: usize) -> &'a [u8] {
        self.array(index).bytes
    }

    pub(crate) fn output_bytes(&mut self) -> &'a mut [u8] {
        self.outputs.pop().expect("there are no more results").bytes
    }

    pub(crate) fn threads(&self) -> Threads<'a> {
        self.threads
    }

    /// gradlo's own kernels write all of each result, and do without.
    pub(super) fn clear_outputs(&mut self) {
        self.outputs.iter_mut().for_each(|output| output.bytes.fill(0));
    }

    /// Makes the run fail, without a panic's report.
    pub(crate) fn fail(&mut self, cause: String) {
        self.failure = Some(cause);
    }

    pub(super) fn outcome(self) -> Result<(), String> {
        self.failure.map_or(Ok(()), Err)
    }

    /// The shapes of the first two inputs, which tell the layers of a model apart.
    pub(super) fn describe(&self) -> String {
        let shapes = self.inputs.iter().take(2).flatten().map(|input| format!("{:?}", input.shape));
        if self.inputs.iter().all(Result::is_ok) {
            format!(": {}", list(shapes))
        } else {
            String::new()
        }
    }
}

#[track_caller]
fn check<T: Element>(found: ElementType, what: std::fmt::Arguments) {
    let name = || format!("{found:?}").to_lowercase().replace('s', "i");
    assert!(found == T::DTYPE.pjrt(), "{what} holds {}, not {}", name(), T::DTYPE);
}

impl std::fmt::Debug for KernelCall<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "KernelCall{}", self.describe())
    }
}
