//! A stand-in for the Cloud TPU API v2 and Google's token server. Its workers are real sshds.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::job::launcher;
use crate::sshd::{Sshd, keygen};
use crate::{gradlo, server};

const PARENT: &str = "projects/p/locations/z";
/// An HTTP status, the name of a `google.rpc.Code`, and a message.
pub type Failure = (u16, &'static str, &'static str);

pub enum Fault {
    Refuse(Failure),
    /// The call takes effect, and its answer is lost.
    LoseAnswer,
    /// The operation of a creation fails for a lack of capacity.
    NoCapacity,
}

enum Work {
    Create {
        name: String,
        fails: bool,
    },
    Delete(String),
    /// It ends once the request is in line.
    Enqueue,
}

pub struct State {
    pub nodes: BTreeMap<String, Value>,
    pub requests: BTreeMap<String, Value>,
    /// Each happens once, to the first call that starts like this: `POST nodes`.
    pub faults: Vec<(&'static str, Fault)>,
    /// All calls, in that form.
    pub calls: Vec<String>,
    /// While it is set, no operation ends, and no queued resource gets its turn.
    pub is_held: bool,
    /// Those of the sessions on a worker.
    pub variables: Box<dyn Fn(usize) -> Vec<String> + Send>,
    pub workers: Vec<Sshd>,
    /// With its age in calls.
    operations: Vec<(Work, usize, Value)>,
    subnet: &'static str,
    hosts: Vec<usize>,
}

pub struct Cloud {
    state: Arc<Mutex<State>>,
    address: String,
    folder: TempDir,
}

impl Cloud {
    /// A pod's workers are these nodes.
    pub fn new(subnet: &'static str, hosts: &[usize]) -> Self {
        let state = Arc::new(Mutex::new(State {
            nodes: BTreeMap::new(),
            requests: BTreeMap::new(),
            faults: Vec::new(),
            calls: Vec::new(),
            is_held: false,
            variables: Box::new(|_| Vec::new()),
            workers: Vec::new(),
            operations: Vec::new(),
            subnet,
            hosts: hosts.into(),
        }));
        let shared = state.clone();
        let address = server::serve_with_bodies(move |path, lines, body| {
            let answer = match (path, server::header(lines, "authorization")) {
                ("/token", _) => Ok(
                    json!({ "access_token": "pass", "token_type": "Bearer", "expires_in": 3600 }),
                ),
                (_, Some("Bearer pass")) => {
                    shared.lock().unwrap().call(lines[0].split(' ').next().unwrap(), path, &body)
                }
                _ => Err((401, "UNAUTHENTICATED", "no credentials")),
            };
            let (code, body) = match answer {
                Ok(body) => (200, body),
                Err((code, status, message)) => (
                    code,
                    json!({ "error": { "code": code, "status": status, "message": message } }),
                ),
            };
            (format!("{code} -\r\nContent-Type: application/json"), body.to_string().into())
        });
        let folder = tempfile::Builder::new().prefix("a 100% ").tempdir().unwrap();
        let user = json!({ "type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c", "token_uri": format!("{address}/token") });
        std::fs::write(folder.path().join("user.json"), user.to_string()).unwrap();
        keygen(folder.path().join("key"));
        Self { state, address, folder }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn key(&self) -> std::path::PathBuf {
        self.folder.path().join("key")
    }

    fn aim(&self, mut command: Command) -> Command {
        command.envs([
            ("CLOUDSDK_CORE_PROJECT", "p"),
            ("CLOUDSDK_COMPUTE_ZONE", "z"),
            ("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", &self.address),
        ]);
        command.env("GOOGLE_APPLICATION_CREDENTIALS", self.folder.path().join("user.json"));
        if command.get_args().any(|word| word == "create" || word == "run") {
            command.args(["--ssh-user", "root", "--ssh-key"]).arg(self.key());
        }
        command
    }

    pub fn tpu(&self, arguments: &str) -> Command {
        self.aim(gradlo(&format!("tpu {arguments}")))
    }

    /// `gradlo tpu run pod`, without its program.
    pub fn run(&self, more: &str) -> Command {
        self.aim(launcher(&format!(
            "tpu run pod --type v4-16 --runtime-version tpu-vm-base {more}"
        )))
    }
}

impl Drop for Cloud {
    fn drop(&mut self) {
        self.state().workers.clear();
    }
}

impl State {
    /// Every worker loses its processes and its disk.
    pub fn preempt(&mut self, name: &str) {
        self.workers.clear();
        match self.requests.get_mut(name) {
            Some(request) => {
                request["state"] = json!({ "state": "SUSPENDED", "stateInitiator": "SERVICE" });
                self.nodes.remove(name);
            }
            None => self.nodes.get_mut(name).unwrap()["state"] = "PREEMPTED".into(),
        }
    }

    pub fn count(&self, call: &str) -> usize {
        self.calls.iter().filter(|made| made.starts_with(call)).count()
    }

    fn call(&mut self, method: &str, target: &str, body: &[u8]) -> Result<Value, Failure> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = path.strip_prefix(&format!("/v2/{PARENT}/")).ok_or((
            403,
            "PERMISSION_DENIED",
            "no such place",
        ))?;
        let call = format!("{method} {path}");
        let fault = self
            .faults
            .iter()
            .position(|fault| call.starts_with(fault.0))
            .map(|at| self.faults.remove(at).1);
        self.calls.push(call);
        if let Some(Fault::Refuse(failure)) = fault {
            return Err(failure);
        }
        if !self.is_held {
            self.advance();
        }
        let query = |name: &str| {
            query
                .split('&')
                .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
                .unwrap_or("")
        };
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let absent = (404, "NOT_FOUND", "no such resource");
        let (kind, name) = path.split_once('/').unwrap_or((path, ""));
        let all = if kind == "nodes" { &self.nodes } else { &self.requests };
        let answer = match (method, kind, name) {
            ("GET", "operations", number) => {
                self.operations[number.parse::<usize>().unwrap()].2.clone()
            }
            ("GET", _, "") => {
                let start = query("pageToken").parse().unwrap_or(0);
                let next = (start + 2 < all.len()).then(|| (start + 2).to_string());
                json!({ kind: Vec::from_iter(all.values().skip(start).take(2)), "nextPageToken": next.unwrap_or_default() })
            }
            ("GET", ..) => all.get(name).ok_or(absent)?.clone(),
            ("POST", _, "") => {
                let name = query(if kind == "nodes" { "nodeId" } else { "queuedResourceId" });
                if all.contains_key(name) {
                    return Err((409, "ALREADY_EXISTS", "the name is taken"));
                }
                self.create(kind, name, body, matches!(fault, Some(Fault::NoCapacity)))?
            }
            ("POST", "nodes", _)
                if name.ends_with(":getGuestAttributes") && body["queryPath"] == "hostkeys/" =>
            {
                let keys =
                    self.workers.iter().map(|worker| worker.host_key.split_once(' ').unwrap());
                let item = |(key, value)| json!({ "queryValue": { "items": [{ "namespace": "hostkeys", "key": key, "value": value }] } });
                json!({ "guestAttributes": Vec::from_iter(keys.map(item)) })
            }
            ("DELETE", ..) => {
                all.get(name).ok_or(absent)?;
                match self.nodes.get_mut(name) {
                    Some(node) if node["state"] == "CREATING" => {
                        return Err((409, "ABORTED", "an operation is under way"));
                    }
                    Some(_) if kind != "nodes" && query("force") != "true" => {
                        return Err((400, "FAILED_PRECONDITION", "it has a node"));
                    }
                    node => node.into_iter().for_each(|node| node["state"] = "DELETING".into()),
                }
                self.begin(Work::Delete(path.into()))
            }
            _ => return Err((400, "INVALID_ARGUMENT", "no such method")),
        };
        if matches!(fault, Some(Fault::LoseAnswer)) {
            Err((503, "UNAVAILABLE", "try again"))
        } else {
            Ok(answer)
        }
    }

    fn create(
        &mut self,
        kind: &str,
        name: &str,
        mut body: Value,
        fails: bool,
    ) -> Result<Value, Failure> {
        let node = if kind == "nodes" { &body } else { &body["tpu"]["nodeSpec"][0]["node"] };
        if node["runtimeVersion"].is_null()
            || node["acceleratorType"].is_null() == node["acceleratorConfig"].is_null()
        {
            return Err((
                400,
                "INVALID_ARGUMENT",
                "it needs a runtime version, and a type or a config",
            ));
        }
        body["name"] = format!("{PARENT}/{kind}/{name}").into();
        if kind == "nodes" {
            (body["state"], body["id"]) = ("CREATING".into(), self.calls.len().to_string().into());
            self.nodes.insert(name.into(), body);
        } else {
            body["state"] = json!({ "state": "WAITING_FOR_RESOURCES" });
            self.requests.insert(name.into(), body);
            self.begin(Work::Enqueue);
            let operation = self.operations.last_mut().unwrap();
            operation.2["done"] = true.into();
            return Ok(operation.2.clone());
        }
        Ok(self.begin(Work::Create { name: name.into(), fails }))
    }

    fn begin(&mut self, work: Work) -> Value {
        let operation = json!({ "name": format!("{PARENT}/operations/{}", self.operations.len()) });
        self.operations.push((work, 0, operation.clone()));
        operation
    }

    /// Time passes with each call.
    fn advance(&mut self) {
        for (name, request) in self.requests.clone() {
            let state = match self.nodes.get(&name) {
                None if request["state"]["state"] == "WAITING_FOR_RESOURCES" => {
                    let mut node = request["tpu"]["nodeSpec"][0]["node"].clone();
                    node["queuedResource"] = request["name"].clone();
                    self.create("nodes", &name, node, false).unwrap();
                    "PROVISIONING"
                }
                Some(node) if node["state"] == "READY" => "ACTIVE",
                _ => continue,
            };
            self.requests.get_mut(&name).unwrap()["state"]["state"] = state.into();
        }
        for at in 0..self.operations.len() {
            let (work, age, operation) = &mut self.operations[at];
            *age += 1;
            if *age != 5 {
                continue;
            }
            operation["done"] = true.into();
            match work {
                Work::Create { name, fails: true } => {
                    operation["error"] =
                        json!({ "code": 8, "message": "There is no more capacity in the zone." });
                    self.nodes.remove(name);
                }
                Work::Create { name, .. } => {
                    let name = name.clone();
                    self.boot(&name);
                }
                Work::Enqueue => {}
                Work::Delete(path) => {
                    let (kind, name) = path.split_once('/').unwrap();
                    self.requests.retain(|own, _| own != name || kind == "nodes");
                    let full = format!("{PARENT}/{path}");
                    self.nodes
                        .retain(|_, node| node["name"] != full && node["queuedResource"] != full);
                    self.workers.clear();
                }
            }
        }
    }

    fn boot(&mut self, name: &str) {
        let node = self.nodes.get_mut(name).unwrap();
        let key = node["metadata"]["ssh-keys"]
            .as_str()
            .and_then(|keys| keys.strip_prefix("root:"))
            .unwrap_or("");
        let workers = self
            .hosts
            .iter()
            .enumerate()
            .map(|(worker, &host)| Sshd::start(host, key, &(self.variables)(worker)));
        self.workers = workers.collect();
        let endpoint = |host| json!({ "ipAddress": format!("{}.{}", self.subnet, host + 1), "accessConfig": { "externalIp": format!("node{host}") } });
        (node["state"], node["networkEndpoints"]) =
            ("READY".into(), self.hosts.iter().map(endpoint).collect());
    }
}
