//! What the processes of a job do together outside compiled functions. Alone, each call does the
//! obvious.

use std::panic::Location;
use std::sync::{Arc, LazyLock};

use gradlo_job::Job;

use crate::cache::Cache;
use crate::graph::{self, Trace};
use crate::runtime::{Interface, Pact, Program, Sharding, Shards};
use crate::shape::Type;
use crate::tensor::{Data, Host};
use crate::tree::{self, Walk};
use crate::{DType, Error, Mesh, Result, Runtime, Tensor, Tree};

/// Waits until every process has called this.
#[track_caller]
pub fn barrier() -> Result<()> {
    let label = graph::label("barrier", Location::caller());
    job("barrier")?
        .map_or(Ok(()), |job| job.meet(&job.all(), &label, &()).map(drop).map_err(Error::run))
}

/// The same tree, with the tensors that are split over several processes whole on each. Every
/// process must call it. Tensors that all of them have whole stay as they are.
///
/// ```
/// # use gradlo::prelude::*;
/// let mesh = Mesh::all(&gradlo::init(Options::default().host_device_count(2))?);
/// let doubled = replicate(&mesh, |x: Tensor| x * 2).call(Tensor::arange(4))?;
/// assert_eq!(gradlo::process_allgather(&doubled)?.to_vec::<i32>()?, [0, 2, 4, 6]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn process_allgather<T: Tree>(tree: &T) -> Result<T> {
    spread(tree, "process_allgather", None, Location::caller())
        .map(|tensors| tree::refilled(tree, tensors))
}

/// The tree with the values that it has on the process `from`. Every process must call it, with a
/// tree of the same shapes, whose tensors elsewhere may be placeholders, unless they are split over
/// the processes.
#[track_caller]
pub fn process_broadcast<T: Tree>(tree: &T, from: usize) -> Result<T> {
    let tensors = spread(tree, "process_broadcast", Some(from), Location::caller());
    tensors.map(|tensors| tree::refilled(tree, tensors))
}

/// Lets the other processes wait for this one for as long as `work` takes, such as an evaluation or
/// a download. They still end if it dies or falls silent.
///
/// ```
/// if gradlo::process_index()? == 0 {
///     gradlo::without_deadline(|| println!("export the model here"));
/// }
/// gradlo::barrier()?;
/// # Ok::<(), gradlo::Error>(())
/// ```
pub fn without_deadline<T>(work: impl FnOnce() -> T) -> T {
    let job = crate::functional::joined_job();
    let (_busy, result) = (job.map(Job::lifted), work());
    job.inspect(|job| job.note_progress());
    result
}

fn job(name: &str) -> Result<Option<&'static Job>> {
    match graph::is_tracing() {
        true => Err(Error::usage(format!("{name}: call it outside any transformation"))),
        false => Ok(Runtime::get()?.job()),
    }
}

fn spread(
    tree: &dyn Tree,
    name: &str,
    from: Option<usize>,
    site: graph::Site,
) -> Result<Vec<Tensor>> {
    let (job, leaves) = (job(name)?, Walk::named(tree).leaves);
    let count = job.map_or(1, Job::count);
    if let Some(from) = from.filter(|&from| from >= count) {
        return Err(Error::usage(format!(
            "{name}: there is no process {from} in a job of {count}"
        )));
    }
    let Some(job) = job else { return Ok(tree::cloned(tree)) };
    let name = from.map_or(name.into(), |from| format!("{name} from process {from}"));
    let describe = |leaf: &tree::Leaf| {
        let is_source = from.is_none_or(|from| from == job.index());
        let failure = leaf.tensor.wait_for_values().err().filter(|_| is_source);
        (
            tree::describe(&leaf.path, leaf.tensor),
            leaf.tensor.is_whole_here(),
            failure.map(|e| e.to_string()),
        )
    };
    let own: Vec<_> = leaves.iter().map(describe).collect();
    let all = job.meet(&job.all(), &graph::label(&name, site), &own).map_err(Error::run)?;
    for (process, theirs) in all.iter().enumerate() {
        let at = |all: &[(String, _, _)], at: usize| {
            all.get(at).map_or("nothing".into(), |x| x.0.clone())
        };
        let mut pairs =
            (0..theirs.len().max(all[0].len())).map(|i| (at(theirs, i), at(&all[0], i)));
        if let Some((other, first)) = pairs.find(|(other, first)| other != first) {
            let mistake =
                format!("{name}: process {process} passes {other}, where process 0 passes {first}");
            return Err(Error::usage(mistake));
        }
        if let Some(failure) = theirs.iter().find_map(|leaf| leaf.2.as_ref()) {
            return Err(Error::run(format!("{name}: on process {process}, {failure}")));
        }
    }
    let spread = |(at, leaf): (usize, &tree::Leaf)| {
        let has_it = |&process: &usize| all[process][at].1;
        if from.is_none() && (0..count).all(|process| has_it(&process)) {
            return Ok(leaf.tensor.clone());
        }
        let (source, x) = (from.map_or(0..count, |from| from..from + 1).find(has_it), leaf.tensor);
        if let (None, Some(other)) = (source, (0..count).find(has_it)) {
            return Err(Error::usage(format!(
                "{name}: {} is split over the processes, so process {other} must pass it too",
                all[other][at].0
            )));
        }
        let host = Host::written(x.ty(), |bytes| {
            match (source, x.data()) {
                (Some(source), _) if source == job.index() => x.copy_to(bytes)?,
                (None, Data::Device(shards)) => {
                    shards.download_some(x.ty(), bytes, |at| {
                        shards.sharding.is_first_with_its_part(at)
                    })?;
                }
                _ => {}
            }
            bytes.chunks_mut(MOST).try_for_each(merge)
        });
        Ok(Tensor::from_parts(x.ty().clone(), Data::Host(host?)))
    };
    leaves.iter().enumerate().map(spread).collect()
}

/// The sizes of the programs that merge bytes, which are powers of 8.
const LEAST: usize = 1 << 12;
const MOST: usize = 1 << 24;

/// Gives all processes the bytes that each of them has written, where the others have zeros. A sum
/// of integers does that exactly, on the devices' own links.
fn merge(bytes: &mut [u8]) -> Result<()> {
    static PROGRAMS: LazyLock<Cache<(Arc<Program>, Sharding)>> = LazyLock::new(|| Cache::new(8));
    let len =
        std::iter::successors(Some(LEAST), |len| Some(len * 8)).find(|&len| len >= bytes.len());
    let part = Type::new(DType::U32, &[len.expect("the sizes grow") / 4]);
    let (program, rows) = PROGRAMS.get_or_make(&part.len().to_le_bytes(), || summing(&part))?;
    let own = Host::written(&part, |own| {
        own[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    })?;
    let whole = rows.global(&part);
    let shards = Shards::upload_local(&own.memory, &whole, &rows, 0)?;
    let sum = program.run(&[&Tensor::from_parts(whole, Data::Device(shards))])?;
    bytes.copy_from_slice(&sum[0].to_host()?.bytes()[..bytes.len()]);
    Ok(())
}

/// The sum of one part from the first device of each process, and how those parts lie.
fn summing(part: &Type) -> Result<(Arc<Program>, Sharding)> {
    let (runtime, trace) = (Runtime::get()?, Trace::open_staged(None));
    let mut devices = runtime.devices();
    devices.dedup_by_key(|device| device.process_index());
    let mesh = Mesh::new(&devices, &[(Mesh::DATA, devices.len())])?;
    let (rows, axes) = (Sharding::rows(&mesh), mesh.all_axes());
    let sum = graph::input(part.with_varying(axes)).all_reduce(axes);
    let (graph, inputs) = (trace.close([&sum]).map_err(Error::usage)?.graph, vec![rows.clone()]);
    let pact =
        Pact::new(&graph, (&mesh, &inputs), || ("a gather or a broadcast".into(), Vec::new()));
    let (module, outputs) =
        (graph.lower(&runtime.target(&mesh), &[]), vec![(Sharding::whole(&mesh), part.clone())]);
    let interface = Interface { mesh, inputs, outputs, aliases: Vec::new(), pact };
    Ok((Arc::new(Program::new(&module, interface)?), rows))
}
