//! The classic map of a leading axis over devices.

use gradlo_core::layout::{Layout, Leaf, Split};
use gradlo_core::signature::Traceable;
use gradlo_core::{Compiled, Error, ErrorKind, Mesh, Result};

/// Compiles `function`, as `jit` does, to map the first axis of its arguments over as many devices.
///
/// Each device sees one entry of every tensor that is taken by value, and the results are stacked
/// along a new first axis. Scalars, `Rng`s and arguments taken by reference are whole on each
/// device. The one axis of the mesh is named [`Mesh::DATA`].
///
/// In a job, as in JAX, each process passes the entries of its own devices and gets their results,
/// while collectives reach the devices of all.
///
/// ```
/// # use gradlo::prelude::*;
/// gradlo::init(Options::default().host_device_count(8))?;
/// let squares = pmap(|x: Tensor| &x * &x).call(Tensor::arange(8))?;
/// assert_eq!(squares.to_vec::<i32>()?, [0, 1, 4, 9, 16, 25, 36, 49]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn pmap<'f, A, R>(function: impl Traceable<A, R> + 'f) -> Compiled<'f, A, R> {
    Compiled::with_layout(Pmap, function)
}

struct Pmap;

fn is_mapped(leaf: &Leaf) -> bool {
    leaf.is_owned && !leaf.is_key && !leaf.shape.is_empty()
}

impl Layout for Pmap {
    fn name(&self) -> &'static str {
        "pmap"
    }

    fn mesh(&self, arguments: &[Leaf]) -> Result<Mesh> {
        let mistake = |message: String| Err(Error::new(ErrorKind::Usage, message));
        let mut mapped = arguments.iter().filter(|leaf| is_mapped(leaf));
        let Some(first) = mapped.next() else {
            return mistake(
                "there is nothing to map: take a tensor that has a first axis by value".into(),
            );
        };
        if let Some(other) = mapped.find(|other| other.shape[0] != first.shape[0]) {
            return mistake(format!("the first axes of {first} and {other} differ in size"));
        }
        let (each, all) = (first.shape[0], gradlo_core::devices()?);
        // This says whether this process has enough.
        let own = gradlo_core::local_devices()?;
        Mesh::new(&own[..each.min(own.len())], &[(Mesh::DATA, each)])?;
        let of_processes = all.chunk_by(|a, b| a.process_index() == b.process_index());
        let devices: Vec<_> = of_processes.flat_map(|own| &own[..each]).copied().collect();
        Mesh::new(&devices, &[(Mesh::DATA, devices.len())])
    }

    fn argument(&self, leaf: &Leaf) -> Result<Split> {
        Ok(if is_mapped(leaf) { Split::Stack } else { Split::Whole })
    }

    fn result(&self, leaf: &Leaf) -> Result<Split> {
        Ok(if leaf.is_key { Split::Whole } else { Split::Stack })
    }
}
