//! Each launcher's environment, as its own documentation or source gives it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use gradlo_job::{Given, detect};

/// `variables` is `NAME=value` words. The result is `index/count@coordinator`, or the error.
fn seat(variables: &str, has_tpu: bool) -> String {
    let variable = |name: &str| {
        variables
            .split(' ')
            .rev()
            .find_map(|word| Some(word.strip_prefix(name)?.strip_prefix('=')?.into()))
    };
    match detect(Given::default(), &variable, has_tpu) {
        Ok(seat) => seat
            .map_or("alone".into(), |at| format!("{}/{}@{}", at.index, at.count, at.coordinator)),
        Err(cause) => cause,
    }
}

const BATCH: &str =
    "SLURM_JOB_ID=4100 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LAUNCH_NODE_IPADDR=10.0.0.9";
const STEP: &str =
    "SLURM_STEP_ID=0 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n[07-09],m1";
const TORCHRUN: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8";
const POD: &str = "TPU_WORKER_ID=1 TPU_WORKER_HOSTNAMES=w0.pod,w1.pod";

#[test]
fn each_launcher_is_recognized_and_the_innermost_wins() {
    for (variables, expected) in [
        ("RANK=high".into(), "alone"),
        (
            "GRADLO_PROCESS_INDEX=1 GRADLO_PROCESS_COUNT=2 GRADLO_COORDINATOR=[::1]:9".into(),
            "1/2@[::1]:9",
        ),
        (BATCH.into(), "alone"),
        (format!("{BATCH} {STEP}"), "2/4@n07:61444"),
        (format!("{BATCH} {STEP} SLURM_STEP_ID=1"), "2/4@n07:61701"),
        (format!("{BATCH} {STEP} SLURM_STEP_ID=4294967290"), "alone"),
        (format!("{BATCH} {STEP} GRADLO_COORDINATOR=fast:1"), "2/4@fast:1"),
        (format!("{BATCH} {STEP} GRADLO_PROCESS_COUNT=1"), "alone"),
        (format!("{BATCH} {STEP} {TORCHRUN}"), "1/2@head:29501"),
        (format!("{BATCH} {STEP} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=8"), "3/8@127.0.0.1:61440"),
        (
            format!("{OPEN_MPI} OMPI_MCA_orte_hnp_uri=15.0;tcp://10.0.0.1,10.0.1.1:4711"),
            "3/8@10.0.0.1:61440",
        ),
        (
            format!("{OPEN_MPI} OMPI_MCA_orte_hnp_uri=15.0;tcp6://[fe80::2,2620::3]:4711"),
            "3/8@[fe80::2]:61440",
        ),
        (POD.into(), "1/2@w0.pod:8482"),
        ("TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=localhost".into(), "alone"),
        (format!("{POD} TPU_PROCESS_BOUNDS=1,1,1"), "alone"),
        (format!("{POD} TPU_PROCESS_ADDRESSES=a:1,a:2,b:1,b:2 CLOUD_TPU_TASK_ID=3"), "3/4@a:8482"),
        (
            format!(
                "{POD} MEGASCALE_NUM_SLICES=3 MEGASCALE_SLICE_ID=2 \
                 MEGASCALE_COORDINATOR_ADDRESS=s0:8080"
            ),
            "5/6@s0:8482",
        ),
    ] {
        assert_eq!(seat(&variables, false), expected, "{variables}");
    }
}

#[test]
fn half_a_job_is_an_error_and_never_a_run_alone() {
    for (variables, cause) in [
        ("GRADLO_PROCESS_INDEX=1".into(), "set GRADLO_PROCESS_COUNT"),
        ("GRADLO_PROCESS_COUNT=2 GRADLO_COORDINATOR=a:1".into(), "set GRADLO_PROCESS_INDEX"),
        (OPEN_MPI.into(), "the job of Open MPI lacks the host:port of process 0"),
        (format!("{TORCHRUN} RANK=2"), "process 2 of 2"),
        (format!("{TORCHRUN} WORLD_SIZE=two"), "WORLD_SIZE is \"two\""),
        (format!("{TORCHRUN} WORLD_SIZE=99999999"), "1 to 4096 processes"),
        (format!("{TORCHRUN} GRADLO_COORDINATOR=http://head:80"), "is not host:port"),
    ] {
        assert!(seat(&variables, false).contains(cause), "{}", seat(&variables, false));
    }
}

#[test]
fn a_tpu_vm_asks_its_metadata_server() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let variables = format!("GCE_METADATA_IP={}", server.local_addr().unwrap());
    let serving = std::thread::spawn(move || {
        for (key, value) in [
            ("agent-worker-number", "2"),
            ("worker-network-endpoints", "a:1:10.1.0.5,b:2:10.1.0.6,c:3:10.1.0.7"),
        ] {
            let mut stream = server.accept().unwrap().0;
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            assert_eq!(
                request[0],
                format!("GET /computeMetadata/v1/instance/attributes/{key} HTTP/1.1")
            );
            assert!(request.contains(&"Metadata-Flavor: Google".into()));
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{value}", value.len())
                .unwrap();
        }
    });
    assert_eq!(seat(&variables, false), "alone");
    assert_eq!(seat(&variables, true), "2/3@10.1.0.5:8482");
    serving.join().unwrap();
    assert!(seat(&variables, true).contains("cannot tell whether this TPU is part of a pod"));
}
