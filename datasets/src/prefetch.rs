//! Makes the next batch on another thread while the devices work on this one.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use gradlo_core::Result;

/// What a [`Loader`](crate::Loader) yields.
#[derive(Debug)]
#[must_use]
pub struct Batches<B> {
    batches: Receiver<Result<B>>,
    worker: Option<JoinHandle<()>>,
    left: usize,
}

impl<B: Send + 'static> Batches<B> {
    /// The worker stays one batch ahead, and ends when this is dropped.
    pub(crate) fn start(len: usize, make: impl Fn(usize) -> Result<B> + Send + 'static) -> Self {
        let (sender, batches) = sync_channel(0);
        let work = move || _ = (0..len).try_for_each(|step| sender.send(make(step)));
        let worker = std::thread::Builder::new().name("gradlo-loader".into()).spawn(work);
        Self {
            batches,
            worker: Some(worker.expect("the loader cannot start its thread")),
            left: len,
        }
    }
}

impl<B> Iterator for Batches<B> {
    type Item = Result<B>;

    /// A panic in the dataset goes on here, and never passes for the end of the data.
    fn next(&mut self) -> Option<Result<B>> {
        self.left = self.left.checked_sub(1)?;
        let batch = self.batches.recv().ok();
        if batch.is_none()
            && let Some(Err(panic)) = self.worker.take().map(JoinHandle::join)
        {
            std::panic::resume_unwind(panic);
        }
        batch
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl<B> ExactSizeIterator for Batches<B> {}
