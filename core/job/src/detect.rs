//! Finds out whether this process is one of a job, and which.

use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;

use crate::{Result, nodes};

const MAX_PROCESSES: usize = 4096;
/// The 4,096 ports from here on lie above those that Linux gives to outgoing connections.
pub const FREE_PORTS: u32 = 61440;
const TPU_PORT: u32 = 8482;

/// What the program says. It wins over the environment.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Given {
    pub index: Option<usize>,
    pub count: Option<usize>,
    pub coordinator: Option<String>,
}

/// A process's place in a job of several.
#[derive(Clone, Debug, PartialEq)]
pub struct Seat {
    /// Its rank.
    pub index: usize,
    /// The size of the job.
    pub count: usize,
    /// The `host:port` of process 0.
    pub coordinator: String,
    /// Tells this job from others of the same user that might meet at the same port.
    pub job: String,
    /// Who said so.
    pub source: &'static str,
}

/// Looks at `given`, the `GRADLO_*` variables, and then those of torchrun, Open MPI, Slurm and TPU
/// pods. With `has_tpu` it last asks Google Cloud's metadata server. `None` means to run alone.
pub fn detect(
    given: Given,
    variable: &dyn Fn(&str) -> Option<String>,
    has_tpu: bool,
) -> Result<Option<Seat>> {
    let env = Environment(variable);
    let mut own = Given {
        index: given.index.map_or_else(|| env.parse("GRADLO_PROCESS_INDEX"), |at| Ok(Some(at)))?,
        count: given.count.map_or_else(|| env.parse("GRADLO_PROCESS_COUNT"), |n| Ok(Some(n)))?,
        coordinator: given.coordinator.or_else(|| env.get("GRADLO_COORDINATOR")),
    };
    let (mut source, mut job) = ("the options or GRADLO_* variables", String::new());
    let is_complete = own.index.is_some() && own.count.is_some() && own.coordinator.is_some();
    if own.count == Some(1) {
        return Ok(None);
    }
    if !is_complete && let Some(found) = env.cluster(has_tpu)? {
        own = Given {
            index: own.index.or(Some(found.index)),
            count: own.count.or(Some(found.count)),
            coordinator: own.coordinator.or(Some(found.coordinator).filter(|at| !at.is_empty())),
        };
        (source, job) = (found.source, found.job);
    }
    let lacks = |what, name| Err(format!("the job of {source} lacks {what}: set GRADLO_{name}"));
    match own {
        Given { index: None, count: None, coordinator: None } | Given { count: Some(1), .. } => {
            Ok(None)
        }
        Given { count: None, .. } => lacks("its number of processes", "PROCESS_COUNT"),
        Given { index: None, .. } => lacks("the index of this process", "PROCESS_INDEX"),
        Given { coordinator: None, .. } => lacks("the host:port of process 0", "COORDINATOR"),
        Given { index: Some(index), count: Some(count), coordinator: Some(coordinator) } => {
            Seat { index, count, coordinator, job, source }.checked().map(Some)
        }
    }
}

impl Seat {
    fn checked(self) -> Result<Self> {
        let Self { index, count, coordinator, source, .. } = &self;
        if index >= count || *count > MAX_PROCESSES {
            return Err(format!(
                "this is process {index} of {count}, according to {source}. A job has 1 to \
                 {MAX_PROCESSES} processes, which count from 0"
            ));
        }
        match self.host_and_port() {
            Some(_) => Ok(self),
            None => Err(format!("the coordinator {coordinator:?} of {source} is not host:port")),
        }
    }

    pub(crate) fn host_and_port(&self) -> Option<(&str, u16)> {
        let (host, port) = self.coordinator.rsplit_once(':')?;
        let (host, port) = (host.trim_matches(['[', ']']), port.parse().ok()?);
        let is_host = host.parse::<IpAddr>().is_ok() || !host.contains([':', '/', ' ']);
        (is_host && !host.is_empty() && port != 0).then_some((host, port))
    }
}

struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

/// `host:port`, with brackets around an address of IPv6.
pub fn address(host: &str, port: u32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// A seat whose coordinator is empty if it is not known.
fn seat(
    source: &'static str,
    [index, count]: [usize; 2],
    coordinator: Option<String>,
    job: String,
) -> Result<Option<Seat>> {
    Ok(Some(Seat { index, count, coordinator: coordinator.unwrap_or_default(), job, source }))
}

impl Environment<'_> {
    fn get(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_string()).filter(|value| !value.is_empty())
    }

    fn parse<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |value: String| value.parse().map_err(|_| not_a_number(name, &value));
        self.get(name).map(parse).transpose()
    }

    /// The rank and the size, if both are set.
    fn pair(&self, rank: &str, size: &str) -> Result<Option<[usize; 2]>> {
        if self.get(rank).is_none() || self.get(size).is_none() {
            return Ok(None);
        }
        Ok(self.parse(rank)?.zip(self.parse(size)?).map(Into::into))
    }

    /// The inner launcher comes first: torchrun and mpirun are often started by Slurm.
    fn cluster(&self, has_tpu: bool) -> Result<Option<Seat>> {
        for look in [Self::torchrun, Self::open_mpi, Self::slurm, Self::tpu_variables] {
            if let Some(seat) = look(self)? {
                return Ok(Some(seat));
            }
        }
        if has_tpu { self.tpu_metadata() } else { Ok(None) }
    }

    fn torchrun(&self) -> Result<Option<Seat>> {
        let Some(place) = self.pair("RANK", "WORLD_SIZE")? else { return Ok(None) };
        // torchrun's own store may hold MASTER_PORT.
        let port = self.parse::<u16>("MASTER_PORT")?.map(|port| u32::from(port) + 1);
        let coordinator = self.get("MASTER_ADDR").zip(port).map(|(host, at)| address(&host, at));
        seat("RANK and WORLD_SIZE", place, coordinator, String::new())
    }

    fn open_mpi(&self) -> Result<Option<Seat>> {
        let Some(place) = self.pair("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")? else {
            return Ok(None);
        };
        let job = self.get("PMIX_NAMESPACE").unwrap_or_default();
        let port = job.bytes().fold(0, |hash, byte| (hash * 31 + u32::from(byte)) % 4096);
        // Version 4 gives mpirun's addresses, as in `12.0;tcp://10.0.0.1,10.0.1.1:4711`.
        let of_mpirun = self.get("OMPI_MCA_orte_hnp_uri").and_then(|uri| {
            let hosts = uri.split_once("://")?.1.split(';').next()?.rsplit_once(':')?.0;
            Some(hosts.split(',').next()?.trim_matches(['[', ']']).to_string())
        });
        let is_one_host = self.parse("OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(place[1]);
        let host = is_one_host.then(|| "127.0.0.1".into()).or(of_mpirun);
        seat("Open MPI", place, host.map(|host| address(&host, FREE_PORTS + port)), job)
    }

    /// Only a task of a step is a rank. A batch script has no step, and the shell of `salloc` has
    /// one of the reserved numbers.
    fn slurm(&self) -> Result<Option<Seat>> {
        let step = self.parse::<i64>("SLURM_STEP_ID")?.filter(|id| (0..0xffff_fff0).contains(id));
        let (Some(step), Some(job)) = (step, self.parse::<u32>("SLURM_JOB_ID")?) else {
            return Ok(None);
        };
        let Some(place) = self.pair("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")? else {
            return Ok(None);
        };
        let port = FREE_PORTS + ((i64::from(job) + 257 * step) % 4096) as u32;
        let first = self.get("SLURM_STEP_NODELIST").and_then(|list| nodes::first(&list));
        seat("Slurm", place, first.map(|host| address(&host, port)), format!("{job}.{step}"))
    }

    fn tpu_variables(&self) -> Result<Option<Seat>> {
        if self.get("TPU_PROCESS_BOUNDS").is_some_and(|bounds| bounds == "1,1,1")
            && self.get("MEGASCALE_NUM_SLICES").is_none()
        {
            return seat("TPU_PROCESS_BOUNDS", [0, 1], None, String::new());
        }
        let read = |path: String| {
            std::fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}"))
        };
        let listed = self.get("TPU_PROCESS_ADDRESSES_PATH").map(read).transpose()?;
        let processes = listed.or_else(|| self.get("TPU_PROCESS_ADDRESSES"));
        let task = self.parse("CLOUD_TPU_TASK_ID")?.filter(|_| processes.is_some());
        let workers = processes.or_else(|| self.get("TPU_WORKER_HOSTNAMES"));
        match (task.or(self.parse("TPU_WORKER_ID")?), workers) {
            (Some(worker), Some(workers)) => self.pod(worker, &workers),
            _ => Ok(None),
        }
    }

    fn tpu_metadata(&self) -> Result<Option<Seat>> {
        if self.get("TPU_SKIP_MDS_QUERY").is_some() {
            return Ok(None);
        }
        let server = self.get("GCE_METADATA_IP").unwrap_or("metadata.google.internal".into());
        let ask = |key: &str| {
            let failed = |cause: &dyn Display| {
                format!(
                    "cannot tell whether this TPU is part of a pod, since {server} does not give \
                     {key}: {cause}. Set TPU_WORKER_ID and TPU_WORKER_HOSTNAMES"
                )
            };
            let url = format!("http://{server}/computeMetadata/v1/instance/attributes/{key}");
            let request = minreq::get(url).with_header("Metadata-Flavor", "Google");
            let response = request.with_timeout(10).send().map_err(|error| failed(&error))?;
            match (response.status_code, response.as_str()) {
                (200, Ok(text)) => Ok(text.trim().to_string()),
                (status, _) => Err(failed(&format_args!("its status is {status}"))),
            }
        };
        let worker = ask("agent-worker-number")?;
        let worker = worker.parse().map_err(|_| not_a_number("agent-worker-number", &worker))?;
        self.pod(worker, &ask("worker-network-endpoints")?)
    }

    /// Each of `workers` is `host`, `host:port` or `name:id:address`.
    fn pod(&self, worker: usize, workers: &str) -> Result<Option<Seat>> {
        let workers: Vec<_> = workers.split([',', '\n']).map(str::trim).collect();
        let count = workers.iter().filter(|worker| !worker.is_empty()).count();
        let slices: usize = self.parse("MEGASCALE_NUM_SLICES")?.unwrap_or(1);
        let slice: usize = self.parse("MEGASCALE_SLICE_ID")?.unwrap_or(0);
        let first = self.get("MEGASCALE_COORDINATOR_ADDRESS").unwrap_or(workers[0].into());
        let host = match first.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, _, host] | [host, ..] => address(host, TPU_PORT),
            [] => unreachable!("a split has a part"),
        };
        let place =
            [worker.saturating_add(slice.saturating_mul(count)), count.saturating_mul(slices)];
        seat("the TPU pod", place, Some(host), String::new())
    }
}

fn not_a_number(name: &str, value: &str) -> String {
    format!("{name} is {value:?}, which is not a whole number in its range")
}
