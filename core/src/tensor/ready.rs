//! Waiting for values from async code.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use gradlo_pjrt::Buffer;

use super::{Data, Tensor};
use crate::Result;
use crate::cache::lock;

/// Ends when all tensors have been computed, with the first failure.
pub(crate) async fn ready(tensors: Vec<Tensor>) -> Result<()> {
    for tensor in &tensors {
        if let Data::Device(shards) = tensor.data() {
            for buffer in shards.buffers.iter() {
                ended(buffer).await;
            }
        }
        // It no longer blocks, and says how the run went.
        tensor.wait_for_values()?;
    }
    Ok(())
}

async fn ended(buffer: &Buffer) {
    let shared = Arc::new(Mutex::new((false, None::<Waker>)));
    let for_plugin = shared.clone();
    let wake = move |_| {
        let (_, waker) = std::mem::replace(&mut *lock(&for_plugin), (true, None));
        waker.into_iter().for_each(Waker::wake);
    };
    if buffer.ready().and_then(|event| event.on_ready(wake)).is_err() {
        return;
    }
    poll_fn(|context| match &mut *lock(&shared) {
        (true, _) => Poll::Ready(()),
        (false, waker) => {
            *waker = Some(context.waker().clone());
            Poll::Pending
        }
    })
    .await;
}
