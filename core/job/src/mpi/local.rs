//! Collectives of a run whose devices are all in this process, and which needs no job.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::group::{Collective, Group};
use super::rendezvous::Lent;
use crate::{Result, lock};

/// Runs a task for each index below a count, on any threads.
pub type Share<'a> = &'a dyn Fn(usize, &(dyn Fn(usize) + Sync));

/// The bytes of one task. Their sum stays in cache while it is copied to each device.
const STRETCH: usize = 1 << 16;

/// The groups of one run, and why it has failed, if it has.
#[derive(Default)]
pub struct LocalRun(Mutex<State>);

#[derive(Default)]
struct State {
    groups: HashMap<Vec<u32>, Arc<Group>>,
    failure: Option<String>,
}

impl LocalRun {
    /// The part of the device at `position` in collectives of `devices`, each of which has one of
    /// its inputs and outputs. Fails if the run has been abandoned.
    pub fn meet(
        &self,
        collectives: &[Collective],
        (devices, position): (&[u32], usize),
        buffers: Lent,
        share: Share,
    ) -> Result<()> {
        let group = {
            let State { groups, failure } = &mut *lock(&self.0);
            failure.clone().map_or(Ok(()), Err)?;
            groups
                .entry(devices.into())
                .or_insert_with(|| Group::local(devices.len()).into())
                .clone()
        };
        group.rendezvous.join(position, buffers, |mut all| {
            let mut tasks = Vec::new();
            for &collective in collectives.iter().rev() {
                let last = all.iter_mut().filter_map(|own| own.0.pop().zip(own.1.pop()));
                split(collective, last.unzip(), &mut tasks);
            }
            let tasks: Vec<_> = tasks.into_iter().map(Mutex::new).collect();
            share(tasks.len(), &|index| {
                let (collective, (inputs, outputs)) = &mut *lock(&tasks[index]);
                match collective {
                    Some(collective) => group
                        .perform(*collective, inputs, outputs)
                        .expect("only the network can fail"),
                    None => outputs.iter_mut().for_each(|output| stream(output, inputs[0])),
                }
            });
        })
    }

    /// Has all collectives fail, since some device will never come to them.
    pub fn abandon(&self, cause: String) {
        let State { groups, failure } = &mut *lock(&self.0);
        let cause = failure.get_or_insert(cause);
        groups.values().for_each(|group| group.rendezvous.abandon(cause));
    }
}

/// Cuts a collective into small sums, each from some devices to some devices, where it can. A large
/// gather is cut into plain copies, which are `None`.
fn split<'a, 'c>(
    collective: Collective<'c>,
    (inputs, mut outputs): Lent<'a>,
    tasks: &mut Vec<(Option<Collective<'c>>, Lent<'a>)>,
) {
    let mut add = |collective, inputs: &[&'a [u8]], outputs: Vec<&'a mut [u8]>| {
        let (len, mut outputs) = (outputs[0].len(), outputs);
        for start in (0..len).step_by(STRETCH) {
            let end = len.min(start + STRETCH);
            let from = inputs.iter().map(|input| &input[start..end]).collect();
            let to =
                outputs.iter_mut().filter_map(|rest| rest.split_off_mut(..end - start)).collect();
            tasks.push((collective, (from, to)));
        }
    };
    match collective {
        Collective::Sum(_) => add(Some(collective), &inputs, outputs),
        Collective::SumScatter(summand) => {
            for (position, output) in outputs.into_iter().enumerate() {
                let parts: Vec<_> =
                    inputs.iter().map(|input| &input[position * output.len()..]).collect();
                add(Some(Collective::Sum(summand)), &parts, vec![output]);
            }
        }
        Collective::Gather if inputs[0].len() >= STRETCH => {
            for input in inputs {
                let parts = outputs.iter_mut().filter_map(|rest| rest.split_off_mut(..input.len()));
                add(None, &[input], parts.collect());
            }
        }
        _ => tasks.push((Some(collective), (inputs, outputs))),
    }
}

/// Copies past the cache. An ordinary store would first read the line that it replaces.
fn stream(out: &mut [u8], bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

        let (head, middle, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(out);
        let (first, rest) = bytes.split_at(head.len());
        let (vectors, last) = rest.as_chunks::<16>();
        head.copy_from_slice(first);
        tail.copy_from_slice(last);
        // SAFETY: every x86-64 has the instructions, the targets are aligned, and the fence comes
        // before any other use of them.
        unsafe {
            middle
                .iter_mut()
                .zip(vectors)
                .for_each(|(to, &from)| _mm_stream_si128(to, bytemuck::cast(from)));
            _mm_sfence();
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    out.copy_from_slice(bytes);
}
